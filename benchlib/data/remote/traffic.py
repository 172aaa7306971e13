"""Counts what this process, and those that it forks, ask of remote storage."""

import multiprocessing
import time
from typing import Any

from benchlib.base.progress import heartbeat

_counts: Any = None


def start_counting() -> None:
    global _counts
    _counts = multiprocessing.get_context("fork").Array("q", 2)


def count(requests: int, size: int) -> None:
    if _counts is not None:
        with _counts.get_lock():
            _counts[0], _counts[1] = _counts[0] + requests, _counts[1] + size


def so_far() -> tuple[int, int]:
    """Returns how many requests were made, and how many bytes received."""
    return (0, 0) if _counts is None else (_counts[0], _counts[1])


def wait_until_quiet() -> None:
    """Workers may still be fetching for an epoch that was left."""
    before = None
    while before != (before := so_far()):
        heartbeat()
        time.sleep(0.5)
