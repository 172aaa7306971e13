"""How `native` hides the wait for remote storage: many requests in flight, and neighbours in one."""

from collections import deque
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np

from benchlib.data.extents import ENCODED, Blocks, Extents
from benchlib.data.fetching import fetched_in_turn, fetched_together
from benchlib.data.image_files import ImageFiles
from benchlib.data.samples import Samples

ReadRows = Callable[[int, np.ndarray], None]

READERS = 24  # threads that each wait for one block
_BLOCK_BYTES = 4 << 20
_SAMPLES_AHEAD, _BYTES_AHEAD = 512, 256 << 20


def _read_files(samples: Samples, start: int, out: np.ndarray) -> None:
    for index in fetched_in_turn(samples, range(start, start + len(out))):
        out[index - start] = np.frombuffer(samples.encoded(index) or b"", np.uint8)


def _read_chunks(samples: Samples, starts: np.ndarray, read: ReadRows, start: int, out: np.ndarray) -> None:
    stop = start + len(out)
    inner = starts[starts.searchsorted(start, "right") : starts.searchsorted(stop)].tolist()
    with fetched_together(samples, range(start, stop)):
        for first, last in pairwise([start, *inner, stop]):
            read(first, out[first - start : last - start])


def merged_blocks(samples: Samples, extents: Extents) -> tuple[Blocks, ReadRows] | None:
    """Runs of samples that are worth a request, and what reads one. None if each needs its own."""
    if isinstance(samples, ImageFiles) or not samples.byte_ranges(0):
        return None
    if (own := samples.blocks()) and extents.read_rows:
        starts = np.arange(0, len(samples), own.rows) if own.starts is None else own.starts
        count = max(1, _BLOCK_BYTES // (own.rows * own.row_bytes))
        blocks = replace(own, rows=own.rows * count, costly=True, starts=starts[::count])
        return blocks, partial(_read_chunks, samples, starts, extents.read_rows)
    if np.any(extents.shapes[0] != ENCODED):
        return None
    size = max(1, samples.disk_bytes // len(samples))
    rows = max(1, _BLOCK_BYTES // size)
    return Blocks(rows, (), False, rows > 1, np.dtype(object), None, size), extents.read_rows or partial(
        _read_files, samples
    )


def fetched_ahead(
    samples: Samples, batches: Sequence[np.ndarray], in_work: int
) -> Generator[None, None, None]:
    """Fetches remote samples before they are needed.

    Each step asks for the samples of a later batch. `in_work` batches may still be reading theirs.
    """
    count = min(_SAMPLES_AHEAD, _BYTES_AHEAD * len(samples) // max(1, samples.disk_bytes))
    ahead, asked = max(1, count // len(batches[0])), deque[ExitStack]()

    def ask_for(some: Sequence[np.ndarray]) -> None:
        for indices in some:
            asked.append(stack := ExitStack())
            stack.enter_context(fetched_together(samples, indices))

    try:
        ask_for(batches[:ahead])
        for number in range(len(batches)):
            ask_for(batches[number + ahead : number + ahead + 1])
            if number > in_work:
                asked.popleft().close()
            yield
    finally:
        for stack in asked:
            stack.close()
