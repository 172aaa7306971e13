"""The batches of one epoch, as indices that are worked out when they are asked for."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import overload

import numpy as np

from benchlib.order.chunked import Schedule
from benchlib.order.sequences import Indices, listed
from benchlib.order.shuffle import sample_seeds

_SAMPLES_AT_ONCE = 1 << 15  # since working out a few indices takes as long as working out many


def in_batches(order: Indices, batch_size: int) -> Callable[[int], np.ndarray]:
    """Returns a function from a batch's number to its indices."""
    per_slab = max(1, _SAMPLES_AT_ONCE // batch_size)

    @lru_cache(3)
    def slab(number: int) -> np.ndarray:
        return listed(order, number * per_slab * batch_size, (number + 1) * per_slab * batch_size)

    def batch(number: int) -> np.ndarray:
        start = number % per_slab * batch_size
        return slab(number // per_slab)[start : start + batch_size]

    return batch


@dataclass(frozen=True)
class PlannedBatches(Sequence[np.ndarray]):
    """The indices of each batch that a rank has yet to make in an epoch."""

    indices_of: Callable[[int], np.ndarray]
    numbers: range  # which `indices_of` and `schedule` know these batches by
    first: int  # how many of the epoch's batches lie before these
    # Gives what each sample's augmentation follows from, for a batch's number in the epoch and its indices.
    draws_of: Callable[[int, np.ndarray], np.ndarray]
    schedule: Schedule | None = None  # for a chunk-aware order

    def __len__(self) -> int:
        return len(self.numbers)

    @overload
    def __getitem__(self, place: int) -> np.ndarray: ...
    @overload
    def __getitem__(self, place: slice) -> list[np.ndarray]: ...
    def __getitem__(self, place: int | slice) -> np.ndarray | list[np.ndarray]:
        found = self.numbers[place]
        return [*map(self.indices_of, found)] if isinstance(found, range) else self.indices_of(found)

    def __iter__(self) -> Iterator[np.ndarray]:
        return map(self.indices_of, self.numbers)

    def with_draws(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields each batch's indices, and the numbers that its augmentation follows from."""
        for number, indices in enumerate(self, self.first):
            yield indices, self.draws_of(number, indices)

    def with_seeds(self, seed: int, epoch: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields each batch's indices, and a seed for each of its samples."""
        for indices, draws in self.with_draws():
            yield indices, sample_seeds(draws, seed, epoch)
