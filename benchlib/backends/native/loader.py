"""The `native` backend: threads that each fill part of a batch with one compiled call, outside the GIL."""

import math
import threading
from collections import Counter
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from benchlib.backends.native import NativeOptions
from benchlib.backends.native.streamed import Streaming
from benchlib.backends.native.threads import Pending, Request, ThreadedLoader
from benchlib.loading.batch import Batches, Made
from benchlib.loading.orders.planned import PlannedBatches
from benchlib.loading.settings import DTYPES
from benchlib.loading.setup import Setup
from benchlib.loading.stages import Stages, StageTimer, time_stages
from benchlib.native.buffers import BatchMemory, Buffers
from benchlib.native.jobs import Jobs
from benchlib.native.kernels.layout import DECODING, READING
from benchlib.native.kernels.library import compiled_fill
from benchlib.native.worker import IN_KERNEL, Part, Worker
from benchlib.transforms.steps import Shape, shape_after

_LEAST_VALUES_PER_PART = 2_400_000  # 16 images of 224 px, so that handing out a part costs little beside it
_STREAMED_BYTES = 8 << 20  # a larger batch would only push everything else out of the cache


class NativeLoader(ThreadedLoader):
    def __init__(self, setup: Setup, options: NativeOptions) -> None:
        settings = setup.settings
        super().__init__(setup, options)
        compiled_fill()
        views = settings.views
        # A GPU normalises for itself, unless a step comes after that.
        sends_bytes = self.device.type == "cuda" and not any(s.on_floats for steps in views for s in steps)
        self._dtype, self._planar = "uint8" if sends_bytes else settings.dtype, settings.planar
        self._jobs = Jobs(self._store, views, settings.mean_std(self.channels), self._dtype, self._planar)
        self._pixel_bytes = self.channels * DTYPES[self._dtype].itemsize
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
        super()._start_threads()
        self._buffers = [Buffers(self.batches_ahead + 2) for _ in self.settings.views]
        self._workers: dict[int, Worker] = {}

    def _draw(self, job: np.ndarray, request: Request, rooms: list[BatchMemory], part: slice) -> None:
        request.wait_for_rows()
        if (thread := threading.get_ident()) not in self._workers:
            self._workers[thread] = Worker(self._store)
        places, outs = self._places(request, part), [room.memory()[part] for room in rooms]
        self._workers[thread].draw(job, Part(request.indices[part], request.draws[part], places, outs))

    def _start(self, job: np.ndarray, shapes: list[Shape] | None, request: Request) -> Pending:
        """Sets the threads to work on a batch. Without `shapes`, those of its views follow from its first."""
        indices, count = request.indices, len(request.indices)
        if shapes is None:
            job, stored = job.copy(), self._store.shape_of(int(indices[0]))
            job["height"], job["width"] = np.transpose([shape_after(v, stored) for v in self.settings.views])
            shapes = job[["height", "width"]].tolist()
        rooms = [
            BatchMemory(buffers, count, height * width * self._pixel_bytes)
            for buffers, (height, width) in zip(self._buffers, shapes, strict=True)
        ]
        step = -(-count // self._parts)
        parts = (slice(first, first + step) for first in range(0, count, step))
        tasks = [self._submit(self._draw, job, request, rooms, part) for part in parts]
        return Pending(tasks, partial(self._collect, indices, rooms, shapes))

    def _starter(self, job: np.ndarray) -> Callable[[Request], Pending]:
        return partial(self._start, job, job[["height", "width"]].tolist() if job["height"].all() else None)

    def _as_images(self, room: BatchMemory, sides: Shape) -> torch.Tensor:
        """Returns a batch's memory as (N, C, H, W). Views take far less time in NumPy than in torch."""
        values = room.hand_over().view("int16" if self._dtype == "bfloat16" else self._dtype)
        if self._planar:
            images = torch.from_numpy(values.reshape(-1, self.channels, *sides))
        else:
            images = torch.from_numpy(values.reshape(-1, *sides, self.channels).transpose(0, 3, 1, 2))
        return images.view(torch.bfloat16) if self._dtype == "bfloat16" else images

    def _collect(self, indices: np.ndarray, rooms: list[BatchMemory], shapes: list[Shape]) -> Made:
        views = [*map(self._as_images, rooms, shapes)]
        return views if len(views) > 1 else views[0], self.samples.labels[indices]

    def _job_for(self, epoch: int) -> np.ndarray:
        job = self._jobs.for_epoch(self.settings.seed, epoch)
        job["streams"] = self._streams
        return job

    def _batches(self, batches: PlannedBatches, epoch: int) -> Batches:
        return self._made_by(self._starter(self._job_for(epoch)), batches)

    def stages(self) -> Stages:
        """Times reading, decoding and augmenting.

        One kernel does all, so it is told to stop after reading, after decoding, and not at all.
        """

        def one_batch(timer: StageTimer, indices: np.ndarray) -> None:
            for stage in ("read", "decode", "augment"):
                timer(stage, self._make_until, stage, indices)

        times = time_stages(one_batch, len(self.samples), self.batch_size)
        read, decoded, whole = np.maximum.accumulate(list(times.values())).tolist()
        if 2 * sum(self.decoded().get(name, 0) for name in IN_KERNEL) < sum(self.decoded().values()):
            return {"read and decode": decoded, "augment": whole - decoded}  # the others never stop early
        return {"read": read, "decode": decoded - read, "augment": whole - decoded}

    def _make_until(self, stage: str, indices: np.ndarray) -> None:
        """Takes a batch through the stages up to `stage`, on this thread, so that they can be timed apart."""
        job = self._job_for(epoch=0)
        job["stops_after"] = {"read": READING, "decode": DECODING}.get(stage, 0)
        threads, self._threads = self._threads, None
        try:
            self._starter(job)(Request(indices, indices, None, []))
        finally:
            self._threads = threads

    def decoded(self) -> dict[str, int]:
        return dict(sum((worker.decoded for worker in list(self._workers.values())), Counter()))

    def _release(self) -> None:
        super()._release()
        for buffers in self._buffers:
            buffers.close()
        self._workers = {}


class StreamedLoader(Streaming, NativeLoader):
    """`native`'s threads, on shards that are streamed."""
