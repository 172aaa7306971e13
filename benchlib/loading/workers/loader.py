"""The part that the `pytorch` and `hdf5` backends share: batches made in a DataLoader's workers."""

import multiprocessing
import pickle
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from benchlib.errors import check_choice
from benchlib.loading.backend import Options
from benchlib.loading.epochs import Batches
from benchlib.loading.loader import Loader
from benchlib.loading.settings import Settings
from benchlib.loading.stages import Stages, StageTimer, time_stages
from benchlib.loading.workers.assemble import Assembler, Hook
from benchlib.loading.workers.pool import PREFETCH_FACTOR, Pool, Task
from benchlib.loading.workers.portable import Portable
from benchlib.order.epoch import sample_seeds
from benchlib.parallel import start_method_of
from benchlib.sources.decode import decode
from benchlib.sources.samples import Samples


class Worker:
    def __init__(self, assembler: Assembler) -> None:
        self.assembler = assembler
        assembler.samples.close()  # the processes that are about to start must not inherit an open file

    def batch(self, indices: np.ndarray, seeds: np.ndarray) -> tuple[Any, Any]:
        return self.assembler.batch(indices, seeds, map(self.assembler.samples.image, indices))


@dataclass(frozen=True)
class WorkerOptions(Options):
    transform: Hook | None = None
    target_transform: Hook | None = None
    start_method: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("start_method", self.start_method, (None, *multiprocessing.get_all_start_methods()))


def _portable(name: str, hook: Hook | None) -> Hook | None:
    if hook is None:
        return None
    pickle.dumps(portable := Portable(name, hook))  # raises now, before any process has started
    return portable


class DataLoaderBackend(Loader):
    def __init__(self, samples: Samples, settings: Settings, options: WorkerOptions) -> None:
        super().__init__(samples, settings)
        transform = options.transform
        target_transform = options.target_transform
        start_method = options.start_method
        if settings.workers and start_method_of(start_method) != "fork":
            transform = _portable("transform", transform)
            target_transform = _portable("target_transform", target_transform)
        self.batches_ahead = PREFETCH_FACTOR * settings.workers
        self.batches_per_cycle = max(1, settings.workers)  # workers take turns
        self._start_method = start_method
        own = transform is not None
        self.assembler = Assembler(
            samples, transform if transform is not None else self._recipe_transform(), target_transform, own
        )
        self._pool = Pool(settings.workers, start_method, pin_memory=self.device.type == "cuda")

    def _recipe_transform(self) -> Hook:
        return self.settings.transform

    def _worker(self) -> Worker:
        return Worker(self.assembler)

    def _results(self, tasks: Iterable[Task]) -> Batches:
        return self._pool.results(self._worker, tasks)

    def _batches(self, batches: list[np.ndarray], epoch: int) -> Batches:
        # The pool keeps the tasks. If they referred to this loader, dropping it would not end its workers.
        seed = self.settings.seed
        return self._results(("batch", indices, sample_seeds(indices, seed, epoch)) for indices in batches)

    def stages(self) -> Stages:
        samples, assembler = self.samples, self.assembler
        decoding = partial(decode, exif=samples.exif, channels=samples.channels)

        def one_batch(timer: StageTimer, indices: np.ndarray) -> None:
            images = []
            for index in indices.tolist():
                data = timer("read", samples.encoded, index)
                picture = (
                    timer("decode", decoding, data, samples.name(index))
                    if data
                    else timer("read", samples.image, index)
                )
                images.append(timer("augment", assembler.transformed, picture))
            batch = timer("collate", assembler.stacked, images)
            timer.transfer(batch, self.settings.workers > 0, self.device)
            if self.device.type == "cpu":
                timer("augment", self.finish, batch)  # normalises what came as uint8

        return time_stages(one_batch, len(samples), self.batch_size)

    def _release(self) -> None:
        self._pool.stop()

    def _restart_after_fork(self) -> None:
        self._pool.leave_to_parent()
