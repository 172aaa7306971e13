"""Batches from compressed files on disk, for which each chunk is decompressed once per epoch."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from benchlib.order.chunked import chunks_of

Rows = tuple[np.ndarray, ...]  # inputs and targets


def batches_by_chunk(
    sequence: np.ndarray,
    delivery: np.ndarray,
    starts: np.ndarray,
    window: int,
    batch_size: int,
    read: Callable[[Iterable[np.ndarray]], Iterator[Rows]],
) -> Iterator[Rows]:
    """`sequence` has the samples chunk by chunk, and `read` gives the rows of some runs of them in turn."""
    runs = read(np.split(sequence, np.flatnonzero(np.diff(chunks_of(sequence, starts))) + 1))
    held: list[Rows] = []
    for first in range(0, len(delivery), window):
        while sum(len(rows[0]) for rows in held) < min(window, len(sequence) - first):
            held.append(next(runs))
        arrays = [np.concatenate(parts) for parts in zip(*held, strict=True)]
        held = [tuple(array[window:].copy() for array in arrays)]
        for start in range(first, min(first + window, len(delivery)), batch_size):
            yield tuple(array[delivery[start : start + batch_size] - first] for array in arrays)
    next(runs, None)  # so that its pass ends
