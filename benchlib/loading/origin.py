"""How a loader's samples belong to the user's source, of which it may read a shuffled copy."""

import os
from collections.abc import Sequence
from functools import cached_property
from typing import Any, overload

import numpy as np
import torch

from benchlib.base.digest import digest
from benchlib.data.datasets import Opaque
from benchlib.data.samples import Samples
from benchlib.order.spread import spread

_NAMES_COMPARED = 20_000


def _collated(cells: np.ndarray) -> Any:
    return cells.tolist() if cells.dtype == object else torch.from_numpy(cells)


class Origin:
    def __init__(self, source: Samples, rows: np.ndarray | None = None, dataset: Any = None) -> None:
        """Ties stored samples to their source.

        `rows` has the source's index for each stored sample. `dataset` is the user's own.
        """
        self.source, self.dataset = source, dataset
        self._rows = None if rows is None or np.array_equal(rows, np.arange(len(rows))) else rows

    @cached_property
    def _places(self) -> np.ndarray:
        places, rows = np.zeros(len(self.source), np.int64), np.asarray(self._rows)
        places[rows] = np.arange(len(rows))
        return places

    @cached_property
    def digest(self) -> str | None:
        """What tells these samples from others of the same number, wherever they are kept."""
        source = self.source
        if isinstance(source, Opaque):
            return source.digest
        some = spread(len(source), _NAMES_COMPARED).tolist()
        names = [os.path.basename(source.key(index)) for index in some]
        labels = source.labels if isinstance(source.labels, np.ndarray) else source.labels.tobytes()
        return None if source.grows else digest(names, labels)

    def columns_of(self, stored: np.ndarray) -> dict[str, Any]:
        """Returns the samples' cells in the columns that the user asked for, collated as by a DataLoader."""
        rows, columns = self.in_source(stored), self.source.wanted_columns
        return {name: _collated(cells[rows]) for name, cells in columns.items()}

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
