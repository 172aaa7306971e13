"""The `native` backend: threads that each fill part of a batch with one compiled call, outside the GIL."""

import math
import threading
import warnings
from collections import Counter, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
import torch
from torchvision.transforms import Compose

from benchlib.backends.native import NativeOptions
from benchlib.backends.native.buffers import BatchMemory, Buffers
from benchlib.backends.native.jobs import Jobs
from benchlib.backends.native.kernels.layout import DECODING, READING
from benchlib.backends.native.kernels.library import compiled_fill
from benchlib.backends.native.own_code import OwnCodeWorker
from benchlib.backends.native.ring import Tasks, through_ring
from benchlib.backends.native.store import Store, in_memory
from benchlib.backends.native.worker import Part, Worker
from benchlib.loading.chunk_aware import ChunkAware
from benchlib.loading.epochs import Batches
from benchlib.loading.loader import Batch, Loader
from benchlib.loading.settings import DTYPES, Settings
from benchlib.loading.stages import Stages, StageTimer, time_stages
from benchlib.loading.workers.assemble import Assembler
from benchlib.loading.workers.loader import InProcesses
from benchlib.parallel import call_off, spans
from benchlib.recipes.steps import Shape, shape_after
from benchlib.sources.samples import Samples

_LEAST_VALUES_PER_PART = 2_400_000  # 16 images of 224 px, so that handing out a part costs little beside it
_STREAMED_BYTES = 8 << 20  # a larger batch would only push everything else out of the cache


class _Order(NamedTuple):
    indices: np.ndarray
    draws: np.ndarray
    rows: np.ndarray | None  # in the ring, if they are there
    after: Tasks  # that put them there


class _Pending(NamedTuple):
    indices: np.ndarray
    shapes: list[Shape]  # this and `rooms` for each view
    rooms: list[BatchMemory]
    tasks: Tasks


