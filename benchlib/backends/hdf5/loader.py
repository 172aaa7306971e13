"""The `hdf5` backend's loader.

Where one image cannot be read without decompressing many, the workers decompress each chunk once, into a
ring buffer that they share, and make their batches from there. `chunk_aware` plans this.
"""

import math
from collections import deque
from typing import Any

import numpy as np
import torch.distributed as dist

from benchlib.backends.hdf5 import Hdf5Options
from benchlib.backends.hdf5.worker import Hdf5Worker
from benchlib.base.parallel import SharedArray
from benchlib.data.formats.hdf5.read import Hdf5Images
from benchlib.loading.chunk_aware import ChunkAware
from benchlib.loading.epochs import Batches
from benchlib.loading.settings import Settings
from benchlib.loading.workers.loader import DataLoaderBackend
from benchlib.loading.workers.pool import Task
from benchlib.order.chunked import Schedule
from benchlib.order.epoch import sample_seeds

_BYTES_PER_FILL = 8_000_000  # small chunks go to a worker several at a time


class Hdf5Loader(DataLoaderBackend, ChunkAware):
    samples: Hdf5Images

    def __init__(self, samples: Hdf5Images, settings: Settings, options: Hdf5Options) -> None:
        super().__init__(samples, settings, options)
        self._local: Hdf5Worker | None = None  # the original of the workers' copies
        self._untouched = all(
            step is None for step in (settings.recipe, settings.users, settings.target_transform)
        )
        if options.mode == "memory":
            self._check_memory(math.prod(samples.stored_shape) * samples.dtype.itemsize, "Use mode='disk'.")
            samples.hold_in_memory(self._shared(samples.stored_shape))
            self.reads = samples.reads
        self._plan_windows(options)

    def _shared(self, shape: tuple[int, ...]) -> SharedArray:
        return SharedArray(shape, self._start_method if self.settings.workers else "fork", self.samples.dtype)

    def _worker(self) -> Hdf5Worker:
        ring = self._shared(self._ring_shape()) if self._windowed else None
        self._local = Hdf5Worker(self.assembler, self.samples, ring, self._untouched)
        return self._local

    def _batches(self, batches: list[np.ndarray], epoch: int) -> Batches:
        if not self._windowed:
            yield from super()._batches(batches, epoch)
            return
        plan, size = self._schedule(epoch), self.batch_size
        per_window, done = plan.window // size, len(self) - len(batches)
        window, end = done // per_window, len(self)
        # A resumed window also needs what the ones before it have read ahead.
        earlier = [
            rows for part in plan.reads[: window + 1] for rows in part if rows.stop > window * plan.window
        ]
        # A pass ends only when all of its tasks have. That keeps the ring's readers and writers apart.
        yield from self._pass([], plan, earlier)
        for following, first in enumerate(range(window * per_window, end, per_window), window + 1):
            serve = [
                (
                    "batch_from_ring",
                    batches[n - done],
                    sample_seeds(batches[n - done], self.settings.seed, epoch),
                    plan.delivery[n * size : (n + 1) * size],
                )
                for n in range(max(first, done), min(first + per_window, end))
            ]
            yield from self._pass(serve, plan, [rows for part in plan.reads[following:][:1] for rows in part])

    def _pass(self, serve: list[Task], plan: Schedule, coming: list[range]) -> Batches:
        """Yields the batches of `serve`, while what is `coming` is read into the ring."""
        reads = [(plan.sequence[rows.start : rows.stop], rows.start) for rows in coming]
        workers = max(1, self.settings.workers)
        if self._untouched:
            # Such a batch is a mere copy, cheaper to make here than to hand over. The workers only read.
            fills = [("fill", reads[worker::workers]) for worker in range(workers)]
            results = self._results([("fill", []), *fills])
            next(results)  # the empty fill returns at once, with the others under way
            assert self._local is not None
            yield from (self._local.batch_from_ring(*task[1:]) for task in serve)
            deque(results, maxlen=0)
            return
        # Results come in turn, so fills go out one per worker at a time, spread among the batches.
        size = sum(len(indices) for indices, _ in reads) * self._row_bytes
        rounds = max(1, min(math.ceil(len(reads) / workers), math.ceil(size / _BYTES_PER_FILL / workers)))
        tasks: list[Task] = []
        for number, part in enumerate(np.array_split(np.arange(len(serve)), rounds)):
            tasks += [serve[index] for index in part]
            tasks += [
                ("fill", reads[number * workers + worker :: rounds * workers]) for worker in range(workers)
            ]
        yield from (batch for batch in self._results(tasks) if batch is not None)

    def _release(self) -> None:
        super()._release()
        self._local = None

    def _refresh(self) -> None:
        if not self.samples.grows:
            return
        known = len(self.samples)
        self.samples.refresh()
        if self.world_size > 1:  # ranks look at different moments, and must agree
            counts: list[Any] = [None] * self.world_size
            dist.all_gather_object(counts, len(self.samples))
            self.samples.targets = self.samples.targets.take(np.arange(min(counts)))
        if len(self.samples) != known:
            self._release()  # workers hold the old labels and extents
            self.classes, selection = list(self.samples.classes), self.settings.selection
            if self.chosen is None:
                self._indices = np.arange(len(self.samples))
            if self._drawn:
                self._drawn = selection.draws(self.samples)

    def close(self) -> None:
        super().close()
        self.samples.memory = None
