"""The base of every backend. Its `Order` says which samples make each batch, and the backend makes them."""

import itertools
import os
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from inspect import GEN_CLOSED, getgeneratorstate
from itertools import chain, repeat
from typing import Any, Self

import numpy as np
import torch

from benchlib.base.digest import digest
from benchlib.base.errors import BenchlibError, ShortEpoch, counted
from benchlib.base.parallel import never_collect
from benchlib.data.samples import Samples
from benchlib.loading.batch import Batch, Batches, LastSteps, Made, Turn
from benchlib.loading.description import StepList, describe
from benchlib.loading.finish import Finisher
from benchlib.loading.orders.choice import usual_order
from benchlib.loading.orders.order import Order, Place
from benchlib.loading.orders.planned import PlannedBatches
from benchlib.loading.pool import Pool
from benchlib.loading.ranks import rank_and_world_size
from benchlib.loading.resuming import START, Bookmark, place_of, state_of
from benchlib.loading.seeds import WORKERS, Seeds
from benchlib.loading.settings import resolve_device
from benchlib.loading.setup import Setup
from benchlib.loading.stages import Stages
from benchlib.loading.transfer import CudaSender, Pinner, to_device
from benchlib.order.shuffle import seed_from

_epochs = weakref.WeakSet[Batches]()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: never_collect(list(_epochs)))


def _is_running(epoch: "weakref.ref[Batches] | None") -> bool:
    batches = epoch and epoch()
    return bool(batches and getgeneratorstate(batches) != GEN_CLOSED)


class _Pass(Iterator[Any]):
    """An epoch's iterator. Until its first batch is asked for, its epoch can still be changed."""

    def __init__(self, engine: "Engine") -> None:
        self._engine, self._batches, self.is_stale = engine, engine._begin(), False

    def __next__(self) -> Any:
        engine = self._engine
        if engine._unstarted and engine._unstarted() is self:
            if self.is_stale:
                self._batches = engine._begin()
            engine._unstarted, engine.bookmark.resume = None, START
        return next(self._batches)


