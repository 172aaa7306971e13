"""What all loaders share, for images and for regression: the life of an epoch, and of the loader."""

import os
import weakref
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator
from inspect import GEN_CLOSED, getgeneratorstate
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from benchlib.base.errors import BenchlibError, ShortEpoch, check_int, counted
from benchlib.base.parallel import never_collect
from benchlib.loading.transfer import CudaSender

Batches = Generator[Any, None, None]

_epochs = weakref.WeakSet[Batches]()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: never_collect(list(_epochs)))


class Place(NamedTuple):
    """A place in training."""

    epoch: int = 0
    batches: int = 0  # of this rank's, that lie before it
    # The samples of all ranks that lie before it, if the epoch began with other ranks or batches. Else 0.
    delivered: int = 0


START = Place()


class EpochLoader(ABC):
    """Each `iter()` starts a whole new epoch, and ends any that is under way."""

    # For the clock: the most batches that can be ready before they are asked for, and after how many
    # batches the pattern of waiting repeats.
    batches_ahead = 0
    batches_per_cycle = 1

    device = torch.device("cpu")
    _makes_on_gpu = False
    _pins_anew = True  # False if it may write to a pinned batch again

    def __init__(self, batch_size: int, drop_last: bool) -> None:
        self.batch_size, self._drop_last = batch_size, drop_last
        self._next_epoch = 0
        self.closed = False
        self._running: weakref.ref[Batches] | None = None
        self._pid = os.getpid()

    @abstractmethod
    def _count(self) -> int:
        """How many samples this rank gets per epoch."""

    @abstractmethod
    def _order(self, epoch: int) -> np.ndarray:
        """This rank's samples, in the order of delivery."""

    @abstractmethod
    def _batches(self, batches: list[np.ndarray], epoch: int) -> Batches:
        """Yields one batch for each array of indices. Closing the generator must stop its work."""

    @abstractmethod
    def _as_tensors(self, batch: Any) -> Any:
        """A batch from `_batches`, ready to go to the device."""

    def _planned(self, epoch: int) -> list[np.ndarray]:
        """Returns the indices of each of this rank's batches."""
        order, size = self._order(epoch), self.batch_size
        return [order[i * size : (i + 1) * size] for i in range(len(self))]

    def _planned_after(self, place: Place) -> list[np.ndarray]:
        """Returns the indices of each of this rank's batches from that place on."""
        return self._planned(place.epoch)[place.batches :]

    def _finished(self, batch: Any) -> Any:
        """That batch, on the device, as the caller gets it."""
        return batch

    def _refresh(self) -> None:  # noqa: B027 - most data does not change
        """Takes in samples that were added since the last epoch."""

    def _release(self) -> None:  # noqa: B027 - a loader may hold nothing between epochs
        """Ends the loader's threads and processes."""

    def _restart_after_fork(self) -> None:  # noqa: B027 - likewise
        """Replaces threads and processes, which a fork leaves with the parent."""

    def join_ranks(self) -> None:  # noqa: B027 - a loader need not be shared among ranks
        """Takes its place in a process group that has been made since."""

    def _notice_fork(self) -> None:
        if self._pid != os.getpid():
            self._restart_after_fork()
            self._pid, self._running = os.getpid(), None

    def is_between_epochs(self) -> bool:
        running = self._running and self._running()
        return not running or getgeneratorstate(running) == GEN_CLOSED

    def set_epoch(self, epoch: int) -> None:
        """Makes the next `iter()` deliver this epoch, and those after it count on from there."""
        self._next_epoch = check_int("epoch", epoch, 0)

    def __len__(self) -> int:
        if self.is_between_epochs():
            self.join_ranks()
        return self._count() // self.batch_size if self._drop_last else -(-self._count() // self.batch_size)

    def __iter__(self) -> Iterator[Any]:
        return self._begin()

    def _begin(self, resume: Place = START) -> Iterator[Any]:
        """Starts the next epoch, at `resume` if that lies in it."""
        if self.closed:
            raise BenchlibError("This loader is closed. Make a new one.")
        self.stop_epoch()
        self.join_ranks()
        self._refresh()
        epoch, self._next_epoch = self._next_epoch, self._next_epoch + 1
        if not (planned := self._planned_after(resume if resume.epoch == epoch else Place(epoch))):
            return iter(())
        batches = self._batches(planned, epoch)
        self._running = weakref.ref(batches)  # weak, so that a `break` ends the epoch's work at once
        _epochs.add(batches)
        return self._deliver(batches, planned)

    def _deliver(self, batches: Batches, planned: list[np.ndarray]) -> Iterator[Any]:
        pid, count = os.getpid(), len(planned)
        tensors = map(self._as_tensors, batches)
        if self.device.type == "cuda" and not self._makes_on_gpu:
            finished = CudaSender(self.device, self._finished, pins_anew=self._pins_anew).one_ahead(tensors)
        else:
            finished = map(self._finished, tensors)
        for batch in finished:
            count -= 1
            yield batch
            if os.getpid() != pid:
                raise BenchlibError(
                    "This epoch began before a fork, and belongs to the parent. Start a new one."
                )
        if count > 0 and (self._running is None or self._running() is not batches):
            raise BenchlibError(
                "A later iter() or close() ended this epoch. For two epochs at a time, use two loaders."
            )
        if count > 0:
            raise ShortEpoch(f"An epoch ended {counted(count, 'batch')} early, so samples are missing.")

    def stop_epoch(self) -> None:
        self._notice_fork()
        running, self._running = self._running() if self._running else None, None
        if running is not None:
            running.close()

    def close(self) -> None:
        """Ends all threads and processes, and closes all files."""
        self.closed = True
        self.stop_epoch()
        self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        self.close()
