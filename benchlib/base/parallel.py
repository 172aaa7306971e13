"""Work in several processes or threads: an ordered map with bounded memory, and a shared array."""

import ctypes
import math
import mmap
import multiprocessing
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from functools import partial
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from benchlib.base.errors import BenchlibError
from benchlib.base.limits import usable_cores
from benchlib.base.progress import Bar
from benchlib.base.system import keep_freed_memory

Task = TypeVar("Task")
Result = TypeVar("Result")

_work: Callable[[Any], Any]


def exit_with(owner: int, *, whole_group: bool = False) -> None:
    """Ends this process once the process `owner` has.

    Under forkserver and torchrun, that is not its parent.
    """

    def has_ended() -> bool:
        if is_parent:
            return os.getppid() != owner
        import psutil

        try:
            return psutil.Process(owner).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    def watch() -> None:
        while not has_ended():
            time.sleep(0.2)
        if whole_group:
            os.killpg(0, signal.SIGKILL)
        os._exit(1)

    is_parent = os.getppid() == owner
    threading.Thread(target=watch, daemon=True).start()


def start_method_of(given: str | None) -> str:
    return (
        given
        or multiprocessing.get_start_method(allow_none=True)
        or multiprocessing.get_all_start_methods()[0]
    )


def main_guard_advice(start_method: str | None) -> str:
    """Returns the advice on a main guard, for the error about a worker that died."""
    if start_method_of(start_method) == "fork":
        return ""
    return (
        f" Workers that start by {start_method_of(start_method)} run your script again, so it must do its "
        "work under `if __name__ == '__main__':`."
    )


def _start_worker(work: Callable[[Any], Any], owner: int) -> None:
    global _work
    _work = work
    keep_freed_memory()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles an interrupt
    exit_with(owner)


def call_in_pool(task: Any) -> Any:
    return _work(task)


def process_pool(work: Callable[[Any], Any], workers: int) -> ProcessPoolExecutor:
    """Starts a pool of processes.

    `work` goes to each worker once, so it may hold large state. `call_in_pool` calls it there.
    """
    return ProcessPoolExecutor(workers, initializer=_start_worker, initargs=(work, os.getpid()))


def ordered_map(
    work: Callable[[Task], Result], tasks: Iterable[Task], workers: int, ahead: int = 2
) -> Generator[Result, None, None]:
    """Yields `work(task)` in order, with at most `ahead` tasks per worker in flight."""
    if workers <= 1 or multiprocessing.current_process().daemon:  # a daemon may not have children
        yield from map(work, tasks)
        return
    pool = process_pool(work, workers)
    pending: deque[Future[Result]] = deque()
    try:
        for task in tasks:
            pending.append(pool.submit(call_in_pool, task))
            if len(pending) > ahead * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except BrokenProcessPool as error:
        raise BenchlibError(
            "A worker process died. If the machine ran out of memory, use fewer workers or smaller chunks."
            + main_guard_advice(None)
        ) from error
    finally:
        pool.shutdown(cancel_futures=True)


class SharedArray:
    """Memory for the processes that `start_method` starts after this is made."""

    def __init__(self, shape: tuple[int, ...], start_method: str | None, dtype: DTypeLike = np.uint8) -> None:
        self.shape, self._dtype = shape, np.dtype(dtype)
        # An anonymous mapping is not limited by /dev/shm, but only a fork inherits it.
        forks, size = start_method_of(start_method) == "fork", math.prod(shape) * self._dtype.itemsize
        self._memory: Any = mmap.mmap(-1, size) if forks else multiprocessing.RawArray("B", size)

    @property
    def array(self) -> np.ndarray:
        return np.frombuffer(self._memory, self._dtype).reshape(self.shape)


def _in_slot(
    work: Callable[[Task, np.ndarray], Result], slots: SharedArray, numbered: tuple[int, Task]
) -> Result:
    number, task = numbered
    return work(task, slots.array[number % slots.shape[0]])


def bulk_map(
    work: Callable[[Task, np.ndarray], Result], tasks: Sequence[Task], workers: int, size: int
) -> Generator[tuple[Result, np.ndarray], None, None]:
    """Works as `ordered_map`, for results too large for a pipe: `work` also fills a buffer of `size` bytes.

    The buffer is yielded with the result, and is valid until the next is asked for.
    """
    workers = max(1, min(workers, len(tasks)))
    ahead = 1 if size > 32e6 else 3
    slots = SharedArray((ahead * workers + 1 if workers > 1 else 1, size), None)
    for number, result in enumerate(
        ordered_map(partial(_in_slot, work, slots), enumerate(tasks), workers, ahead)
    ):
        yield result, slots.array[number % slots.shape[0]]


def never_collect(inherited: object) -> None:
    """Keeps alive what a forked child has of its parent's threads and workers.

    Ending them would hang, or stop those.
    """
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))


def call_off(tasks: Iterable[Future[Any]]) -> None:
    """Cancels the tasks of a loader's threads, and waits for those that have started.

    The garbage collector can end an epoch on one of those very threads, which must not wait for itself.
    """
    started = [task for task in tasks if not task.cancel()]
    if not threading.current_thread().name.startswith("benchlib-"):
        wait(started)


def spans(count: int, step: int) -> list[range]:
    """Cuts `range(count)` into consecutive ranges of `step`."""
    return [range(start, min(start + step, count)) for start in range(0, count, step)]


def over_spans(work: Callable[[range], Result], count: int, step: int, text: str) -> list[Result]:
    """Calls `work` on each span of `range(count)`, on all cores and with a progress bar."""
    tasks, results = spans(count, step), []
    with Bar(text, count) as bar:
        for task, result in zip(
            tasks, ordered_map(work, tasks, min(usable_cores(), len(tasks))), strict=True
        ):
            results.append(result)
            bar.update(len(task))
    return results
