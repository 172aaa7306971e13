"""Steps that change a pixel's value and leave it in its place."""

from dataclasses import dataclass
from itertools import permutations
from typing import Any

from benchlib.transforms.chance import RandomApply, RandomChoice, in_turn
from benchlib.transforms.changes import Change
from benchlib.transforms.geometry import Range
from benchlib.transforms.steps import Step, Steps


@dataclass(frozen=True)
class ColorJitter(Step):
    brightness: Range | None = None
    contrast: Range | None = None
    saturation: Range | None = None
    hue: Range | None = None

    def in_torchvision(self, transforms: Any) -> Any:
        return transforms.ColorJitter(**{name: span for name, span in vars(self).items() if span})

    def simpler(self) -> Steps:
        changes = [Change(name, span, between=True) for name, span in vars(self).items() if span]
        return (RandomChoice(tuple(permutations(changes))),)


@dataclass(frozen=True)
class Grayscale(Step):
    """It keeps the number of channels."""

    def simpler(self) -> Steps:
        return (Change("gray"),)

    def in_torchvision(self, transforms: Any) -> Any:
        return in_turn(self.simpler(), transforms)

    def in_evaluation(self) -> Steps:
        return (self,)


@dataclass(frozen=True)
class Sometimes(Step):
    """One of torchvision's `RandomSolarize`, `RandomGrayscale` and the like."""

    title: str
    change: Change
    probability: float

    def simpler(self) -> Steps:
        return (RandomApply((self.change,), self.probability),)

    def in_torchvision(self, transforms: Any) -> Any:
        return in_turn(self.simpler(), transforms)

    def __str__(self) -> str:
        amount = f"{self.change.amounts[0]:g}, " * any(self.change.amounts)
        return f"{self.title}({amount}probability={self.probability})"


@dataclass(frozen=True)
class GaussianBlur(Step):
    kernel_size: tuple[int, int]  # across, and down
    sigma: Range = (0.1, 2.0)

    def in_torchvision(self, transforms: Any) -> Any:
        return transforms.GaussianBlur(self.kernel_size, self.sigma)


def starts_gray(steps: Steps, channels: int) -> bool:
    """Returns True if gray batches are made from gray pictures. With a `Grayscale` step, that says when."""
    return channels == 1 and Grayscale() not in steps[1:]