class NativeLoader(ChunkAware):
    def __init__(self, samples: Samples, settings: Settings, options: NativeOptions) -> None:
        super().__init__(samples, settings)
        self._plan_windows(options)
        compiled_fill()
        self._store, views = Store(samples), settings.views
        # A GPU normalises for itself, unless a step comes after that.
        sends_bytes = self.device.type == "cuda" and not any(s.on_floats for steps in views for s in steps)
        self._dtype, self._planar = "uint8" if sends_bytes else settings.dtype, settings.planar
        self._jobs = Jobs(self._store, views, settings.mean_std(self.channels), self._dtype, self._planar)
        values = (
            settings.batch_size * self.channels * sum(math.prod(shape_after(v) or (64, 64)) for v in views)
        )
        self._parts = max(1, min(settings.workers, values // _LEAST_VALUES_PER_PART))
        self._streams = (
            values * DTYPES[self._dtype].itemsize >= _STREAMED_BYTES and not self._jobs.writes_twice
        )
        # Enough to keep every thread busy. Small batches, which are not split, get as many again.
        at_once = math.ceil(settings.workers / self._parts)
        self.batches_ahead = 2 * at_once if values < _LEAST_VALUES_PER_PART else at_once
        self.batches_ahead = max(self.batches_ahead, (options.prefetch_factor or 0) * bool(settings.workers))
        self.batches_per_cycle = max(self.batches_per_cycle, at_once)
        self._start_threads()

    def _start_threads(self) -> None:
        workers = self.settings.workers
        self._buffers = [Buffers(self.batches_ahead + 2) for _ in self.settings.views]
        self._threads = ThreadPoolExecutor(workers, "benchlib-native") if workers else None
        self._workers: dict[int, Worker] = {}
        self._tasks: set[Future[None]] = set()  # the epoch's, that may not be done
        self._ring: np.ndarray | None = None

    def _restart_after_fork(self) -> None:
        self._start_threads()

    def _submit(self, work: Callable[..., None], *arguments: Any) -> Future[None]:
        if self._threads:
            return self._threads.submit(work, *arguments)
        work(*arguments)
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def _draw(self, job: np.ndarray, order: _Order, rooms: list[BatchMemory], part: slice) -> None:
        _wait_for_rows(order)
        if (thread := threading.get_ident()) not in self._workers:
            self._workers[thread] = Worker(self._store)
        places = None
        if order.rows is not None and self._ring is not None:
            places = in_memory(self._ring, order.rows[part], self._blocks.planar)
        outs = [room.memory()[part] for room in rooms]
        self._workers[thread].draw(job, Part(order.indices[part], order.draws[part], places, outs))

    def _start(self, job: np.ndarray, order: _Order) -> _Pending:
        indices, count = order.indices, len(order.indices)
        if not job["height"].all():
            job, stored = job.copy(), self._store.shape_of(int(indices[0]))
            job["height"], job["width"] = np.transpose([shape_after(v, stored) for v in self.settings.views])
        shapes, pixel_bytes = job[["height", "width"]].tolist(), self.channels * DTYPES[self._dtype].itemsize
        rooms = [
            BatchMemory(buffers, count, math.prod(shape) * pixel_bytes)
            for buffers, shape in zip(self._buffers, shapes, strict=True)
        ]
        parts = [slice(part.start, part.stop) for part in spans(count, -(-count // self._parts))]
        return _Pending(
            indices, shapes, rooms, [self._submit(self._draw, job, order, rooms, p) for p in parts]
        )

    def _as_images(self, room: BatchMemory, sides: Shape) -> torch.Tensor:
        (height, width), memory = sides, room.hand_over()
        steps = (height * width, width, 1) if self._planar else (1, width * self.channels, self.channels)
        images, shape = torch.from_numpy(memory).view(DTYPES[self._dtype]), (self.channels, height, width)
        return images.as_strided((len(memory), *shape), (math.prod(shape), *steps))

    def _collect(self, pending: _Pending) -> Batch:
        for task in reversed(pending.tasks):  # the last ends last, so this thread wakes only once
            task.exception()
        for task in pending.tasks:
            task.result()
        views = [*map(self._as_images, pending.rooms, pending.shapes)]
        return views if len(views) > 1 else views[0], self.samples.labels[pending.indices]

    def _orders(self, batches: list[np.ndarray], epoch: int) -> Iterator[_Order]:
        call_off(self._tasks)  # those of an epoch that a worker thread ended
        self._tasks = set()
        rows: Iterator[tuple[np.ndarray | None, Tasks]] = repeat((None, []))
        if self._windowed and (read_rows := self._store.extents.read_rows):
            if self._ring is None:
                shape = (min(self._ring_rows, len(self.samples)), *self._blocks.row_shape)
                self._check_memory(shape, "Lower buffer_mb.")
                self._ring = np.empty(shape, np.uint8)
            numbers, plan = range(len(self) - len(batches), len(self)), self._schedule(epoch)
            rows = through_ring(
                self._ring, plan, numbers, self.batch_size, read_rows, self._submit, self._tasks
            )
        return (
            _Order(i, draws, *found)
            for i, draws, found in zip(batches, self._draws(batches), rows, strict=False)
        )

    def _job_for(self, epoch: int) -> np.ndarray:
        job = self._jobs.for_epoch(self.settings.seed, epoch)
        job["streams"] = self._streams
        return job

    def _batches(self, batches: list[np.ndarray], epoch: int) -> Batches:
        job, orders, pending = self._job_for(epoch), self._orders(batches, epoch), deque[_Pending]()
        tasks = self._tasks
        try:
            for order in orders:
                pending.append(self._start(job, order))
                tasks.difference_update([task for task in tasks if task.done()])
                tasks.update(pending[-1].tasks)
                if len(pending) > self.batches_ahead:
                    yield self._collect(pending.popleft())
            while pending:
                yield self._collect(pending.popleft())
        finally:
            call_off(tasks)

    def stages(self) -> Stages:
        """One kernel does all, so it is told to stop after reading, after decoding, and not at all."""

        def one_batch(timer: StageTimer, indices: np.ndarray) -> None:
            for stage in ("read", "decode", "augment"):
                timer(stage, self._make_until, stage, indices)

        times = time_stages(one_batch, len(self.samples), self.batch_size)
        read, decoded, whole = np.maximum.accumulate(list(times.values())).tolist()
        if 2 * self.decoded().get("libjpeg-turbo", 0) < sum(self.decoded().values()):
            return {"read and decode": decoded, "augment": whole - decoded}  # the others never stop early
        return {"read": read, "decode": decoded - read, "augment": whole - decoded}

    def _make_until(self, stage: str, indices: np.ndarray) -> None:
        """Takes a batch through the stages up to `stage`, on this thread, so that they can be timed apart."""
        job = self._job_for(epoch=0)
        job["stops_after"] = {"read": READING, "decode": DECODING}.get(stage, 0)
        threads, self._threads = self._threads, None
        try:
            self._start(job, _Order(indices, indices, None, []))
        finally:
            self._threads = threads

    def decoded(self) -> dict[str, int]:
        return dict(sum((worker.decoded for worker in list(self._workers.values())), Counter()))

    def _release(self) -> None:
        if self._threads:
            self._threads.shutdown()
        self._tasks.clear()
        self._store.close()
        for buffers in self._buffers:
            buffers.close()
        self._workers, self._ring = {}, None


def _wait_for_rows(order: _Order) -> None:
    for task in order.after:
        task.result()  # tasks start in turn, so these are already running
    order.after.clear()  # a window's batches share the list, and it can be long


class OwnCodeLoader(NativeLoader):
    """The GIL would hold the user's code back, so processes make the batches. Threads only read chunks."""

    _transforms_targets = True

    def __init__(self, samples: Samples, settings: Settings, options: NativeOptions) -> None:
        super().__init__(samples, settings, options)
        assert settings.own_code
        processes = InProcesses(settings.workers, options, self.device.type == "cuda")
        self._pool, (self.batches_ahead, cycle) = processes.pool, processes.pace
        self.batches_per_cycle = max(self.batches_per_cycle, cycle)
        rest = processes.portable("transform", Compose(settings.own_code.rest))
        assembler = Assembler(
            samples, rest, processes.portable("target_transform", settings.target_transform), True
        )
        self._make_worker = partial(OwnCodeWorker, assembler, settings.steps, settings.seed)

    def _task(self, epoch: int, order: _Order) -> tuple[Any, ...]:
        _wait_for_rows(order)
        rows = (
            None
            if order.rows is None or self._ring is None
            else (self._ring[order.rows], self._blocks.planar)
        )
        return "batch", order.indices, order.draws, epoch, rows

    def _batches(self, batches: list[np.ndarray], epoch: int) -> Batches:
        tasks = map(partial(self._task, epoch), self._orders(batches, epoch))
        try:
            with closing(self._pool.results(self._make_worker, tasks)) as results:
                yield from results
        finally:
            call_off(self._tasks)

    def stages(self) -> Stages:
        return {}

    def _release(self) -> None:
        self._pool.stop()
        super()._release()

    def _restart_after_fork(self) -> None:
        self._pool.leave_to_parent()
        super()._restart_after_fork()


def native_loader(samples: Samples, settings: Settings, options: NativeOptions) -> Loader:
    if options.worker_init_fn and not settings.own_code:
        warnings.warn(
            "worker_init_fn is not called: every step is compiled, so no process starts.", stacklevel=4
        )
    return (OwnCodeLoader if settings.own_code else NativeLoader)(samples, settings, options)
