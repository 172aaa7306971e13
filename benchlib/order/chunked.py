"""Shuffling that reads each chunk once: shuffle the chunks, then the samples within a window of them.

The chunks, one after another, make a *sequence* of samples. A ring buffer holds a stretch of it: the window
that is being served, and the next one, which is read meanwhile.
"""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

Cuts = int | np.ndarray  # the length of every chunk, or where each one starts


def chunks_of(indices: np.ndarray, cuts: Cuts) -> np.ndarray:
    return cuts.searchsorted(indices, "right") - 1 if isinstance(cuts, np.ndarray) else indices // cuts


def chunk_sequence(indices: np.ndarray, cuts: Cuts, seed: int, epoch: int) -> np.ndarray:
    """The sorted `indices` with their chunks in random order."""
    chunks = chunks_of(indices, cuts)
    places = np.random.default_rng([seed, epoch]).permutation(chunks[-1] + 1)
    return indices[np.argsort(places[chunks], kind="stable")]


def smallest_ring(chunk_rows: int, batch_size: int) -> int:
    return 2 * batch_size + chunk_rows


def window_rows(count: int, ring_rows: int, chunk_rows: int, batch_size: int) -> int:
    """The largest window, in whole batches, for a ring of `ring_rows` and a sequence of `count` samples."""
    batches = -(-count // batch_size)
    if count <= ring_rows:
        return batches * batch_size
    # The ring holds two windows, and the rest of the chunk in which the second ends.
    most = (ring_rows - chunk_rows) // 2 // batch_size
    windows = -(-batches // most)
    return -(-batches // windows) * batch_size  # evened out, so that the last window is no sliver


def in_windows(count: int, window: int, rng: np.random.Generator) -> np.ndarray:
    """Positions in a sequence, shuffled within each window."""
    delivery = np.arange(count)
    for start in range(0, count, window):
        rng.shuffle(delivery[start : start + window])
    return delivery


@dataclass(frozen=True)
class Schedule:
    sequence: np.ndarray
    delivery: np.ndarray  # positions in the sequence, in the order of delivery
    window: int
    reads: list[list[range]]  # per window: the positions to read before it is served, one range per chunk

    @property
    def order(self) -> np.ndarray:
        return self.sequence[self.delivery]


def schedule(sequence: np.ndarray, cuts: Cuts, window: int, rng: np.random.Generator | None) -> Schedule:
    """Without `rng`, the sequence is delivered as it is."""
    count = len(sequence)
    delivery = np.arange(count) if rng is None else in_windows(count, window, rng)
    # A step back starts a read too: the samples that repeat to even out ranks can follow their own chunk.
    steps = (np.diff(chunks_of(sequence, cuts)) != 0) | (np.diff(sequence) <= 0)
    reads: list[list[range]] = [[] for _ in range(0, count, window)]
    for start, stop in pairwise([0, *(np.flatnonzero(steps) + 1).tolist(), count] if count else []):
        reads[start // window].append(range(start, stop))
    return Schedule(sequence, delivery, window, reads)
