"""The `hdf5` backend's loader.

Where one image cannot be read without decompressing many, the workers decompress each chunk once, into a
ring buffer that they share, and make their batches from there.
"""

import math
from typing import Any

import numpy as np
import torch.distributed as dist

from benchlib.backends.hdf5 import Hdf5Options
from benchlib.backends.hdf5.worker import Hdf5Worker
from benchlib.base.limits import check_free_memory
from benchlib.base.parallel import SharedArray
from benchlib.data.formats.hdf5.read import Hdf5Images
from benchlib.loading.batch import Batches
from benchlib.loading.orders.by_chunk import ChunkOrder
from benchlib.loading.orders.choice import order_for_blocks
from benchlib.loading.orders.planned import PlannedBatches
from benchlib.loading.pool import Task
from benchlib.loading.setup import Setup
from benchlib.loading.workers.loader import DataLoaderBackend
from benchlib.loading.workers.ring import batches_in_ring
from benchlib.order.chunked import Read
from benchlib.order.shuffle import sample_seeds

_BYTES_PER_FILL = 8_000_000  # small chunks go to a worker several at a time


class Hdf5Loader(DataLoaderBackend):
    samples: Hdf5Images

    def __init__(self, setup: Setup[Hdf5Images], options: Hdf5Options) -> None:
        samples, settings = setup.samples, setup.settings
        self._sharing = options.start_method if settings.workers else "fork"
        if options.mode == "memory":
            size = math.prod(samples.stored_shape) * samples.dtype.itemsize
            check_free_memory(size, samples.path, "Use mode='disk'.")
            samples.hold_in_memory(SharedArray(samples.stored_shape, self._sharing, samples.dtype))
        super().__init__(setup, options, order_for_blocks(setup, samples.blocks(), options))
        if isinstance(self.order, ChunkOrder):
            self.batches_per_cycle = self.order.batches_per_cycle
        self._local: Hdf5Worker | None = None  # the original of the workers' copies
        self._untouched = all(
            step is None for step in (settings.recipe, settings.users, settings.target_transform)
        )

    def _worker(self) -> Hdf5Worker:
        ring = None
        if isinstance(self.order, ChunkOrder):
            ring = SharedArray(self.order.ring_shape(), self._sharing, self.samples.dtype)
        self._local = Hdf5Worker(self.assembler, self.samples, ring, self._untouched)
        return self._local

    def _batches(self, batches: PlannedBatches, epoch: int) -> Batches:
        if (schedule := batches.schedule) is None:
            yield from super()._batches(batches, epoch)
            return

        def arguments_of(number: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
            indices, positions = (
                batches.indices_of(number),
                schedule.positions_of_batch(number, self.batch_size),
            )
            draws = batches.draws_of(batches.first + number - batches.numbers.start, indices)
            return indices, sample_seeds(draws, self.settings.seed, epoch), positions

        passes = schedule.passes(batches.numbers, self.batch_size)
        if self._untouched:  # such a batch is a mere copy, cheaper to make here than to hand over
            for number in batches_in_ring(passes, self._results, self.settings.workers):
                assert self._local is not None
                yield self._local.batch_from_ring(*arguments_of(number))
            return
        # A pass ends only when all of its tasks have. That keeps the ring's readers and writers apart.
        for numbers, reads in passes:
            tasks = self._interleaved([("batch_from_ring", *arguments_of(n)) for n in numbers], reads)
            yield from (batch for batch in self._results(tasks) if batch is not None)

    def _interleaved(self, serving: list[Task], reads: list[Read]) -> list[Task]:
        """Returns the tasks with fills spread among them, one for each worker at a time."""
        assert isinstance(self.order, ChunkOrder)
        workers = max(1, self.settings.workers)
        size = sum(len(read.indices) for read in reads) * self.order.blocks.row_bytes
        rounds = max(1, min(math.ceil(len(reads) / workers), math.ceil(size / _BYTES_PER_FILL / workers)))
        tasks: list[Task] = []
        for number, part in enumerate(np.array_split(np.arange(len(serving)), rounds)):
            tasks += [serving[index] for index in part]
            tasks += [
                ("fill", reads[number * workers + worker :: rounds * workers]) for worker in range(workers)
            ]
        return tasks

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
            self.classes = list(self.samples.classes)
            self.order.grow_to(len(self.samples))

    def close(self) -> None:
        super().close()
        self.samples.memory = None
