"""What `native`'s loaders share: threads, and the ring that they read compressed chunks into."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import chain, repeat
from typing import Any, NamedTuple

import numpy as np

from benchlib.backends.native import NativeOptions, remote
from benchlib.backends.native.ring import Tasks, through_ring
from benchlib.base.parallel import call_off
from benchlib.base.progress import Bar
from benchlib.base.stopping import run_until
from benchlib.data.formats.shard_stream import ShardStream
from benchlib.loading.batch import Batches, Made
from benchlib.loading.engine import Engine
from benchlib.loading.orders.by_chunk import ChunkOrder
from benchlib.loading.orders.choice import order_for_blocks
from benchlib.loading.orders.order import Place
from benchlib.loading.orders.planned import PlannedBatches
from benchlib.loading.setup import Setup
from benchlib.loading.streaming.order import StreamOrder
from benchlib.native.jobs import Jobs
from benchlib.native.kernels.layout import INDEXING
from benchlib.native.store import Store, in_memory
from benchlib.native.worker import Part, Worker


class Request(NamedTuple):
    """What the threads need to make one batch."""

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
    collect: Callable[[], Made]  # once those are done


class ThreadedLoader(Engine):
    """An engine with threads that read chunks or remote samples ahead, and may also make the batches."""

    _ring_is_planar = False

    def __init__(self, setup: Setup, options: NativeOptions) -> None:
        samples = setup.samples
        self._store = Store(samples, options.jpeg_index and samples.are_pictures and self.has_length)
        blocks, self._read_rows = samples.blocks(), self._store.extents.read_rows
        if isinstance(samples, ShardStream):
            super().__init__(setup, StreamOrder(setup.settings, samples, options.buffer_mb))
            return
        if samples.is_remote and options.order != "random" and not setup.settings.selection.repeats:
            blocks, self._read_rows = remote.merged_blocks(samples, self._store.extents) or (
                blocks,
                self._read_rows,
            )
        super().__init__(setup, order_for_blocks(setup, blocks, options))
        self.batches_per_cycle, self._ring_is_planar = (
            self.order.batches_per_cycle,
            bool(blocks and blocks.planar),
        )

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
        super()._restart_after_fork()
        self._start_threads()

    def _submit(
        self, work: Callable[..., Any], *arguments: Any, threads: ThreadPoolExecutor | None = None
    ) -> Future[Any]:
        if threads := threads or self._threads:
            return threads.submit(run_until, self._stop, work, *arguments)
        done: Future[Any] = Future()
        done.set_result(work(*arguments))
        return done

    def _requests(self, batches: PlannedBatches) -> Iterator[Request]:
        self._stop.set()
        call_off(self._tasks)  # those of an epoch that a worker thread ended
        self._tasks, self._stop = set(), threading.Event()
        return self._requests_for(batches)

    def _requests_for(self, batches: PlannedBatches) -> Iterator[Request]:
        rows: Iterator[tuple[np.ndarray | None, Tasks]] = repeat((None, []))
        if isinstance(self.order, ChunkOrder) and batches.schedule and self._read_rows:
            if self._ring is None:
                self._ring = np.empty(self.order.ring_shape(), self.order.blocks.dtype)
            submit = partial(self._submit, threads=self._readers)
            rows = through_ring(
                self._ring,
                batches.schedule,
                batches.numbers,
                self.batch_size,
                self._read_rows,
                submit,
                self._tasks,
            )
        return (Request(*batch, *found) for batch, found in zip(batches.with_draws(), rows, strict=False))

    def _places(self, request: Request, part: slice = slice(None)) -> np.ndarray | None:
        """Returns the places of the samples, if they are in the ring."""
        if request.rows is None or self._ring is None:
            return None
        return in_memory(self._ring, request.rows[part], self._ring_is_planar)

    def _made_by(
        self, start: Callable[[Request], Pending], batches: PlannedBatches, least_ahead: int = 0
    ) -> Batches:
        """Yields the batches, on each of which `start` sets the threads to work."""
        most_pending = max(least_ahead, self.batches_ahead)
        requests, pending = self._requests(batches), deque[Pending]()
        tasks, stop = self._tasks, self._stop
        fetches = self.samples.is_remote and self.has_length and batches.schedule is None
        ahead = remote.fetched_ahead(self.samples, batches, most_pending)
        try:
            for request in requests:
                if fetches:
                    next(ahead)
                pending.append(start(request))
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
        index = self._store.index
        return index.built_by(self._index_all, self.samples.stamp) if index else {}

    def _index_all(self) -> None:
        self.stop_epoch()
        jobs = Jobs(self._store, [()], ((0.0,) * 3, (1.0,) * 3), any_shape=True)
        jobs.records["stops_after"], workers = INDEXING, threading.local()

        def add(request: Request) -> None:
            request.wait_for_rows()
            workers.own = getattr(workers, "own", None) or Worker(self._store)
            workers.own.index(jobs.records, Part(request.indices, request.draws, self._places(request), []))

        def start(request: Request) -> Pending:
            return Pending([self._submit(add, request)], lambda: (None, request.indices))

        with Bar("Indexing", self.order.count()) as bar:
            for _, indices in self._made_by(start, self.order.batches_from(Place()), self.settings.workers):
                bar.update(len(indices))

    def _release(self) -> None:
        super()._release()
        for threads in filter(None, (self._threads, self._readers)):
            threads.shutdown()
        self._tasks.clear()
        self._store.close()
        self._ring = None


def _collected(pending: Pending) -> Made:
    for task in reversed(pending.tasks):  # the last ends last, so this thread wakes only once
        task.exception()
    for task in pending.tasks:
        task.result()
    return pending.collect()
