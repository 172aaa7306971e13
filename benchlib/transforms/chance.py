"""Steps that choose among other steps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from benchlib.transforms.steps import Shape, Step, Steps, shape_after


def draw_from(options: Sequence[Any], weights: Sequence[float] | None = None) -> Any:
    """Draws an option with torch's random generator, which torchvision's own choosers do not all use."""
    import torch

    return options[int(torch.multinomial(torch.tensor(weights or [1.0] * len(options)).double(), 1))]


def _run_one(options: Sequence[Callable[[Any], Any]], weights: Sequence[float] | None, image: Any) -> Any:
    return draw_from(options, weights)(image)


def one_of(options: Sequence[Callable[[Any], Any]], weights: Sequence[float] | None = None) -> Any:
    return options[0] if len(options) == 1 else partial(_run_one, options, weights)


def in_turn(steps: Steps, transforms: Any) -> Any:
    return transforms.Compose([step.in_torchvision(transforms) for step in steps])


@dataclass(frozen=True)
class RandomChoice(Step):
    options: tuple[Steps, ...]
    weights: tuple[float, ...] | None = None

    def in_torchvision(self, transforms: Any) -> Any:
        return one_of([in_turn(option, transforms) for option in self.options], self.weights)

    def in_evaluation(self) -> Steps:
        return tuple(kept for step in self.options[0] for kept in step.in_evaluation() * all(self.options))

    def shape_after(self, shape: Shape | None) -> Shape | None:
        shapes = {shape_after(option, shape) for option in self.options}
        return shapes.pop() if len(shapes) == 1 else None

    def __str__(self) -> str:
        return f"RandomChoice({' or '.join(' then '.join(map(str, option)) for option in self.options)})"


@dataclass(frozen=True)
class RandomApply(Step):
    steps: Steps
    probability: float

    def in_torchvision(self, transforms: Any) -> Any:
        return transforms.RandomApply([in_turn(self.steps, transforms)], self.probability)

    def simpler(self) -> Steps:
        return (RandomChoice((self.steps, ()), (self.probability, 1 - self.probability)),)

    def shape_after(self, shape: Shape | None) -> Shape | None:
        return shape if shape_after(self.steps, shape) == shape else None

    def __str__(self) -> str:
        return f"RandomApply({' then '.join(map(str, self.steps))}, probability={self.probability})"
