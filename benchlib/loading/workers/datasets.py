"""Loaders for a user's Dataset that runs as it is, whatever its items are."""

import os
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, default_collate, default_convert, get_worker_info

from benchlib.base.errors import BenchlibError
from benchlib.base.randomness import callers_randomness_kept, seed_all
from benchlib.data.datasets import Opaque
from benchlib.loading.batch import Batches, LastSteps, Turn
from benchlib.loading.description import OWN_CODE, StepList
from benchlib.loading.engine import Engine
from benchlib.loading.orders.order import Place
from benchlib.loading.orders.own_sampler import EpochTeller
from benchlib.loading.orders.planned import PlannedBatches
from benchlib.loading.pool import PREFETCH_FACTOR, Pool, start_worker
from benchlib.loading.setup import Setup
from benchlib.loading.workers.loader import InProcesses, WorkerOptions
from benchlib.transforms.pipeline_generators import PipelineGenerators

Collate = Callable[[list[Any]], Any]


class Fetch:
    """Makes a batch as a DataLoader's worker does, with each sample's own seed."""

    def __init__(self, dataset: Any, collate: Collate, is_unbatched: bool) -> None:
        self.dataset, self.collate, self.is_unbatched = dataset, collate, is_unbatched

    @cached_property
    def _generators(self) -> PipelineGenerators:
        return PipelineGenerators(self.dataset, self.collate)

    def _seed(self, seed: int) -> None:
        seed_all(seed)
        self._generators.seed(seed)

    def _one(self, key: Any, seed: int) -> Any:
        self._seed(seed)
        return self.dataset[key]

    def _together(self, keys: list[Any], seed: int) -> Any:
        self._seed(seed)
        return self.dataset.__getitems__(keys)

    def _items(self, keys: list[Any], seeds: list[int]) -> Any:
        if self.is_unbatched:
            return self._one(keys[0], seeds[0])
        if getattr(self.dataset, "__getitems__", None):
            return self._together(keys, seeds[0])
        return [self._one(key, seed) for key, seed in zip(keys, seeds, strict=True)]

    def batch(self, keys: list[Any], seeds: list[int]) -> Any:
        with callers_randomness_kept():
            return self.collate(self._items(keys, seeds))

    def start_stream(self) -> None:
        """Prepares a worker that iterates over the dataset."""

    def collate_of_stream(self, items: Any) -> Any:
        return self.collate(items)


def _start_stream_worker(fetch: Fetch, on_start: Callable[[int], None] | None, worker: int) -> None:
    info = get_worker_info()
    assert info
    PipelineGenerators(info.dataset).seed(info.seed % 2**32)
    if on_start:
        on_start(worker)
    fetch.start_stream()


class DatasetLoader(Engine):
    """Runs a map-style Dataset in worker processes, and leaves its batches as they are."""

    samples: Opaque
    _pool: Pool

    def __init__(self, setup: Setup[Opaque], options: WorkerOptions, collate: Collate | None) -> None:
        settings = setup.settings
        super().__init__(setup)
        processes = InProcesses(settings.workers, options, self.device.type == "cuda")
        self._pool, self.collate_fn = (
            processes.pool,
            collate or (default_convert if settings.is_unbatched else default_collate),
        )
        self.batches_ahead, self.batches_per_cycle = processes.pace
        self._processes, self._options = processes, options
        processes.portable("Dataset", self._new_fetch())  # refuses now what cannot be sent

    def _new_fetch(self) -> Fetch:
        return Fetch(self.samples.dataset, self.collate_fn, self.settings.is_unbatched)

    def _new_worker(self) -> Any:
        return self._processes.portable("Dataset", self._new_fetch())

    @property
    def steps(self) -> StepList:
        return StepList([f"{self.samples.path}: {OWN_CODE}"])

    def keys_of(self, indices: np.ndarray) -> list[Any]:
        return self.order.keys_of(indices) or indices.tolist()

    def _batches(self, batches: PlannedBatches, epoch: int) -> Batches:
        seeded = batches.with_seeds(self.settings.seed, epoch)
        tasks = (("batch", self.keys_of(indices), seeds.tolist()) for indices, seeds in seeded)
        return self._pool.results(self._new_worker, tasks, self.worker_seed(epoch))

    def _as_tensors(self, made: Any) -> Any:
        return made

    _finished = _as_tensors

    def _completed(self, made: Any, indices: np.ndarray, turn: Turn) -> Any:
        return LastSteps(self.settings, self.origin, self.device).for_user(made, indices, turn)


class StreamLoader(DatasetLoader):
    """An IterableDataset decides its own order, and how workers and ranks share it."""

    is_stream = True

    def __init__(self, setup: Setup[Opaque], options: WorkerOptions, collate: Collate | None) -> None:
        samples, settings = setup.samples, setup.settings
        if settings.with_index or not settings.selection.is_everything:
            raise BenchlibError(
                "An IterableDataset has no indices. Leave out subset, sampling and with_index."
            )
        super().__init__(setup, options, collate)
        self.order.can_be_shared_anew = False
        self._teller = EpochTeller(samples.dataset)
        self._arguments: dict[str, Any] = {"num_workers": settings.workers, "drop_last": settings.drop_last}
        if settings.workers:
            self._arguments |= {
                "prefetch_factor": options.prefetch_factor or PREFETCH_FACTOR,
                "multiprocessing_context": options.start_method,
                "timeout": options.timeout,
            }

    def _dataloader(self, epoch: int) -> DataLoader:
        """Returns a new DataLoader, so that its workers see the dataset's epoch and their own seeds."""
        seed = int(np.random.SeedSequence([self.settings.seed, epoch]).generate_state(1)[0])
        fetch = self._new_fetch()
        on_start = partial(_start_stream_worker, fetch, self._options.worker_init_fn)
        return DataLoader(
            self.samples.dataset,
            None if self.settings.is_unbatched else self.batch_size,
            collate_fn=fetch.collate_of_stream,
            worker_init_fn=partial(start_worker, os.getpid(), on_start),
            generator=torch.Generator().manual_seed(seed),
            **self._arguments,
        )

    def __len__(self) -> int:
        return len(self._dataloader(0))

    def __bool__(self) -> bool:
        return True

    def _has_ended(self, place: Place) -> bool:
        return False

    def _epoch(self, start: Place) -> Iterator[Any]:
        self._teller.tell(start.epoch)
        batches: Iterator[Any] = islice(self._dataloader(start.epoch), start.batches, None)
        yield from self._delivered(self._on_device(batches), iter(()), start)
        self.bookmark.position = Place(start.epoch + 1)

    def __repr__(self) -> str:
        return f"<{self.backend} loader: a {self.samples.path}, in batches of {self.batch_size}>"
