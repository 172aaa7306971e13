"""The part that the `pytorch` and `hdf5` backends share: batches made in a DataLoader's workers."""

import multiprocessing
import pickle
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from benchlib.base.errors import check_choice, check_int
from benchlib.base.parallel import start_method_of
from benchlib.data.samples import Samples
from benchlib.loading.batch import Batches
from benchlib.loading.engine import Engine
from benchlib.loading.options import Options
from benchlib.loading.orders.order import Order
from benchlib.loading.orders.planned import PlannedBatches
from benchlib.loading.pool import PREFETCH_FACTOR, Pool, Task
from benchlib.loading.settings import Settings
from benchlib.loading.setup import Setup
from benchlib.loading.stages import Stages, StageTimer, time_stages
from benchlib.loading.workers.assemble import Assembler, Hook
from benchlib.loading.workers.portable import Portable
from benchlib.transforms.as_torchvision import in_torchvision


class Worker:
    def __init__(self, assembler: Assembler) -> None:
        self.assembler = assembler
        assembler.samples.close()  # the processes that are about to start must not inherit an open file

    def batch(self, indices: np.ndarray, seeds: np.ndarray) -> tuple[Any, Any]:
        return self.assembler.batch(indices, seeds, map(self.assembler.samples.item, indices))


@dataclass(frozen=True)
class WorkerOptions(Options):
    """For a backend that may start worker processes."""

    start_method: str | None = None
    prefetch_factor: int | None = None
    worker_init_fn: Hook | None = None
    timeout: float = 0  # seconds to wait for a batch from worker processes

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("start_method", self.start_method, (None, *multiprocessing.get_all_start_methods()))
        if self.prefetch_factor is not None:
            check_int("prefetch_factor", self.prefetch_factor, 1)


class InProcesses:
    """A loader's pool, and the user's code in a form that reaches it."""

    def __init__(self, workers: int, options: WorkerOptions, pin_memory: bool) -> None:
        self._spawns = bool(workers) and start_method_of(options.start_method) != "fork"
        ahead = options.prefetch_factor or PREFETCH_FACTOR
        self.pool = Pool(
            workers,
            options.start_method,
            pin_memory=pin_memory,
            prefetch_factor=ahead,
            timeout=options.timeout,
            on_start=self.portable("worker_init_fn", options.worker_init_fn),
        )
        self.pace = ahead * workers, max(1, workers)  # batches ahead, and per cycle: workers take turns

    def portable(self, name: str, hook: Any) -> Any:
        if hook is None or not self._spawns:
            return hook
        pickle.dumps(portable := Portable(name, hook))  # raises now, before any process has started
        return portable


def fast_transform(settings: Settings) -> Hook:
    """Returns the recipe as a transform that gives 8 bits, unless a step comes after the normalisation."""
    if settings.bands:
        return settings.transform
    floats = settings.dtype != "uint8" and any(step.on_floats for view in settings.views for step in view)
    return in_torchvision(settings.recipe, settings.augment, floats)


def assembler_for(
    samples: Samples, settings: Settings, processes: InProcesses, recipe: Hook | None = None
) -> Assembler:
    """Returns what makes the workers' batches. `recipe` is the transform, unless the user gave one."""
    users = settings.users
    transform = processes.portable("transform", users.whole) if users else recipe or fast_transform(settings)
    of_targets = processes.portable("target_transform", settings.target_transform)
    return Assembler(samples, transform, of_targets, bool(users), settings.delivers_as_given)


class DataLoaderBackend(Engine):
    """An engine whose worker processes each make whole batches, as a DataLoader's do."""

    compiles, _transforms_targets = False, True
    _pool: Pool

    def __init__(self, setup: Setup, options: WorkerOptions, order: Order | None = None) -> None:
        samples, settings = setup.samples, setup.settings
        super().__init__(setup, order)
        processes = InProcesses(settings.workers, options, self.device.type == "cuda")
        self._pool = processes.pool
        self.batches_ahead, self.batches_per_cycle = processes.pace
        self.assembler = assembler_for(samples, settings, processes, self._recipe_transform())

    def _recipe_transform(self) -> Hook:
        return fast_transform(self.settings)

    def _worker(self) -> Worker:
        return Worker(self.assembler)

    def _results(self, tasks: Iterable[Task]) -> Batches:
        return self._pool.results(self._worker, tasks, self.worker_seed(self.bookmark.position.epoch))

    def _batches(self, batches: PlannedBatches, epoch: int) -> Batches:
        # The pool keeps the tasks. If they referred to this loader, dropping it would not end its workers.
        return self._results(("batch", *both) for both in batches.with_seeds(self.settings.seed, epoch))

    def stages(self) -> Stages:
        samples, assembler = self.samples, self.assembler

        def one_batch(timer: StageTimer, indices: np.ndarray) -> None:
            images = []
            for index in indices.tolist():
                data = timer("read", samples.encoded, index)
                picture = (
                    timer("decode", samples.decoded, index, data)
                    if data
                    else timer("read", samples.item, index)
                )
                images.append(timer("augment", assembler.transformed, picture))
            batch = timer("collate", assembler.stacked, images)
            timer.transfer(batch, self.settings.workers > 0, self.device)
            if self.device.type == "cpu":
                timer("augment", self.finish, batch)  # normalises what came as uint8

        return time_stages(one_batch, len(samples), self.batch_size)
