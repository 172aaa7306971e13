"""Steps that move pixels."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from benchlib.transforms.chance import one_of
from benchlib.transforms.steps import Shape, Step, Steps, sides

INTERPOLATIONS = (
    "bilinear",
    "bicubic",
    "nearest",
    "random",
    "lanczos",
)  # "random" is either of the first two
CROP_FRACTION = 0.875
Colour = tuple[int, int, int]
Range = tuple[float, float]
BLACK: Colour = (0, 0, 0)


def interpolating(name: str, transforms: Any, make: Callable[[Any], Any]) -> Any:
    """Returns what `make` gives for torchvision's mode of that name."""
    names = INTERPOLATIONS[:2] if name == "random" else (name,)
    return one_of([make(transforms.InterpolationMode(each)) for each in names])


def fill_for(colour: Colour) -> int | Colour:
    """Returns a colour as torchvision's `fill`. A gray image takes only a single number."""
    return colour[0] if len(set(colour)) == 1 else colour


def short_side_for(size: int | Shape, crop_fraction: float) -> int:
    return int(max(sides(size)) / crop_fraction + 1e-9)


def without_chance(interpolation: str) -> str:
    return "bicubic" if interpolation == "random" else interpolation


class Sized(Step):
    """Gives images of one shape, whatever it gets."""

    size: int | Shape

    def shape_after(self, shape: Shape | None) -> Shape:
        return sides(self.size)

    def in_evaluation(self) -> Steps:
        return (self,)


@dataclass(frozen=True)
class RandomResizedCrop(Sized):
    size: int | Shape
    scale: Range
    ratio: Range
    interpolation: str = "bilinear"

    def in_torchvision(self, transforms: Any) -> Any:
        crop, given = transforms.RandomResizedCrop, (self.size, self.scale, self.ratio)
        return interpolating(self.interpolation, transforms, lambda mode: crop(*given, mode))

    def box_in(self, shape: Shape, rng: Any) -> tuple[int, int, int, int]:
        """Draws a crop's top, left, rows and columns as torchvision does, with NumPy's generator."""
        (height, width), (low, high) = shape, self.ratio
        for _ in range(10):
            area, aspect = height * width * rng.uniform(*self.scale), low * (high / low) ** rng.random()
            rows, columns = round((area / aspect) ** 0.5), round((area * aspect) ** 0.5)
            if 0 < rows <= height and 0 < columns <= width:
                return (
                    int(rng.integers(height - rows + 1)),
                    int(rng.integers(width - columns + 1)),
                    rows,
                    columns,
                )
        rows, columns = max(1, min(height, round(width / low))), max(1, min(width, round(height * high)))
        return (height - rows) // 2, (width - columns) // 2, rows, columns

    def in_evaluation(self) -> Steps:
        short_side = short_side_for(self.size, CROP_FRACTION)
        return (ResizedCentreCrop(self.size, short_side, without_chance(self.interpolation)),)


