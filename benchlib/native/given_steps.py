"""Steps whose random numbers have been drawn already, by the user's own library."""

from dataclasses import dataclass

from benchlib.transforms import geometry


@dataclass(frozen=True)
class GivenCrop(geometry.CenterCrop):
    """A first step whose place in the image is set in the job, for each image anew."""


@dataclass(frozen=True)
class GivenWindow(geometry.CenterCrop):
    """A first step that resizes a box of the image, and keeps `size` of that after the pixels `skipped`."""

    box: tuple[int, int, int, int]  # top, left, height and width
    resized: tuple[int, int]
    skipped: tuple[int, int]
    interpolation: str


@dataclass(frozen=True)
class GivenAffine(geometry.RandomAffine):
    """An affine step that shifts by so many pixels. Each of its ranges holds one value."""

    shift: tuple[float, float] = (0, 0)
