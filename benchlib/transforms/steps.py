"""What a recipe is made of. A step is plain data, and says what it means in torchvision."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields, is_dataclass
from typing import Any, ClassVar

from benchlib.base.errors import check_choice, check_int

Shape = tuple[int, int]  # height and width
DEFAULT_SIZE, LARGEST_SIDE = 224, 16_384


class Step(ABC):
    kinds: ClassVar[dict[str, type["Step"]]] = {}
    on_floats: ClassVar[bool] = False  # whether it comes after the normalisation

    def __init_subclass__(cls) -> None:
        Step.kinds.setdefault(cls.__name__, cls)

    @abstractmethod
    def in_torchvision(self, transforms: Any) -> Any:
        """Returns the step as a transform. It gets `torchvision.transforms`, which is slow to import here."""

    def simpler(self) -> "tuple[Step, ...] | None":
        """Returns the same in more basic steps, for a backend that does not know this one."""
        return None

    def in_evaluation(self) -> "tuple[Step, ...]":
        """Returns what is left of the step without chance."""
        return ()

    def shape_after(self, shape: Shape | None) -> Shape | None:
        """Returns an image's shape after the step. None stands for one that is not known in advance."""
        return shape

    @property
    def name(self) -> str:
        """The step's name in torchvision."""
        return type(self).__name__

    def __str__(self) -> str:
        shown: list[Any] = [f for f in fields(self) if f.repr] if is_dataclass(self) else []
        given = [f"{f.name}={value}" for f in shown if (value := getattr(self, f.name)) != f.default]
        return f"{self.name}({', '.join(given)})"


Steps = tuple[Step, ...]


@dataclass(frozen=True)
class View:
    """One of several images that training makes from a sample, by how it differs from the recipe."""

    then: Steps = ()
    scale: tuple[float, float] | None = None
    share: float = 1.0  # of the recipe's size


def sides(size: int | Shape) -> Shape:
    return (size, size) if isinstance(size, int) else size


def check_size(name: str, size: Any) -> int | Shape:
    if not isinstance(size, tuple | list) or len(size) != 2:
        return check_int(name, size, 1, LARGEST_SIDE)
    height, width = (check_int(name, side, 1, LARGEST_SIDE) for side in size)
    return height if height == width else (height, width)


def shape_after(steps: Iterable[Step], shape: Shape | None = None) -> Shape | None:
    for step in steps:
        shape = step.shape_after(shape)
    return shape


def to_data(value: Any) -> Any:
    """Returns steps, also within tuples, as JSON can hold them."""
    if isinstance(value, Step):
        return {"step": type(value).__name__, **{name: to_data(part) for name, part in vars(value).items()}}
    return [to_data(part) for part in value] if isinstance(value, tuple) else value


def from_data(value: Any) -> Any:
    if isinstance(value, Mapping):
        check_choice("step", value.get("step"), Step.kinds)
        return Step.kinds[value["step"]](**{k: from_data(part) for k, part in value.items() if k != "step"})
    return tuple(map(from_data, value)) if isinstance(value, list | tuple) else value


# What a fixed pipeline can run: for each of its places in turn, the kinds of step that it takes there.
Places = tuple[tuple[type[Step], ...], ...]


def first_out_of_place(steps: Iterable[Step], places: Places) -> Step | None:
    """Returns the first step that is of another kind, or comes out of turn. A subclass is another kind."""
    remaining = iter(places)
    return next((step for step in steps if not any(type(step) in kinds for kinds in remaining)), None)
