"""Lets a thread that waits for the network give up, once its work is no longer wanted."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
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
