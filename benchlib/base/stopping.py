"""Lets a thread that waits for the network give up, once its work is no longer wanted."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any, TypeVar

Result = TypeVar("Result")

_CHECK_EVERY_S = 0.1
_this_thread = threading.local()


class Stopped(Exception):
    """Ends work whose result nobody will ask for."""


def run_until(stop: threading.Event, work: Callable[..., Result], *arguments: Any) -> Result:
    """Returns what `work` does. Within it, `result_of` raises `Stopped` once `stop` is set."""
    _this_thread.stop = stop
    try:
        return work(*arguments)
    finally:
        _this_thread.stop = None


def check_not_stopped() -> None:
    """Raises `Stopped` if this thread's work has been."""
    if (stop := getattr(_this_thread, "stop", None)) and stop.is_set():
        raise Stopped


def result_of(request: Future[Result]) -> Result:
    """Waits for a request, and cancels it if this thread's work is stopped first."""
    stop = getattr(_this_thread, "stop", None)
    while stop and not request.done():
        if stop.is_set():
            request.cancel()
            raise Stopped
        with suppress(TimeoutError):
            request.exception(_CHECK_EVERY_S)
    return request.result()


def in_threads(
    work: Callable[[Any], Result], items: Iterable[Any], count: int
) -> Generator[Result, None, None]:
    """Yields what `work` gives for each item, from `count` threads. An error or interrupt stops all."""
    stop, threads = threading.Event(), ThreadPoolExecutor(count, "benchlib-reader")
    try:
        yield from threads.map(partial(run_until, stop, work), items)
    finally:
        stop.set()
        threads.shutdown(cancel_futures=True)


def read_ahead(items: Generator[Result, None, None], count: int) -> Generator[Result, None, None]:
    """Yields the items, of which a thread keeps `count` ready."""
    stop, thread = threading.Event(), ThreadPoolExecutor(1, "benchlib-stream")

    def ask() -> Future[list[Result]]:
        return thread.submit(run_until, stop, lambda: [] if stop.is_set() else list(islice(items, 1)))

    try:
        coming = deque(ask() for _ in range(count))
        while found := coming.popleft().result():
            coming.append(ask())
            yield found[0]
    finally:
        stop.set()
        with suppress(RuntimeError):  # which the end of the program raises
            thread.submit(items.close)
        thread.shutdown(wait=not threading.current_thread().name.startswith("benchlib-"))
