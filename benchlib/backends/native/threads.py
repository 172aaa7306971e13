"""What `native`'s loaders share: threads, and the ring that they read compressed chunks into."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import chain, repeat
from typing import Any, NamedTuple

import numpy as np

from benchlib.backends.native import NativeOptions, remote
from benchlib.backends.native.ring import Tasks, through_ring
from benchlib.base.parallel import call_off, spans
from benchlib.base.progress import Bar
from benchlib.base.stopping import run_until
from benchlib.data.samples import Samples
from benchlib.loading.chunk_aware import ChunkAware
from benchlib.loading.engine import Batch
from benchlib.loading.epochs import Batches
from benchlib.loading.settings import Settings
from benchlib.native.jobs import Jobs
from benchlib.native.kernels.layout import INDEXING
from benchlib.native.kernels.library import compiled_fill
from benchlib.native.store import Store, in_memory
from benchlib.native.worker import Part, Worker


class Order(NamedTuple):
    """For one batch."""

    indices: np.ndarray
    draws: np.ndarray
    rows: np.ndarray | None  # in the ring, if they are there
    after: Tasks  # that put them there

    def wait_for_rows(self) -> None:
        for task in self.after:
            task.result()  # tasks start in turn, so these are already running
        self.after.clear()  # a window's batches share the list, and it can be long


class Pending(NamedTuple):
    tasks: Tasks
    collect: Callable[[], Batch]  # once those are done


class ThreadedLoader(ChunkAware):
    def __init__(self, samples: Samples, settings: Settings, options: NativeOptions) -> None:
        super().__init__(samples, settings)
        self._store = Store(samples, options.jpeg_index and samples.are_pictures)
        self._read_rows, blocks = self._store.extents.read_rows, None
        if samples.is_remote and options.order != "random" and not settings.selection.repeats:
            blocks, self._read_rows = remote.merged_blocks(samples, self._store.extents) or (
                None,
                self._read_rows,
            )
        self._plan_windows(options, blocks)

    def _start_threads(self) -> None:
        workers = self.settings.workers
        self._threads = ThreadPoolExecutor(workers, "benchlib-native") if workers else None
        self._readers = (
            ThreadPoolExecutor(remote.READERS, "benchlib-reader") if self.samples.is_remote else None
        )
        self._tasks: set[Future[None]] = set()  # the epoch's, that may not be done
        self._stop = threading.Event()  # which ends those that wait for remote storage
        self._ring: np.ndarray | None = None

    def _restart_after_fork(self) -> None:
        self._start_threads()

    def _submit(
        self, work: Callable[..., Any], *arguments: Any, threads: ThreadPoolExecutor | None = None
    ) -> Future[Any]:
        if threads := threads or self._threads:
            return threads.submit(run_until, self._stop, work, *arguments)
        done: Future[Any] = Future()
        done.set_result(work(*arguments))
        return done

    def _orders(self, batches: list[np.ndarray], epoch: int) -> Iterator[Order]:
        self._stop.set()
        call_off(self._tasks)  # those of an epoch that a worker thread ended
        self._tasks, self._stop = set(), threading.Event()
        rows: Iterator[tuple[np.ndarray | None, Tasks]] = repeat((None, []))
        if self._windowed and (read_rows := self._read_rows):
            if self._ring is None:
                self._ring = np.empty(self._ring_shape(), self._blocks.dtype)
            numbers, plan = range(len(self) - len(batches), len(self)), self._schedule(epoch)
            submit = partial(self._submit, threads=self._readers)
            rows = through_ring(self._ring, plan, numbers, self.batch_size, read_rows, submit, self._tasks)
        return (
            Order(i, draws, *found)
            for i, draws, found in zip(batches, self._draws(batches), rows, strict=False)
        )

    def _places(self, order: Order, part: slice = slice(None)) -> np.ndarray | None:
        """Of samples that are in the ring."""
        if order.rows is None or self._ring is None:
            return None
        return in_memory(self._ring, order.rows[part], self._blocks.planar)

    def _made_by(
        self, start: Callable[[Order], Pending], batches: list[np.ndarray], epoch: int, least_ahead: int = 0
    ) -> Batches:
        """`start` sets the threads to work on a batch."""
        most_pending = max(least_ahead, self.batches_ahead)
        orders, pending = self._orders(batches, epoch), deque[Pending]()
        tasks, stop = self._tasks, self._stop
        fetches = self.samples.is_remote and not self._windowed
        ahead = remote.fetched_ahead(self.samples, batches, most_pending)
        try:
            for order in orders:
                if fetches:
                    next(ahead)
                pending.append(start(order))
                tasks.difference_update([task for task in tasks if task.done()])
                tasks.update(pending[-1].tasks)
                if len(pending) > most_pending:
                    yield _collected(pending.popleft())
            while pending:
                yield _collected(pending.popleft())
        finally:
            stop.set()
            call_off(tasks)
            ahead.close()

    def files(self) -> Iterator[str]:
        index = self._store.index
        return chain(super().files(), map(str, index.existing_files() if index else ()))

    def build_index(self) -> dict[str, float]:
        if not (index := self._store.index):
            return {}
        if (seconds := index.seconds_to_build(self.samples.stamp)) is None:
            self.stop_epoch()
            compiled_fill()
            began, order = time.perf_counter(), self._order(0)
            jobs = Jobs(self._store, [()], ((0.0,) * 3, (1.0,) * 3), any_shape=True)
            jobs.records["stops_after"], workers = INDEXING, threading.local()

            def add(order: Order) -> None:
                order.wait_for_rows()
                workers.own = getattr(workers, "own", None) or Worker(self._store)
                workers.own.index(jobs.records, Part(order.indices, order.draws, self._places(order), []))

            def start(order: Order) -> Pending:
                return Pending([self._submit(add, order)], lambda: (None, order.indices))

            batches = [order[span] for span in spans(len(order), self.batch_size)][: len(self)]
            with Bar("Indexing", len(order)) as bar:
                for _, indices in self._made_by(start, batches, 0, self.settings.workers):
                    bar.update(len(indices))
            index.was_built(self.samples.stamp, seconds := time.perf_counter() - began)
        return {"index_s": seconds, "index_bytes": size} if (size := index.disk_bytes) else {}

    def _release(self) -> None:
        for threads in filter(None, (self._threads, self._readers)):
            threads.shutdown()
        self._tasks.clear()
        self._store.close()
        self._ring = None


def _collected(pending: Pending) -> Batch:
    for task in reversed(pending.tasks):  # the last ends last, so this thread wakes only once
        task.exception()
    for task in pending.tasks:
        task.result()
    return pending.collect()
