"""Has worker processes read chunks into a ring that they share with the main process."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from benchlib.loading.pool import Task
from benchlib.order.chunked import Pass


def batches_in_ring(
    passes: Iterable[Pass], run: Callable[[list[Task]], Iterator[Any]], workers: int
) -> Iterator[int]:
    """Yields each batch's number once its samples are in the ring, where they stay until the next.

    `run` gives tasks to the workers, whose method `fill` takes a list of reads.
    """
    workers = max(1, workers)
    for numbers, reads in passes:
        results = run([("fill", []), *(("fill", reads[worker::workers]) for worker in range(workers))])
        next(results)  # the empty fill returns at once, with the others under way
        yield from numbers
        deque(results, maxlen=0)
