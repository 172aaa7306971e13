"""How a loader's samples belong to the user's source, of which it may read a shuffled copy."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, overload

import numpy as np

from benchlib.sources.samples import Samples


class Origin:
    def __init__(self, source: Samples, rows: np.ndarray | None = None, dataset: Any = None) -> None:
        """`rows` has the source's index for each stored sample. `dataset` is the user's own."""
        self.source, self.dataset = source, dataset
        self._rows = None if rows is None or np.array_equal(rows, np.arange(len(rows))) else rows

    @cached_property
    def _places(self) -> np.ndarray:
        places, rows = np.zeros(len(self.source), np.int64), np.asarray(self._rows)
        places[rows] = np.arange(len(rows))
        return places

    def in_source(self, stored: np.ndarray) -> np.ndarray:
        return stored if self._rows is None else self._rows[stored]

    def in_given_rows(self, stored: np.ndarray) -> np.ndarray:
        """Returns the samples' rows among all that the user gave, whatever the source has left out."""
        indices = self.in_source(stored)
        return indices if self.source.given is None else self.source.given.rows[indices]

    def as_stored(self, indices: np.ndarray) -> np.ndarray:
        return indices if self._rows is None else self._places[indices]


class Names(Sequence[str]):
    """Made when asked for, since a million strings would take 100 MB."""

    def __init__(self, source: Samples) -> None:
        self._source = source.given.whole if source.given else source

    def __len__(self) -> int:
        return len(self._source)

    @overload
    def __getitem__(self, index: int) -> str: ...
    @overload
    def __getitem__(self, index: slice) -> list[str]: ...
    def __getitem__(self, index: int | slice) -> str | list[str]:
        found = range(len(self))[index]
        return [self._source.key(i) for i in found] if isinstance(found, range) else self._source.key(found)
