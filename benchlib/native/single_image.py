"""Steps that are compiled once, and then run on one image at a time."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from benchlib.data.extents import coding_of
from benchlib.native.caller import caller
from benchlib.native.given_steps import GivenCrop
from benchlib.native.jobs import Jobs
from benchlib.native.kernels import layout
from benchlib.native.photo import Box, Photo
from benchlib.transforms import geometry
from benchlib.transforms.steps import Steps, shape_after, sides

Allocate = Callable[[tuple[int, ...], type], np.ndarray]  # gives an empty array of that shape and dtype
MeanStd = tuple[tuple[float, ...], tuple[float, ...]]


class Pixels(NamedTuple):
    """A decoded 8-bit image with 1 or 3 channels. `read` gives a box of it as (H, W, C), with any strides."""

    height: int
    width: int
    read: Callable[[Box], np.ndarray]

    @classmethod
    def of(cls, array: np.ndarray) -> "Pixels":
        def read(box: Box) -> np.ndarray:
            return array[box.top : box.top + box.height, box.left : box.left + box.width]

        return cls(array.shape[0], array.shape[1], read)


def _is_plain_crop(step: object) -> bool:
    if type(step) is geometry.RandomCrop:
        return not any(step.padding)
    return type(step) is geometry.CenterCrop


def _run_on_pixels(pixels: np.ndarray, dest: int, draws: int) -> int:
    planes = pixels.transpose(2, 0, 1)
    is_planar = pixels.shape[2] > 1 and pixels.strides[1] == 1
    stored = np.ascontiguousarray(planes if is_planar else pixels)
    coding, height, width = coding_of(stored.shape, is_planar)
    return caller().call(
        (layout.IN_MEMORY, stored.ctypes.data, stored.size, coding, height, width), dest, draws
    )


class ImageProgram:
    """Steps, and the form of their result: (C, H, W) or (H, W, C), as normalised float32 or as uint8."""

    def __init__(self, steps: Steps, mean_std: MeanStd, *, floats: bool, planar: bool) -> None:
        self._steps, self._channels, self._planar = steps, len(mean_std[0]), planar
        self._dtype: type = np.float32 if floats else np.uint8
        dtype = "float32" if floats else "uint8"
        self._on_whole = Jobs(None, [steps], mean_std, dtype, planar)
        self._first_crop: geometry.RandomCrop | geometry.CenterCrop | None = None
        if (
            steps
            and isinstance(steps[0], geometry.RandomCrop | geometry.CenterCrop)
            and _is_plain_crop(steps[0])
        ):
            self._first_crop = steps[0]
            self._on_box = Jobs(None, [(GivenCrop(steps[0].size), *steps[1:])], mean_std, dtype, planar)

    def _first_box(self, height: int, width: int, draws: int) -> Box | None:
        """Returns where a first step that only crops does so. Nothing else of the image is then read."""
        if self._first_crop is None:
            return None
        rows, columns = sides(self._first_crop.size)
        if rows > height or columns > width:
            return None
        if isinstance(self._first_crop, geometry.CenterCrop):
            return Box(round((height - rows) / 2), round((width - columns) / 2), rows, columns)
        rest, top = divmod(draws, height - rows + 1)
        return Box(top, rest % (width - columns + 1), rows, columns)

    def run(self, image: Photo | Pixels, draws: int, allocate: Allocate) -> np.ndarray | None:
        """Returns the result, or None for an image that is damaged or too small for the steps.

        `draws` is a random number of 63 bits, from which all the steps' own follow.
        """
        height, width = shape_after(self._steps, (image.height, image.width)) or (0, 0)
        if min(height, width, image.height, image.width) < 1:
            return None
        shape = (self._channels, height, width) if self._planar else (height, width, self._channels)
        out, box = allocate(shape, self._dtype), self._first_box(image.height, image.width, draws)
        kernel = caller()
        job = kernel.job
        job[...] = (self._on_box if box else self._on_whole).records[0]
        job["height"], job["width"] = height, width
        # A row of a batch is written past the cache, which the Python around each call needs.
        job["streams"] = out.base is not None and not self._on_whole.writes_twice
        if isinstance(image, Pixels):
            pixels = image.read(box or Box(0, 0, image.height, image.width))
            outcome = _run_on_pixels(pixels, out.ctypes.data, draws)
        else:
            if box:
                job["top"], job["left"] = box.top, box.left
            outcome = image.run(kernel, out.ctypes.data, draws)
        return out if outcome == layout.DONE else None
