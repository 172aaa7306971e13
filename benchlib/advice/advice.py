"""What `recommend` returns."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pandas as pd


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
        """The recommended loader, over the whole source. `changes` are arguments of the call in `code`."""
        return self._open(**changes)

    def __repr__(self) -> str:
        return "\n".join([self.why, *self.warnings, "", self.code])
