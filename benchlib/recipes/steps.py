"""The steps that a recipe is made of. Each is plain data, and says what it means in torchvision."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from PIL import Image


class Step(ABC):
    @abstractmethod
    def in_torchvision(self, transforms: Any) -> Callable[[Image.Image], Image.Image]:
        """Made from the module `torchvision.transforms`, which takes too long to import here."""


@dataclass(frozen=True)
class RandomResizedCrop(Step):
    size: int
    scale: tuple[float, float]
    ratio: tuple[float, float]

    def in_torchvision(self, transforms: Any) -> Any:
        return transforms.RandomResizedCrop(self.size, self.scale, self.ratio)


@dataclass(frozen=True)
class ResizedCentreCrop(Step):
    size: int
    short_side: int

    def in_torchvision(self, transforms: Any) -> Any:
        return transforms.Compose([transforms.Resize(self.short_side), transforms.CenterCrop(self.size)])


@dataclass(frozen=True)
class PaddedCrop(Step):
    size: int
    pad: int

    def in_torchvision(self, transforms: Any) -> Any:
        return transforms.RandomCrop(self.size, self.pad)


@dataclass(frozen=True)
class Flip(Step):
    probability: float

    def in_torchvision(self, transforms: Any) -> Any:
        return transforms.RandomHorizontalFlip(self.probability)


@dataclass(frozen=True)
class Rotate(Step):
    degrees: float

    def in_torchvision(self, transforms: Any) -> Any:
        return transforms.RandomRotation(self.degrees)


# What a compiled pipeline can run: for each of its places in turn, the kinds of step that it takes there.
Places = tuple[tuple[type[Step], ...], ...]


def first_unsupported(steps: Iterable[Step], places: Places) -> Step | None:
    """The first step that is of another kind, or comes out of turn. A subclass is another kind."""
    remaining = iter(places)
    return next((step for step in steps if not any(type(step) in kinds for kinds in remaining)), None)
