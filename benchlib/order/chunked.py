"""Shuffling that reads each chunk once: shuffle the chunks, then the samples within a window of them.

The chunks, one after another, make a *sequence* of samples. A ring buffer holds a stretch of it: the window
that is being served, and the next one, which is read meanwhile.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from benchlib.order.sequences import Computed, Indices, Rising, between, joined, listed
from benchlib.order.shuffle import listed_permutation

Cuts = int | np.ndarray  # the length of every chunk, or where each one starts


def chunks_of(indices: np.ndarray, cuts: Cuts) -> np.ndarray:
    """Returns the number of the chunk that each sample lies in."""
    return cuts.searchsorted(indices, "right") - 1 if isinstance(cuts, np.ndarray) else indices // cuts


def chunk_sequence(indices: Rising, cuts: Cuts, seed: int, epoch: int) -> Indices:
    """Returns the indices with their chunks in random order. It holds two numbers for each chunk."""
    count = int(chunks_of(listed(indices, len(indices) - 1), cuts)[0]) + 1
    firsts = indices.searchsorted(cuts[:count] if isinstance(cuts, np.ndarray) else np.arange(count) * cuts)
    turns = np.empty(count, np.int64)
    turns[listed_permutation(count, seed, epoch)] = np.arange(count)
    lengths = np.diff(firsts, append=len(indices))[turns]
    ends = lengths.cumsum()
    shifts = firsts[turns] + lengths - ends
    return Computed(len(indices), lambda at: indices[at + shifts[ends.searchsorted(at, "right")]])


def smallest_ring(chunk_rows: int, batch_size: int) -> int:
    """Returns the rows of a ring whose windows are one batch long."""
    return 2 * batch_size + chunk_rows


def window_rows(count: int, ring_rows: int, chunk_rows: int, batch_size: int) -> int:
    """Returns the largest window, in whole batches, for a ring of `ring_rows` and `count` samples."""
    batches = -(-count // batch_size)
    if count <= ring_rows:
        return batches * batch_size
    # The ring holds two windows, and the rest of the chunk in which the second ends.
    most = (ring_rows - chunk_rows) // 2 // batch_size
    windows = -(-batches // most)
    return -(-batches // windows) * batch_size  # evened out, so that the last window is no sliver


def _window_shuffler(count: int, window: int, seed: Sequence[int]) -> Callable[[int], np.ndarray]:
    """Returns a function from a window's number to its positions, in the order of their delivery."""
    states = [np.random.default_rng(seed).bit_generator.state]  # of the generator, at each window's start

    def shuffle(number: int) -> np.ndarray:
        rng, positions = (
            np.random.default_rng(0),
            np.arange(number * window, min((number + 1) * window, count)),
        )
        rng.bit_generator.state = states[number]
        rng.shuffle(positions)
        states[number + 1 : number + 2] = [rng.bit_generator.state]
        return positions

    @lru_cache(3)
    def positions_of(number: int) -> np.ndarray:
        for earlier in range(len(states) - 1, number):
            shuffle(earlier)
        return shuffle(number)

    return positions_of


class Read(NamedTuple):
    """Samples that lie in one chunk, and the position of the first in the sequence."""

    indices: np.ndarray
    position: int

    def into_ring(self, ring: np.ndarray, read_rows: Callable[[int, np.ndarray], None]) -> None:
        """Puts the samples at their positions. `read_rows` fills an array with consecutive stored rows."""
        count, first, start = len(self.indices), int(self.indices[0]), self.position % len(ring)
        if start + count <= len(ring) and (np.diff(self.indices) == 1).all():
            read_rows(first, ring[start : start + count])
        else:  # it wraps around, or has only some of the rows
            rows = np.empty((int(self.indices[-1]) + 1 - first, *ring.shape[1:]), ring.dtype)
            read_rows(first, rows)
            ring[np.arange(start, start + count) % len(ring)] = rows[self.indices - first]


class Pass(NamedTuple):
    """The batches of one window, and what is read into the ring while they are served."""

    batches: range
    reads: list[Read]


class Schedule:
    """A rank's samples in the order of their delivery, and when each chunk is read.

    No chunk has more than `longest_read` samples in the sequence. If that is 0, there is no such limit, and
    reads end with their window. Without a `seed`, the sequence is delivered as it is.
    """

    def __init__(
        self, sequence: Indices, cuts: Cuts, window: int, longest_read: int, seed: Sequence[int] | None
    ) -> None:
        self.sequence, self.window, self._cuts, self.longest_read = sequence, window, cuts, longest_read
        self._positions_of = seed and _window_shuffler(len(sequence), window, seed)

    def __len__(self) -> int:
        return len(self.sequence)

    def __getitem__(self, turns: np.ndarray) -> np.ndarray:
        return self.sequence[self.positions(turns)]

    def positions(self, turns: np.ndarray) -> np.ndarray:
        """Returns where in the sequence the samples lie that are delivered in those turns."""
        if not self._positions_of:
            return turns
        (windows, slots), found = np.divmod(turns, self.window), np.empty_like(turns)
        for window in np.unique(windows).tolist():
            found[windows == window] = self._positions_of(window)[slots[windows == window]]
        return found

    def positions_of_batch(self, number: int, batch_size: int) -> np.ndarray:
        return self.positions(np.arange(number * batch_size, min((number + 1) * batch_size, len(self))))

    def _reads_in(self, window: int) -> list[Read]:
        """Returns the reads that have a sample in that window."""
        start, stop = window * self.window, (window + 1) * self.window
        first = max(0, start - self.longest_read)
        indices = listed(self.sequence, first, stop + self.longest_read)
        # A step back starts a read too: the samples that repeat to even out ranks can follow their own chunk.
        steps = (np.diff(chunks_of(indices, self._cuts)) != 0) | (np.diff(indices) < 0)
        bounds = pairwise([0, *(np.flatnonzero(steps) + 1).tolist(), len(indices)])
        return [Read(indices[a:b], first + a) for a, b in bounds if first + a < stop and first + b > start]

    def passes(self, batches: range, batch_size: int) -> Iterator[Pass]:
        """Yields the passes that serve those batches. The first serves none, and only fills the ring."""
        per_window = self.window // batch_size
        windows = range(batches.start // per_window, (batches.stop - 1) // per_window + 1)
        yield Pass(range(0), self._reads_in(windows.start))
        for window in windows:
            end = (window + 1) * per_window
            reads = self._reads_in(window + 1) if window + 1 in windows else []
            yield Pass(
                range(max(batches.start, end - per_window), min(batches.stop, end)),
                [read for read in reads if read.position >= end * batch_size],
            )

    def left_after(self, delivered: int, count: int) -> Indices:
        """Returns which of the sequence's first `count` samples have not come after so many, in its order."""
        end = min(-(-delivered // self.window) * self.window, len(self))

        @cache
        def waiting() -> np.ndarray:
            positions = np.sort(self.positions(np.arange(min(delivered, end), end)))
            return self.sequence[positions[positions < count]]

        in_window = max(0, end - delivered) if end <= count else len(waiting())
        return joined([Computed(in_window, lambda at: waiting()[at]), between(self.sequence, end, count)])
