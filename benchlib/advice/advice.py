"""What `recommend` returns."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pandas as pd

from benchlib.advice import ranking
from benchlib.base import display


@dataclass(frozen=True, repr=False)
class Advice:
    """`table` has every option that was tried, best first. `ties` names those that do as well as the pick."""

    table: pd.DataFrame
    why: str
    code: str
    ties: tuple[str, ...]
    warnings: tuple[str, ...]
    _open: Callable[..., Any]

    def load(self, **changes: Any) -> Any:
        """Returns the recommended loader, over the whole source.

        `changes` are arguments of the call in `code`.
        """
        return self._open(**changes)

    def __repr__(self) -> str:
        return "\n".join([self.why, *self.warnings, "", self.code])

    def readable(self) -> pd.DataFrame:
        """Returns the options that were timed, as text."""
        return ranking.readable(self.table)

    def _repr_html_(self) -> str:
        return (
            display.paragraphs([self.why, *self.warnings])
            + display.code(self.code)
            + display.tables(self.readable())
        )
