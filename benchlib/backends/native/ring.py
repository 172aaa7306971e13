"""Reads compressed chunks into a ring of rows, one window ahead of the batches that are made from it."""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait

import numpy as np

from benchlib.loading.chunk_aware import fill_ring
from benchlib.order.chunked import Schedule

Tasks = list[Future[None]]


def through_ring(
    ring: np.ndarray,
    plan: Schedule,
    numbers: range,
    batch_size: int,
    read_rows: Callable[[int, np.ndarray], None],
    submit: Callable[..., Future[None]],
    tasks: set[Future[None]],
) -> Iterator[tuple[np.ndarray, Tasks]]:
    """For each of those batches: its rows in the ring, and the tasks that put them there.

    `tasks` holds all that may not be done, also the caller's own that read the ring.
    """

    def read(rows: range, after: Tasks) -> None:
        wait(after)
        fill_ring(ring, plan.sequence[rows.start : rows.stop], rows.start, read_rows)

    def start(reads: list[range], after: Tasks) -> Tasks:
        started = [submit(read, rows, after) for rows in reads]
        tasks.update(started)
        return started

    per_window = plan.window // batch_size
    window = numbers.start // per_window
    needed = [rows for part in plan.reads[: window + 1] for rows in part if rows.stop > window * plan.window]
    ready = coming = start(needed, [])
    for number in numbers:
        window, turn = divmod(number, per_window)
        if turn == 0 or number == numbers.start:
            # The next window takes the place of the one before this, whose batches must be made by then.
            ready, coming, earlier = coming or ready, [], list(tasks)
            unread = [rows for part in plan.reads[window + 1 : window + 2] for rows in part]
        yield plan.delivery[number * batch_size : (number + 1) * batch_size] % len(ring), ready
        share = math.ceil(len(unread) / (per_window - turn))
        coming += start(unread[:share], earlier)
        del unread[:share]
