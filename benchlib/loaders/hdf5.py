"""The `hdf5` backend: h5py under a DataLoader.

Where one image cannot be read without decompressing many, the workers decompress each chunk once, into a
ring buffer that they share, and make their batches from there. `order.chunked` plans this.
"""

import math
import warnings
from collections import deque
from typing import Any

import numpy as np
import psutil
import torch.distributed as dist

from benchlib.errors import BenchlibError
from benchlib.formats.hdf5_read import Hdf5Images
from benchlib.loaders.dataloader import DataLoaderBackend
from benchlib.loaders.epochs import Batches
from benchlib.loaders.hdf5_worker import Hdf5Worker
from benchlib.loaders.pool import Task
from benchlib.loaders.settings import Settings
from benchlib.order.chunked import Schedule, chunk_sequence, schedule, smallest_ring, window_rows
from benchlib.order.epoch import sample_seeds
from benchlib.parallel import SharedArray

BUFFER_MB = 2000
_POOR_MIX = 0.75
_BYTES_PER_FILL = 8_000_000  # small chunks go to a worker several at a time
_FEW_WINDOWS = 12
_CHUNKS_PER_CYCLE = 16


class Hdf5Loader(DataLoaderBackend):
    samples: Hdf5Images

    def __init__(
        self,
        samples: Hdf5Images,
        settings: Settings,
        *,
        order: str | None = None,
        buffer_mb: float | None = None,
        mode: str = "disk",
        **hooks: Any,
    ) -> None:
        super().__init__(samples, settings, **hooks)
        self._local: Hdf5Worker | None = None  # the original of the workers' copies
        self._untouched = all(
            step is None for step in (settings.recipe, hooks.get("transform"), hooks.get("target_transform"))
        )
        if mode == "memory":
            shape = samples.handle[samples.x].shape
            samples.hold_in_memory(self._shared(shape, "Use mode='disk'."))
            self.reads = samples.reads
        # With one image per chunk, or all in memory, a true shuffle is as chunk-aware as any order.
        asked = order == "chunk-aware" and samples.chunk_rows > 1 and samples.memory is None
        self._windowed = asked or (samples.slow_to_shuffle and order != "random")
        if self._windowed:
            self._row_bytes = math.prod(samples.row_shape)
            self._ring_rows = self._rows_within(buffer_mb)
            self.fully_random = self._ring_rows >= len(samples)
            samples.handle.chunk_cache = (0, 0)  # the ring takes its place
            self.batches_per_cycle = self._cycle()
            self._warn_if_mixed_badly()

    def _shared(self, shape: tuple[int, ...], remedy: str) -> SharedArray:
        size, free = math.prod(shape), psutil.virtual_memory().available
        if size > free:
            raise BenchlibError(
                f"{self.samples.path} needs {size / 1e6:,.0f} MB of memory, "
                f"and {free / 1e6:,.0f} MB are free. {remedy}"
            )
        return SharedArray(shape, self._start_method if self.settings.workers else "fork")

    def _rows_within(self, buffer_mb: float | None) -> int:
        chunk_rows, settings = self.samples.chunk_rows, self.settings
        least = smallest_ring(chunk_rows, settings.batch_size)
        rows = int((buffer_mb or BUFFER_MB) * 1e6 / self._row_bytes)
        if buffer_mb and rows < least and (rows < len(self.samples) or self.samples.swmr):
            raise BenchlibError(
                f"buffer_mb={buffer_mb} is too small for chunks of {chunk_rows} and batches of "
                f"{settings.batch_size}. Give at least {math.ceil(least * self._row_bytes / 1e5) / 10}."
            )
        if not settings.shuffle:  # nothing to mix: it is enough that each worker has a chunk to read
            rows = min(rows, least + 2 * max(1, settings.workers) * max(chunk_rows, 4 * settings.batch_size))
        return max(rows, least)

    def _cycle(self) -> int:
        """How many batches the clock must see for the reading done meanwhile to be their fair share."""
        size = self.settings.batch_size
        window = self._window(len(self) * size)
        cycle = math.ceil(_CHUNKS_PER_CYCLE * self.samples.chunk_rows / window) * window // size
        # An epoch reads ahead at its start and not at its end, which only a long one averages out.
        long = len(self) > max(2 * cycle, _FEW_WINDOWS * window // size)
        return cycle if long else max(1, len(self))

    def _warn_if_mixed_badly(self) -> None:
        if self.settings.shuffle and self.rank == 0 and (quality := self.shuffle_quality()) < _POOR_MIX:
            warnings.warn(
                f"Batches from {self.samples.path} hold only {quality:.0%} as many classes as with a true "
                "shuffle, because its chunks are sorted by class. Write it in shuffled order (convert with "
                "shuffle=True, or load with preshuffle=True), or raise buffer_mb.",
                stacklevel=5,
            )

    def _window(self, count: int) -> int:
        # A restricted epoch gets a ring to scale, so that verification sees as many windows as training does.
        rows, batch_size = self.samples.chunk_rows, self.settings.batch_size
        ring = min(self._ring_rows, rows + self._ring_rows * len(self._indices) // len(self.samples))
        return window_rows(max(1, count), max(ring, smallest_ring(rows, batch_size)), rows, batch_size)

    def _schedule(self, epoch: int) -> Schedule:
        settings, rows = self.settings, self.samples.chunk_rows
        sequence = (
            chunk_sequence(self._indices, rows, settings.seed, epoch) if settings.shuffle else self._indices
        )
        sequence = self._shard(sequence, contiguous=True)
        rng = np.random.default_rng([settings.seed, epoch, 2, self.rank]) if settings.shuffle else None
        return schedule(sequence, rows, self._window(len(sequence)), rng)

    def _order(self, epoch: int) -> np.ndarray:
        return self._schedule(epoch).order if self._windowed else super()._order(epoch)

    def _worker(self) -> Hdf5Worker:
        ring = None
        if self._windowed:
            shape = (min(self._ring_rows, len(self.samples)), *self.samples.row_shape)
            ring = self._shared(shape, "Lower buffer_mb.")
        self._local = Hdf5Worker(self._assembler, self.samples, ring, self._untouched)
        return self._local

    def _batches(self, batches: list[np.ndarray], epoch: int) -> Batches:
        if not self._windowed:
            yield from super()._batches(batches, epoch)
            return
        plan, size = self._schedule(epoch), self.batch_size
        per_window = plan.window // size
        # A pass ends only when all of its tasks have. That keeps the ring's readers and writers apart.
        yield from self._pass([], plan, 0)
        for following, first in enumerate(range(0, len(batches), per_window), 1):
            serve = [
                (
                    "batch_from_ring",
                    batches[n],
                    sample_seeds(batches[n], self.settings.seed, epoch),
                    plan.delivery[n * size : (n + 1) * size],
                )
                for n in range(first, min(first + per_window, len(batches)))
            ]
            yield from self._pass(serve, plan, following)

    def _pass(self, serve: list[Task], plan: Schedule, window: int) -> Batches:
        """Yields the batches of `serve`, while `window` is read into the ring."""
        reads = [
            (plan.sequence[r.start : r.stop], r.start)
            for part in plan.reads[window : window + 1]
            for r in part
        ]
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
        if not self.samples.swmr:
            return
        known = len(self.samples)
        self.samples.refresh()
        if self.world_size > 1:  # ranks look at different moments, and must agree
            counts: list[Any] = [None] * self.world_size
            dist.all_gather_object(counts, len(self.samples))
            self.samples.labels = self.samples.labels[: min(counts)]
        if len(self.samples) != known:
            self._release()  # workers hold the old labels and extents
            self._indices, self.classes = np.arange(len(self.samples)), list(self.samples.classes)

    def close(self) -> None:
        super().close()
        self.samples.memory = None
