"""What backends share whose library streams encoded images to DataLoader workers, in an order of its own."""

import os
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch

from benchlib.base.errors import ShortEpoch
from benchlib.loading.batch import Batches
from benchlib.loading.engine import Engine
from benchlib.loading.orders.order import Order
from benchlib.loading.orders.planned import PlannedBatches
from benchlib.loading.pool import PREFETCH_FACTOR, Pool, start_worker
from benchlib.loading.settings import Settings
from benchlib.loading.setup import Setup
from benchlib.loading.workers.assemble import Assembler
from benchlib.loading.workers.loader import InProcesses, WorkerOptions, assembler_for
from benchlib.order.sequences import listed
from benchlib.order.shuffle import sample_seeds

Items = Sequence[tuple[int, bytes]]  # each sample's row and its bytes


@dataclass(frozen=True)
class Collate:
    """Makes a batch of what a library has read. It also gives the rows."""

    assembler: Assembler
    seed: int
    epoch: int

    def batch(self, items: Items, seed: int, epoch: int) -> tuple[Any, Any, np.ndarray]:
        rows, files = np.array([row for row, _ in items]), [data for _, data in items]
        return *self.assembler.batch_of_files(rows, sample_seeds(rows, seed, epoch), files), rows

    def __call__(self, items: Items) -> tuple[Any, Any, np.ndarray]:
        return self.batch(items, self.seed, self.epoch)


def stream_count(settings: Settings) -> int:
    """Returns how many streams a rank reads: one for each worker, unless their order must be kept."""
    return max(1, settings.workers) if settings.shuffle else 1


class StreamingLoader(Engine):
    """An engine for a library that streams its samples, and so decides their order.

    With a shuffle, each worker has a stream of its own, and starts anew for each epoch.
    Without one there is a single stream, which keeps the order, and the workers only decode.
    """

    compiles, _transforms_targets = False, True
    _pool: Pool

    def __init__(self, setup: Setup, options: WorkerOptions, order: Order) -> None:
        samples, settings = setup.samples, setup.settings
        super().__init__(setup, order)
        processes = InProcesses(settings.workers, options, pin_memory=False)
        self._assembler, self._pool = assembler_for(samples, settings, processes), processes.pool
        self.batches_ahead, self.batches_per_cycle = processes.pace
        self._decodes_apart = settings.workers > 1 and not settings.shuffle
        self._dataloader_options: dict[str, Any] = {"num_workers": 0}
        if settings.workers and not self._decodes_apart:
            self._dataloader_options = {
                "num_workers": settings.workers,
                "prefetch_factor": options.prefetch_factor or PREFETCH_FACTOR,
                "timeout": options.timeout,
                "multiprocessing_context": options.start_method,
                "worker_init_fn": processes.portable("worker_init_fn", options.worker_init_fn),
            }

    def _identity(self) -> dict[str, Any]:
        own = {"workers": self.settings.workers, "backend": self.backend}
        return super()._identity() | own | {"one_stream": self._decodes_apart or None}

    @abstractmethod
    def _dataloader(self, epoch: int, collate: Callable[[Items], Any], **options: Any) -> Iterable[Any]:
        """Returns the library's loader of what `collate` gives. `options` are a DataLoader's."""

    def _collated(self, epoch: int, done: int) -> Iterator[Any]:
        options = {
            **self._dataloader_options,
            "generator": torch.Generator().manual_seed(self.worker_seed(epoch)),
        }
        if options["num_workers"]:
            options["worker_init_fn"] = partial(start_worker, os.getpid(), options["worker_init_fn"])
        collate = Collate(self._assembler, self.settings.seed, epoch)
        if not self._decodes_apart:
            return islice(self._dataloader(epoch, collate, **options), done, len(self))
        batches = islice(self._dataloader(epoch, list, **options), done, len(self))
        tasks = (("batch", items, collate.seed, epoch) for items in batches)
        return self._pool.results(lambda: collate, tasks, self.worker_seed(epoch))

    def _batches(self, batches: PlannedBatches, epoch: int) -> Batches:
        self.samples.close()
        self.samples.check_files_of(listed(self.order.indices))
        done, count = batches.first, 0
        for images, labels, rows in self._collated(epoch, done):
            self.samples.check_files_of(np.asarray(rows))
            count += len(rows)
            yield images, labels
        expected = min(self.order.count(), len(self) * self.batch_size) - done * self.batch_size
        if count < expected:
            raise ShortEpoch(f"{self.backend} delivered {count:,} of {expected:,} samples in an epoch.")