class Engine(ABC):
    """Iterates over a backend's batches. Each `iter()` starts a whole new epoch, and ends any other."""

    caveats: tuple[str, ...] = ()  # the promises of docs/loading.md that its library cannot keep
    compiles = True  # False if torchvision runs its steps
    is_stream = False  # True for an IterableDataset, which decides its own order and shares
    has_length = True  # False for shards that are streamed
    # For the clock: the most batches that can be ready before they are asked for, and after how many
    # batches the pattern of waiting repeats.
    batches_ahead, batches_per_cycle = 0, 1
    _transforms_targets = False  # True if its workers run `target_transform`
    _owns_batches = True  # whether they may be written to
    _makes_on_gpu = False
    _pins_anew = True  # False if it may write to a pinned batch again
    _pool: Pool | None = None  # of its worker processes

    def __init__(self, setup: Setup, order: Order | None = None) -> None:
        samples, settings, source = setup.samples, setup.settings, setup.origin.source
        self.backend, self.samples, self.origin, self.chosen = (
            setup.backend,
            samples,
            setup.origin,
            setup.chosen,
        )
        self.order = order or usual_order(setup)
        if self.chosen is not None:
            self.order.restrict(self.origin.as_stored(self.chosen))
        self.settings, self.batch_size, self.drop_last = settings, settings.batch_size, settings.drop_last
        self.num_workers, self.pin_memory = settings.workers, settings.pin_memory
        # A copy has each caption's row in the place of a class.
        self.classes = list((source if source.targets.annotations else samples).classes)
        self.reads, self.skipped = samples.reads, list(source.skipped)
        self.channels = settings.bands or (settings.recipe.channels if settings.recipe else samples.channels)
        self.bookmark, self.closed, self._pid = Bookmark(), False, os.getpid()
        self._running: weakref.ref[Batches] | None = None  # weak, so that a `break` ends the work at once
        self._unstarted: weakref.ref[_Pass] | None = None
        self._choose_device()

    @abstractmethod
    def _batches(self, batches: PlannedBatches, epoch: int) -> Batches:
        """Yields one batch for each array of indices. Closing the generator must stop its work."""

    def _choose_device(self) -> None:
        self.device = resolve_device(self.settings.device)
        self.finish = Finisher(self.settings, self.device)

    @property
    def source(self) -> Samples:
        """The user's samples, of which `samples` may be a converted copy."""
        return self.origin.source

    @property
    def rank(self) -> int:
        return self.order.rank

    @property
    def world_size(self) -> int:
        return self.order.world_size

    @property
    def steps(self) -> StepList:
        return describe(self.settings, self.compiles)

    def join_ranks(self) -> None:
        """Takes this rank's place in a process group that has been made since, if it is between epochs."""
        if self.is_between_epochs() and self.order.join_ranks():
            self._choose_device()

    def reseed(self, seeds: Seeds) -> None:
        self.settings = self.order.settings = replace(
            self.settings, seed=seeds.seed, order_seed=seeds.order_seed, order_version=seeds.order_version
        )

    def worker_seed(self, epoch: int) -> int:
        """Returns what a DataLoader calls its base seed."""
        return seed_from(self.settings.seed, epoch, WORKERS, rank_and_world_size()[0])

    def keys_of(self, indices: np.ndarray) -> list[Any]:
        """Returns what the loader's `dataset` calls these stored samples."""
        in_source = self.origin.in_source(indices)
        return (in_source if self.chosen is None else self.chosen.searchsorted(in_source)).tolist()

    def is_between_epochs(self) -> bool:
        return not _is_running(self._running)

    def set_epoch(self, epoch: int) -> None:
        """Makes the next `iter()` deliver this epoch, and those after it count on from there."""
        self.bookmark.set_epoch(epoch)

    def set_epoch_of_coming_batches(self, epoch: int) -> None:
        """Sets the epoch, also of an iterator that has not started, since Lightning sets it that late."""
        self.set_epoch(epoch)
        if coming := self._unstarted and self._unstarted():
            coming.is_stale = True

    def __len__(self) -> int:
        self.join_ranks()
        return self.order.batch_count()

    def _has_ended(self, place: Place) -> bool:
        # In the middle of an epoch that was shared anew, nothing may be left for this rank.
        return place.batches >= len(self) and not (place.legs and place.batches == place.skipped)

    def is_at_end(self) -> bool:
        """Returns True if the last batch that was delivered is the last of its epoch."""
        return self.bookmark.position.batches >= len(self)

    def __iter__(self) -> Iterator[Any]:
        bookmark, resume = self.bookmark, self.bookmark.resume
        is_midway = (resume.batches or resume.legs) and not self._has_ended(resume)
        if is_midway and bookmark.next_epoch == resume.epoch + 1:
            bookmark.next_epoch -= 1  # an earlier `iter()` was never used
        self._unstarted = weakref.ref(coming := _Pass(self))
        return coming

    def _begin(self) -> Iterator[Any]:
        """Starts the next epoch, at a loaded state if that lies in it."""
        if self.closed:
            raise BenchlibError("This loader is closed. Make a new one.")
        self.stop_epoch()
        self.join_ranks()
        self._refresh()
        return self._epoch(self.bookmark.begin_epoch())

    def _epoch(self, place: Place) -> Iterator[Any]:
        """Returns the batches from that place to the end of its epoch."""
        if not (planned := self.order.batches_from(place)):
            return iter(())
        made = self._run(self._batches(planned, place.epoch), place)
        return self._delivered(self._all_of(made, len(planned)), iter(planned), place)

    def _run(self, made: Batches, place: Place) -> Batches:
        """Notes that these batches are the epoch under way, and returns them."""
        self._running, self.bookmark.position = weakref.ref(made), place
        self.order.begin_epoch(partial(_is_running, self._running))
        _epochs.add(made)
        return made

    def _on_device(self, made: Iterator[Any]) -> Iterator[Any]:
        tensors = map(self._as_tensors, made)
        if self.device.type == "cuda" and not self._makes_on_gpu:
            return CudaSender(self.device, self._finished, pins_anew=self._pins_anew).one_ahead(tensors)
        return map(self._finished, tensors)

    def _all_of(self, made: Batches, count: int) -> Iterator[Any]:
        """Yields the batches on their device, and raises if fewer than `count` come."""
        pid = os.getpid()
        for batch in self._on_device(made):
            count -= 1
            yield batch
            if os.getpid() != pid:
                raise BenchlibError(
                    "This epoch began before a fork, and belongs to the parent. Start a new one."
                )
        if count > 0:
            self._check_not_replaced(made)
            raise ShortEpoch(f"An epoch ended {counted(count, 'batch')} early, so samples are missing.")

    def _check_not_replaced(self, made: Batches) -> None:
        if self._running is None or self._running() is not made:
            raise BenchlibError(
                "A later iter() or close() ended this epoch. For two epochs at a time, use two loaders."
            )

    def _whole(self, batches: Iterator[Any], indices: Iterator[np.ndarray], start: Place) -> Iterator[Any]:
        """Returns the batches after `_completed`."""
        turns = (Turn(start.epoch, self.rank, number) for number in itertools.count(start.batches))
        # Verification must get to see a batch too many, which has no indices.
        return map(self._completed, batches, chain(indices, repeat(np.empty(0, np.int64))), turns)

    def _delivered(
        self, batches: Iterator[Any], indices: Iterator[np.ndarray], start: Place
    ) -> Iterator[Any]:
        """Returns the batches as the user gets them, and keeps the bookmark at the last one."""
        epoch, done, legs, skipped = start

        def noted(batch: Any, count: int) -> Any:
            self.bookmark.position = Place(epoch, count, legs, skipped)
            return batch

        whole = self._whole(batches, indices, start)
        if self.settings.pin_memory and self.device.type == "cpu" and torch.cuda.is_available():
            whole = Pinner().one_ahead(whole)
        return map(noted, whole, itertools.count(done + 1))

    def _as_tensors(self, made: Made) -> Any:
        """Returns what `_batches` has made, ready to go to the device."""
        self.samples.check_unchanged()
        images, labels = made  # a target_transform may give anything
        return images, torch.from_numpy(labels) if isinstance(labels, np.ndarray) else labels

    def _finished(self, made: Made) -> Any:
        """Returns the images and labels on the device, with the dtype and layout that were asked for."""
        images, labels = made
        if self._makes_on_gpu and self.device.type == "cuda":
            labels = to_device(torch.as_tensor(labels), self.device)
        return self.finish(images), labels

    def _completed(self, made: Any, indices: np.ndarray, turn: Turn) -> Any:
        """Returns a finished batch as the user gets it."""
        self.samples.check_files_of(indices)
        settings, steps = self.settings, LastSteps(self.settings, self.origin, self.device)
        images = made[0].flatten(1) if self.samples.are_features else made[0]
        batch = Batch(images, made[1], indices, turn)
        if settings.gives_captions:
            batch = steps.with_captions(batch)
        if settings.target_transform and not self._transforms_targets:
            batch = steps.with_transformed_labels(batch, self.samples.labels)
        if settings.mixes:
            batch = steps.mixed(batch, len(self.classes), in_place=self._owns_batches)
        parts = steps.for_user((batch.images, batch.labels), indices, turn)
        is_list = self.origin.dataset is not None and not settings.batch_transform  # as default_collate gives
        return list(parts) if is_list else parts

    def _identity(self) -> dict[str, Any]:
        """Returns what the batches follow from."""
        self.join_ranks()
        settings = self.settings
        return {
            "samples": len(self.samples),
            **{name: getattr(settings, name) for name in ("seed", "batch_size", "shuffle", "drop_last")},
            **self.order.identity(),
            "selection": settings.selection.to_json() or None,
            "carved": None if (used := self.origin.source.used) is None else digest(used),
            "group_by_aspect": settings.group_by_aspect or None,
            "order_seed": settings.order_seed,
            "data": self.origin.digest,
        }

    def state_dict(self) -> dict[str, Any]:
        """Returns how far this loader has delivered. In training that is the same on every rank."""
        return state_of(self.bookmark.position, self._identity(), self.order)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next `iter()` go on with the batch after those that `state` had delivered."""
        self.stop_epoch()
        place = place_of(state, self._identity(), self.order)
        self.bookmark, self._unstarted = Bookmark(place.epoch + self._has_ended(place), place, place), None

    def shuffle_quality(self) -> float:
        """Returns the distinct labels in a batch of this rank's first epoch, relative to a true shuffle's."""
        return self.order.mixing_of(self.samples.targets.strata)

    def decoded(self) -> dict[str, int]:
        """Returns how many images each decoder took, for a backend that has several."""
        return {}

    def build_index(self) -> dict[str, float]:
        """Does now what makes later epochs faster than the first. Returns `index_s` and `index_bytes`."""
        return {}

    def stages(self) -> Stages:
        """Returns where the loader's time goes, if its backend `has_stages`."""
        return {}

    def files(self) -> Iterator[str]:
        """Returns the paths of the files that an epoch reads."""
        return self.samples.files()

    def unmap(self) -> None:  # noqa: B027 - most backends map nothing
        """Lets go of mapped pages, which the system cannot evict."""

    def _refresh(self) -> None:  # noqa: B027 - most data does not change
        """Takes in samples that were added since the last epoch."""

    def restart_workers(self) -> None:
        """Ends the processes that hold a copy of the user's objects. The next epoch starts new ones."""
        if self._pool:
            self._pool.stop()

    def _release(self) -> None:
        """Ends the loader's threads and processes."""
        self.restart_workers()

    def _restart_after_fork(self) -> None:
        """Replaces threads and processes, which a fork leaves with the parent."""
        if self._pool:
            self._pool.leave_to_parent()

    def stop_epoch(self) -> None:
        """Ends the work on any epoch that is under way."""
        if self._pid != os.getpid():
            self._restart_after_fork()
            self._pid, self._running = os.getpid(), None
        running, self._running = self._running() if self._running else None, None
        if running is not None:
            running.close()

    def close(self) -> None:
        """Ends all threads and processes, and closes all files."""
        self.closed = True
        self.stop_epoch()
        self._release()
        self.finish = Finisher(self.settings, self.device)  # lets go of its buffer
        self.samples.close()
        self.source.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        self.close()

    def __repr__(self) -> str:
        return (
            f"<{self.backend} loader: {counted(len(self.order.indices), 'image')} {self.source.targets} "
            f"from {self.reads}, {counted(len(self), 'batch')} of {self.batch_size}>"
        )
