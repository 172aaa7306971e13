"""Sequences of indices that are computed where they are read, and so take no memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np


class Indices(Protocol):
    """A sequence of indices that is read at an array of positions. A NumPy array is one."""

    def __len__(self) -> int: ...

    def __getitem__(self, positions: np.ndarray, /) -> np.ndarray: ...


@dataclass(frozen=True)
class Computed:
    """A sequence of `count` indices, which the function `at` gives for any positions."""

    count: int
    at: Callable[[np.ndarray], np.ndarray]

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, positions: np.ndarray) -> np.ndarray:
        return self.at(positions)


@dataclass(frozen=True)
class Counting:
    """The indices from 0 up to `count`."""

    count: int

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, positions: np.ndarray) -> np.ndarray:
        return positions

    def searchsorted(self, values: np.ndarray) -> np.ndarray:
        return np.minimum(values, self.count)


Rising = np.ndarray | Counting  # indices in rising order


def listed(indices: Indices, start: int = 0, stop: int | None = None) -> np.ndarray:
    """Returns a stretch of a sequence as an array, by default all of it."""
    if isinstance(indices, np.ndarray):
        return indices[start:stop].copy()
    return indices[np.arange(start, len(indices) if stop is None else min(stop, len(indices)))]


def picked(table: Indices, positions: Indices) -> Indices:
    """Returns the sequence of what `table` has at each of `positions`."""
    return Computed(len(positions), lambda some: table[positions[some]])


def between(indices: Indices, start: int, stop: int) -> Indices:
    """Returns the part of a sequence from `start` up to `stop`, which may be empty."""
    return Computed(max(0, stop - start), lambda positions: indices[positions + start])


def joined(parts: Sequence[Indices]) -> Indices:
    """Returns the sequences end to end."""
    starts = np.cumsum([0, *map(len, parts)])

    def at(positions: np.ndarray) -> np.ndarray:
        owners, found = starts.searchsorted(positions, "right") - 1, np.empty(len(positions), np.int64)
        for owner in np.unique(owners).tolist():
            found[owners == owner] = parts[owner][positions[owners == owner] - starts[owner]]
        return found

    return Computed(int(starts[-1]), at)