@dataclass(frozen=True)
class Resize(Step):
    size: int | Shape  # one number is the short side
    interpolation: str = "bilinear"

    def in_torchvision(self, transforms: Any) -> Any:
        return transforms.Resize(self.size, transforms.InterpolationMode(self.interpolation))

    def in_evaluation(self) -> Steps:
        return (self,)

    def shape_after(self, shape: Shape | None) -> Shape | None:
        if not isinstance(self.size, int):
            return self.size
        return shape and (shape[0] * self.size // min(shape), shape[1] * self.size // min(shape))


@dataclass(frozen=True)
class CenterCrop(Sized):
    size: int | Shape

    def in_torchvision(self, transforms: Any) -> Any:
        return transforms.CenterCrop(self.size)


@dataclass(frozen=True)
class ResizedCentreCrop(Sized):
    """The two together, where the crop lies within the resized image."""

    size: int | Shape
    short_side: int
    interpolation: str = "bilinear"

    def simpler(self) -> Steps:
        return Resize(self.short_side, self.interpolation), CenterCrop(self.size)

    def in_torchvision(self, transforms: Any) -> Any:
        return transforms.Compose([step.in_torchvision(transforms) for step in self.simpler()])

    def __str__(self) -> str:
        return " then ".join(map(str, self.simpler()))


@dataclass(frozen=True)
class Pad(Step):
    padding: tuple[int, int, int, int]  # left, top, right, bottom
    fill: Colour = BLACK
    mode: str = "constant"

    def in_torchvision(self, transforms: Any) -> Any:
        return transforms.Pad(self.padding, fill_for(self.fill), self.mode)

    def in_evaluation(self) -> Steps:
        return (self,)

    def shape_after(self, shape: Shape | None) -> Shape | None:
        return shape and (shape[0] + sum(self.padding[1::2]), shape[1] + sum(self.padding[::2]))


@dataclass(frozen=True)
class RandomCrop(Sized):
    size: int | Shape
    padding: tuple[int, int, int, int] = (0, 0, 0, 0)
    fill: Colour = BLACK
    mode: str = "constant"
    pad_if_needed: bool = False

    def in_torchvision(self, transforms: Any) -> Any:
        return transforms.RandomCrop(
            self.size, self.padding, self.pad_if_needed, fill_for(self.fill), self.mode
        )

    def in_evaluation(self) -> Steps:
        return (CenterCrop(self.size),)


@dataclass(frozen=True)
class PaddedCrop(Sized):
    """A random crop with black padding, of an image that has its size already."""

    size: int | Shape
    pad: int

    def in_torchvision(self, transforms: Any) -> Any:
        return transforms.RandomCrop(self.size, self.pad)

    def simpler(self) -> Steps:
        return (RandomCrop(self.size, (self.pad,) * 4),)

    def in_evaluation(self) -> Steps:
        return ()

    @property
    def name(self) -> str:
        return "RandomCrop"


@dataclass(frozen=True)
class Flip(Step):
    probability: float

    def in_torchvision(self, transforms: Any) -> Any:
        return transforms.RandomHorizontalFlip(self.probability)

    @property
    def name(self) -> str:
        return "RandomHorizontalFlip"


@dataclass(frozen=True)
class RandomVerticalFlip(Step):
    probability: float

    def in_torchvision(self, transforms: Any) -> Any:
        return transforms.RandomVerticalFlip(self.probability)


@dataclass(frozen=True)
class RandomAffine(Step):
    degrees: Range  # clockwise
    translate: Range = (0.0, 0.0)  # the most, as shares of the width and the height
    scale: Range = (1.0, 1.0)
    shear: tuple[float, float, float, float] = (0.0, 0.0, 0.0, 0.0)
    interpolation: str = "nearest"
    fill: Colour = BLACK

    def in_torchvision(self, transforms: Any) -> Any:
        given = self.degrees, self.translate, self.scale, self.shear
        return transforms.RandomAffine(
            *given, transforms.InterpolationMode(self.interpolation), fill_for(self.fill)
        )


@dataclass(frozen=True)
class RandomRotation(Step):
    degrees: Range  # anticlockwise
    interpolation: str = "nearest"
    fill: Colour = BLACK

    def in_torchvision(self, transforms: Any) -> Any:
        mode = transforms.InterpolationMode(self.interpolation)
        return transforms.RandomRotation(self.degrees, mode, fill=fill_for(self.fill))

    def simpler(self) -> Steps:
        clockwise = (-self.degrees[1], -self.degrees[0])
        return (RandomAffine(clockwise, interpolation=self.interpolation, fill=self.fill),)


@dataclass(frozen=True)
class Rotate(Step):
    """Either way, to the nearest pixel, and filling with black."""

    degrees: float

    def in_torchvision(self, transforms: Any) -> Any:
        return transforms.RandomRotation(self.degrees)

    def simpler(self) -> Steps:
        return (RandomRotation((-self.degrees, self.degrees)),)

    @property
    def name(self) -> str:
        return "RandomRotation"
