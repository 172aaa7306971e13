"""Times whole epochs of a loader with worker processes."""

import time
from collections.abc import Iterable
from typing import Any

from benchlib.bench.resources import Resources


def epoch_rate(loader: Iterable[Any], part: int | str, round: int) -> float:
    """Returns the samples per second over one epoch. It counts the rows in that part of each batch."""
    began, count = time.perf_counter(), sum(len(batch[part]) for batch in loader)
    seconds = time.perf_counter() - began
    Resources().wait_until_idle()
    return count / seconds
