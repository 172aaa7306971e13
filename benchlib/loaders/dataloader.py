"""The part that the `pytorch` and `hdf5` backends share: a DataLoader with persistent workers."""

import multiprocessing
from collections.abc import Generator, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from benchlib.data.samples import Samples
from benchlib.errors import BenchlibError, check_choice
from benchlib.loaders.assemble import Assembler, Hook
from benchlib.loaders.base import Batches, Loader
from benchlib.loaders.reference import geometry
from benchlib.loaders.settings import Settings
from benchlib.order.epoch import sample_seeds

_PREFETCH_FACTOR = 2


class Worker(Dataset):
    """The "dataset" in each worker. An index is a task: the name of one of its methods, and the arguments."""

    def __init__(self, assembler: Assembler) -> None:
        self.assembler = assembler

    def batch(self, indices: np.ndarray, seeds: np.ndarray) -> tuple[Any, Any]:
        return self.assembler.batch(indices, seeds, map(self.assembler.samples.image, indices))

    def __getitem__(self, task: tuple[Any, ...]) -> Any:
        try:
            return getattr(self, task[0])(*task[1:])
        except BenchlibError as error:  # raising it here would bury its message in a traceback
            return BenchlibError(str(error))


class _Tasks:
    """The DataLoader's sampler. It stays in the main process, so it can change between passes."""

    current: Iterable[tuple[Any, ...]] = ()

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        return iter(self.current)


def _unchanged(result: Any) -> Any:
    return result


def check_hooks(transform: object, target_transform: object, start_method: object) -> None:
    for name, hook in (("transform", transform), ("target_transform", target_transform)):
        if hook is not None and not callable(hook):
            raise BenchlibError(f"{name}={hook!r} is not valid. Give a function.")
    check_choice("start_method", start_method, (None, *multiprocessing.get_all_start_methods()))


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
        check_hooks(transform, target_transform, start_method)
        self.batches_ahead = _PREFETCH_FACTOR * settings.workers
        self.batches_per_cycle = max(1, settings.workers)  # workers take turns
        self._start_method = start_method
        self._assembler = Assembler(
            samples, transform or self._recipe_transform(), target_transform, transform is not None
        )
        self._tasks = _Tasks()
        self._dataloader: DataLoader | None = None

    def _recipe_transform(self) -> Hook:
        return geometry(self.settings.recipe, augment=self.settings.augment)

    def _worker(self) -> Worker:
        return Worker(self._assembler)

    def _batches(self, batches: list[np.ndarray], epoch: int) -> Batches:
        yield from self._results(self._batch_task(indices, epoch) for indices in batches)

    def _batch_task(self, indices: np.ndarray, epoch: int) -> tuple[Any, ...]:
        return "batch", indices, sample_seeds(indices, self.settings.seed, epoch)

    def _results(self, tasks: Iterable[tuple[Any, ...]]) -> Generator[Any, None, None]:
        """Runs the tasks in the workers, and yields their results in order."""
        workers = self.settings.workers
        if self._dataloader is None:
            self.samples.close()  # workers must not inherit an open file
            self._dataloader = DataLoader(
                self._worker(),
                batch_size=None,
                sampler=self._tasks,
                collate_fn=_unchanged,
                num_workers=workers,
                persistent_workers=workers > 0,
                prefetch_factor=_PREFETCH_FACTOR if workers else None,
                multiprocessing_context=self._start_method if workers else None,
                pin_memory=self.device.type == "cuda",
                generator=torch.Generator(),  # or each epoch draws from the caller's random stream
            )
        self._tasks.current = tasks
        try:
            for result in self._dataloader:
                if isinstance(result, BenchlibError):
                    raise result
                yield result
        except GeneratorExit:
            raise
        except BaseException as error:
            self._release()  # the next epoch starts with new workers
            lost = isinstance(error, RuntimeError) and "DataLoader worker (pid" in str(error)
            if lost or "shared memory" in str(error):
                raise BenchlibError(
                    f"A worker failed: {str(error).strip().splitlines()[-1]} If memory or /dev/shm ran out, "
                    "use fewer workers or smaller batches, or enlarge /dev/shm (docker run --shm-size)."
                ) from error
            raise

    def _release(self) -> None:
        dataloader, self._dataloader = self._dataloader, None
        pool: Any = None if dataloader is None else dataloader._iterator
        if pool is None:
            return
        # PyTorch has no public way to end persistent workers, short of waiting for the garbage collector.
        pool._shutdown_workers()
        for process in pool._workers:
            process.join()
        for queue in pool._index_queues:
            if queue._thread is not None:
                queue._thread.join(1)
