"""The base of the options that each backend declares."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cache
from typing import Any, Literal, Self, get_args, get_origin, get_type_hints

from benchlib.base.errors import check_choice
from benchlib.data.samples import Samples


@cache
def _choices_of(options: Any) -> dict[str, tuple[Any, ...]]:
    hints = get_type_hints(options)
    return {
        field.name: tuple(
            value
            for part in (hints[field.name], *get_args(hints[field.name]))
            if get_origin(part) is Literal
            for value in get_args(part)
        )
        for field in fields(options)
    }


@dataclass(frozen=True)
class Options:
    """A backend's own arguments of `load`, as fields. One that is a `Literal` has those choices."""

    @classmethod
    def choices(cls) -> dict[str, tuple[Any, ...]]:
        """Returns the choices of each option. They are empty where any value may do."""
        return _choices_of(cls)  # type: ignore[arg-type]

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        return cls(**given)

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None and (choices := self.choices().get(name)):
                check_choice(name, value, choices)

    @property
    def follows_writer(self) -> bool:
        """Whether the source is read while it grows."""
        return False

    @property
    def streams(self) -> bool | None:
        """Whether `load` reads shards from start to end, without an index. None leaves it to the source."""
        return False

    def reads(self, samples: Samples) -> str:
        return samples.reads
