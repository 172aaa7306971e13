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
from benchlib.loading.description import OWN_CODE, StepList
from benchlib.loading.engine import Engine
from benchlib.loading.epochs import START, Batches, Place
from benchlib.loading.own_sampler import EpochTeller
from benchlib.loading.settings import Settings
from benchlib.loading.transfer import CudaSender
from benchlib.loading.workers.loader import InProcesses, WorkerOptions
from benchlib.loading.workers.pool import PREFETCH_FACTOR, start_worker
from benchlib.order.epoch import sample_seeds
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
    samples: Opaque
    _takes_any_key = True

    def __init__(
        self, samples: Opaque, settings: Settings, options: WorkerOptions, collate: Collate | None
    ) -> None:
        super().__init__(samples, settings)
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

    def _batches(self, batches: list[np.ndarray], epoch: int) -> Batches:
        seeds = map(partial(sample_seeds, seed=self.settings.seed, epoch=epoch), self._draws(batches))
        tasks = (
            ("batch", self.keys_of(indices), some.tolist())
            for indices, some in zip(batches, seeds, strict=True)
        )
        return self._pool.results(self._new_worker, tasks, self.worker_seed(epoch))

    def restart_workers(self) -> None:
        self._pool.stop()

    def _as_tensors(self, batch: Any) -> Any:
        return batch

    _finished = _as_tensors

    def _release(self) -> None:
        self._pool.stop()

    def _restart_after_fork(self) -> None:
        self._pool.leave_to_parent()


class StreamLoader(DatasetLoader):
    """An IterableDataset decides its own order, and how workers and ranks share it."""

    is_stream = True

    def __init__(
        self, samples: Opaque, settings: Settings, options: WorkerOptions, collate: Collate | None
    ) -> None:
        if settings.with_index or not settings.selection.is_everything:
            raise BenchlibError(
                "An IterableDataset has no indices. Leave out subset, sampling and with_index."
            )
        super().__init__(samples, settings, options, collate)
        self._teller = EpochTeller(samples.dataset)
        self._arguments: dict[str, Any] = {"num_workers": settings.workers, "drop_last": settings.drop_last}
        if settings.workers:
            self._arguments |= {
                "prefetch_factor": options.prefetch_factor or PREFETCH_FACTOR,
                "multiprocessing_context": options.start_method,
                "timeout": options.timeout,
            }

    def _dataloader(self, epoch: int) -> DataLoader:
        """A new one for each epoch, so that its workers see the dataset's epoch and their own seeds."""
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

    def _has_ended(self, batches: int) -> bool:
        return False

    def _begin(self, resume: Place = START) -> Iterator[Any]:
        epoch, self._next_epoch = self._next_epoch, self._next_epoch + 1
        return self._stream(epoch, resume.batches if resume.epoch == epoch else 0)

    def _stream(self, epoch: int, first: int) -> Iterator[Any]:
        self._teller.tell(epoch)
        batches: Iterator[Any] = islice(self._dataloader(epoch), first, None)
        if self.device.type == "cuda":
            batches = CudaSender(self.device, self._finished, pins_anew=True).one_ahead(batches)
        for number, batch in enumerate(batches, first):
            self._position = Place(epoch, number + 1)
            yield self._completed(batch, np.empty(0, np.int64), epoch, number)
        self._position = Place(epoch + 1, 0)

    def __repr__(self) -> str:
        return f"<{self.backend} loader: a {self.samples.path}, in batches of {self.batch_size}>"
