"""What backends share whose library streams encoded images to DataLoader workers, in an order of its own."""

import os
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch

from benchlib.loading.epochs import Batches
from benchlib.loading.loader import Loader
from benchlib.loading.settings import Settings
from benchlib.loading.workers.assemble import Assembler
from benchlib.loading.workers.loader import InProcesses, WorkerOptions, assembler_for
from benchlib.loading.workers.pool import PREFETCH_FACTOR, start_worker
from benchlib.order.epoch import sample_seeds
from benchlib.sources.samples import Samples


@dataclass(frozen=True)
class Collate:
    """From each sample's row and its bytes to a batch. It also gives the rows."""

    assembler: Assembler
    seed: int
    epoch: int

    def __call__(self, items: Sequence[tuple[int, bytes]]) -> tuple[Any, Any, np.ndarray]:
        rows, files = np.array([row for row, _ in items]), [data for _, data in items]
        return *self.assembler.batch_of_files(rows, sample_seeds(rows, self.seed, self.epoch), files), rows


class StreamingLoader(Loader):
    """Each epoch has its own workers, since persistent ones would not learn of it, or of a `break`."""

    compiles, fully_random, _transforms_targets = False, False, True

    def __init__(self, samples: Samples, settings: Settings, options: WorkerOptions) -> None:
        super().__init__(samples, settings)
        processes = InProcesses(settings.workers, options, pin_memory=False)
        self._assembler = assembler_for(samples, settings, processes)
        self.batches_ahead, self.batches_per_cycle = processes.pace
        self.alternates = settings.workers > 1 and not settings.shuffle
        self._dataloader_options: dict[str, Any] = {"num_workers": settings.workers}
        if settings.workers:
            self._dataloader_options |= {
                "prefetch_factor": options.prefetch_factor or PREFETCH_FACTOR,
                "multiprocessing_context": options.start_method,
                "worker_init_fn": processes.portable("worker_init_fn", options.worker_init_fn),
            }

    @property
    def caveats(self) -> tuple[str, ...]:  # type: ignore[override]
        return (
            "unshuffled batches are out of order, since each worker has its own stretch",
        ) * self.alternates

    def _identity(self) -> dict[str, Any]:
        return super()._identity() | {"workers": self.settings.workers, "backend": self.backend}

    @abstractmethod
    def _dataloader(self, epoch: int, collate: Collate, **options: Any) -> Iterable[Any]:
        """Of what `collate` gives. `options` are a DataLoader's."""

    def _batches(self, batches: list[np.ndarray], epoch: int) -> Batches:
        self.samples.close()
        options = {**self._dataloader_options, "generator": torch.Generator()}
        if self.settings.workers:
            options["worker_init_fn"] = partial(start_worker, os.getpid(), options["worker_init_fn"])
        collate, done = Collate(self._assembler, self.settings.seed, epoch), len(self) - len(batches)
        self.samples.check_files_of(self._indices)
        for images, labels, rows in islice(self._dataloader(epoch, collate, **options), done, len(self)):
            self.samples.check_files_of(np.asarray(rows))
            yield images, labels
