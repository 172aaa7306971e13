"""The part that the `pytorch` and `hdf5` backends share: batches made in a DataLoader's workers."""

import multiprocessing
import pickle
from collections.abc import Iterable
from typing import Any

import numpy as np

from benchlib.errors import BenchlibError, check_choice
from benchlib.loading.epochs import Batches
from benchlib.loading.loader import Loader
from benchlib.loading.settings import Settings
from benchlib.loading.workers.assemble import Assembler, Hook
from benchlib.loading.workers.pool import PREFETCH_FACTOR, Pool, Task
from benchlib.loading.workers.portable import Portable
from benchlib.order.epoch import sample_seeds
from benchlib.parallel import start_method_of
from benchlib.sources.samples import Samples


class Worker:
    def __init__(self, assembler: Assembler) -> None:
        self.assembler = assembler
        assembler.samples.close()  # the processes that are about to start must not inherit an open file

    def batch(self, indices: np.ndarray, seeds: np.ndarray) -> tuple[Any, Any]:
        return self.assembler.batch(indices, seeds, map(self.assembler.samples.image, indices))


def _checked(name: str, hook: Hook | None, sent: bool) -> Hook | None:
    if hook is not None and not callable(hook):
        raise BenchlibError(f"{name}={hook!r} is not valid. Give a function.")
    if hook is None or not sent:
        return hook
    pickle.dumps(portable := Portable(name, hook))  # raises now, before any process has started
    return portable


class DataLoaderBackend(Loader):
    def __init__(
        self,
        samples: Samples,
        settings: Settings,
        *,
        transform: Hook | None = None,
        target_transform: Hook | None = None,
        start_method: str | None = None,
    ) -> None:
        super().__init__(samples, settings)
        check_choice("start_method", start_method, (None, *multiprocessing.get_all_start_methods()))
        sent = bool(settings.workers) and start_method_of(start_method) != "fork"
        transform = _checked("transform", transform, sent)
        target_transform = _checked("target_transform", target_transform, sent)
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

    def _release(self) -> None:
        self._pool.stop()

    def _restart_after_fork(self) -> None:
        self._pool.leave_to_parent()
