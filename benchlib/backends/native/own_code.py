"""`native` for a transform with code of the user's own: worker processes run compiled steps, then that."""

import os
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from PIL import Image
from torchvision.transforms import Compose

from benchlib.backends.native import NativeOptions
from benchlib.backends.native.streamed import Streaming
from benchlib.backends.native.threads import Request, ThreadedLoader
from benchlib.backends.native.worker_context import WorkerContext
from benchlib.base.parallel import call_off
from benchlib.compiled.context import Context
from benchlib.compiled.torchvision_parts import run_parts
from benchlib.data.fetching import fetched_together
from benchlib.data.formats.shard_stream import ShardStream, Streamed
from benchlib.loading.batch import Batches
from benchlib.loading.orders.planned import PlannedBatches
from benchlib.loading.pool import Pool
from benchlib.loading.setup import Setup
from benchlib.loading.workers.assemble import Assembler
from benchlib.loading.workers.loader import InProcesses
from benchlib.native.jobs import Jobs
from benchlib.native.kernels.library import compiled_fill
from benchlib.native.store import Store, in_memory
from benchlib.native.worker import Part, Worker
from benchlib.order.shuffle import sample_seeds
from benchlib.transforms.steps import Steps


class OwnCodeWorker:
    """Runs the first steps straight from the source, and then the rest of the user's transform."""

    def __init__(self, assembler: Assembler, steps: Steps, keeps_index: bool, in_worker: bool) -> None:
        self._assembler, self._steps, self._keeps_index = assembler, steps, keeps_index
        self._in_worker = in_worker
        self._opened: tuple[int, Store, Jobs, Worker] | None = None
        assembler.samples.close()  # the processes that are about to start must not inherit an open file

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_opened": None}

    @cached_property
    def _context(self) -> Context:
        context = WorkerContext(None) if self._in_worker else Context()
        # No library is intercepted here, so there is no telling whether the user's code has set a seed.
        context.draws_itself = dict.fromkeys(("torchvision", "timm"), "")
        return context

    @cached_property
    def _compiled(self) -> Assembler:
        if not self._assembler.samples.are_pictures:
            return self._assembler
        rest: Any = getattr(self._assembler.transform, "function", self._assembler.transform)
        return replace(self._assembler, transform=partial(run_parts, rest.transforms, context=self._context))

    def _pictures(self, part: Part, seed: int, epoch: int) -> Iterator[Image.Image]:
        samples = self._assembler.samples
        if not self._opened or self._opened[0] != os.getpid():
            store, plain = Store(samples, self._keeps_index), ((0.0,) * 3, (1.0,) * 3)
            jobs = Jobs(store, [self._steps], plain, any_shape=True)
            self._opened = os.getpid(), store, jobs, Worker(store)
        job, worker = self._opened[2].for_epoch(seed, epoch), self._opened[3]
        for slot in range(len(part.indices)):
            picture = Image.fromarray(worker.pixels(job, part(slice(slot, slot + 1))))
            yield picture.convert("L") if samples.channels == 1 else picture

    def batch(
        self, indices: np.ndarray, draws: np.ndarray, seed: int, epoch: int, rows: Any
    ) -> tuple[Any, Any]:
        """Makes one batch.

        `rows` are the stored ones and whether they are planar, if they have been read already.
        """
        samples: Any = self._assembler.samples
        if samples.are_pictures:
            places = rows and in_memory(rows[0], np.arange(len(indices)), rows[1])
            items = self._pictures(Part(indices, draws, places, []), seed, epoch)
        else:
            items = map(samples.item_of, rows[0]) if rows else map(samples.item, indices.tolist())
        context = self._context
        context.start_batch(len(indices))
        with fetched_together(samples, () if rows else indices), context.stacking(by_default_collate=True):
            batch = self._compiled.batch(indices, sample_seeds(draws, seed, epoch), items)
        return context.finished(batch)

    def streamed_batch(
        self, samples: list[Streamed], slots: np.ndarray, draws: np.ndarray, seed: int, epoch: int
    ) -> tuple[Any, Any]:
        """Returns the `batch` of samples that the main process has streamed into those slots."""
        stream: Any = self._assembler.samples
        stream.put(slots, samples)
        files = np.empty(len(samples), object)
        for number, sample in enumerate(samples):
            files[number] = np.frombuffer(sample.image, np.uint8)
        return self.batch(slots, draws, seed, epoch, (files, False))

    def __del__(self) -> None:
        if self._opened:
            self._opened[1].close()


class ProcessLoader(ThreadedLoader):
    """The GIL would hold Python back, so processes make the batches. Threads only read chunks."""

    _transforms_targets = True
    _pool: Pool
    _make_worker: Callable[[], Any]
    _worker_method = "batch"

    def __init__(self, setup: Setup, options: NativeOptions) -> None:
        samples, settings = setup.samples, setup.settings
        super().__init__(setup, options)
        if samples.are_pictures:
            compiled_fill()  # once, and not in each worker
        self._processes = processes = InProcesses(settings.workers, options, self.device.type == "cuda")
        self._pool, (self.batches_ahead, cycle) = processes.pool, processes.pace
        self.batches_per_cycle, self.compiles = max(self.batches_per_cycle, cycle), samples.are_pictures
        self._start_threads()

    def _task(self, epoch: int, request: Request) -> tuple[Any, ...]:
        request.wait_for_rows()
        if isinstance(self.samples, ShardStream):
            samples = [self.samples.slots[slot] for slot in request.indices]
            return "streamed_batch", samples, request.indices, request.draws, self.settings.seed, epoch
        rows = None
        if request.rows is not None and self._ring is not None:
            rows = self._ring[request.rows], self._ring_is_planar
        return self._worker_method, request.indices, request.draws, self.settings.seed, epoch, rows

    def _batches(self, batches: PlannedBatches, epoch: int) -> Batches:
        tasks = map(partial(self._task, epoch), self._requests(batches))
        try:
            with closing(self._pool.results(self._make_worker, tasks, self.worker_seed(epoch))) as results:
                yield from results
        finally:
            call_off(self._tasks)


class OwnCodeLoader(ProcessLoader):
    """`native` for a transform that has code of the user's own, which it runs in worker processes."""

    def __init__(self, setup: Setup, options: NativeOptions) -> None:
        samples, settings = setup.samples, setup.settings
        super().__init__(setup, options)
        rest = Compose(settings.own_code.rest) if settings.own_code else settings.transform
        hooks = {"transform": rest, "target_transform": settings.target_transform}
        transform, target_transform = (self._processes.portable(name, hook) for name, hook in hooks.items())
        assembler = Assembler(samples, transform, target_transform, True, settings.delivers_as_given)
        self._make_worker = partial(
            OwnCodeWorker,
            assembler,
            settings.steps,
            options.jpeg_index and self.has_length,
            settings.workers > 0,
        )


class StreamedOwnCodeLoader(Streaming, OwnCodeLoader):
    """`native`'s worker processes, on shards that are streamed."""
