"""Has threads read chunks into a ring of rows, one window ahead of the batches that are made from it."""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait

import numpy as np

from benchlib.order.chunked import Read, Schedule

Tasks = list[Future[None]]


def through_ring(
    ring: np.ndarray,
    schedule: Schedule,
    numbers: range,
    batch_size: int,
    read_rows: Callable[[int, np.ndarray], None],
    submit: Callable[..., Future[None]],
    tasks: set[Future[None]],
) -> Iterator[tuple[np.ndarray, Tasks]]:
    """Yields the rows in the ring of each of those batches, and the tasks that put them there.

    `tasks` holds all that may not be done, also the caller's own that read the ring.
    """

    def read(one: Read, after: Tasks) -> None:
        wait(after)
        one.into_ring(ring, read_rows)

    def start(reads: list[Read], after: Tasks) -> Tasks:
        started = [submit(read, one, after) for one in reads]
        tasks.update(started)
        return started

    passes = schedule.passes(numbers, batch_size)
    ready = start(next(passes).reads, [])
    for served, unread in passes:
        # The next window takes the place of the one before this, whose batches must be made by then.
        coming, earlier = [], list(tasks)
        for number in served:
            yield schedule.positions_of_batch(number, batch_size) % len(ring), ready
            share = math.ceil(len(unread) / (served.stop - number))
            coming += start(unread[:share], earlier)
            del unread[:share]
        ready = coming or ready
