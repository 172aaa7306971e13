"""A loader that knows how far it has got, and can go on from there."""

import itertools
import weakref
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from benchlib.base.errors import BenchlibError, check_int
from benchlib.loading.epochs import Batches, EpochLoader

_STATE_VERSION = 1


class Progress(NamedTuple):
    """How far a loader has got. Both pairs are an epoch and a number of its batches."""

    next_epoch: int
    position: tuple[int, int]
    resume: tuple[int, int]


class _Pass(Iterator[Any]):
    """Until its first batch is asked for, its epoch can still be changed, and a loaded state stays."""

    def __init__(self, loader: "ResumableLoader", batches: Iterator[Any]) -> None:
        self._loader, self.batches, self.is_stale = loader, batches, False

    def __next__(self) -> Any:
        loader = self._loader
        if loader.unstarted() is self:
            if self.is_stale:
                self.batches = loader._begin(loader._resume)
            loader._waiting, loader._resume = None, (0, 0)
        return next(self.batches)

    def __iter__(self) -> Self:
        return self


class ResumableLoader(EpochLoader):
    def __init__(self, batch_size: int, drop_last: bool) -> None:
        super().__init__(batch_size, drop_last)
        self._position = (0, 0)  # the epoch, and how many of its batches were delivered
        self._resume = (0, 0)  # the same from a loaded state, until it is taken up
        self._waiting: weakref.ref[_Pass] | None = None

    @abstractmethod
    def _identity(self) -> dict[str, Any]:
        """What the batches follow from."""

    @abstractmethod
    def _completed(self, batch: Any, indices: np.ndarray, epoch: int, number: int) -> Any:
        """The last step. `number` counts this rank's batches from the start of the epoch."""

    def unstarted(self) -> _Pass | None:
        return self._waiting() if self._waiting else None

    def __iter__(self) -> Iterator[Any]:
        if (
            self._resume[1]
            and self._next_epoch == self._resume[0] + 1
            and not self._has_ended(self._resume[1])
        ):
            self._next_epoch -= 1  # an earlier `iter()` was never used
        coming = _Pass(self, self._begin(self._resume))
        self._waiting = weakref.ref(coming)
        return coming

    def _deliver(self, batches: Batches, planned: list[np.ndarray]) -> Iterator[Any]:
        self._position = epoch, first = self._next_epoch - 1, len(self) - len(planned)

        def completed(number: int, batch: Any) -> Any:
            return self._completed(batch, planned[min(number - first, len(planned) - 1)], epoch, number)

        def noted(number: int, batch: Any) -> Any:
            self._position = epoch, number + 1
            return batch

        whole = map(completed, itertools.count(first), super()._deliver(batches, planned))
        return map(noted, itertools.count(first), self._pinned(whole))

    def _pinned(self, batches: Iterator[Any]) -> Iterator[Any]:
        return batches

    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(epoch)
        self._resume = self._resume if self._resume[0] == epoch else (0, 0)
        self._position = self._resume if self._resume[0] == epoch else (self._next_epoch, 0)

    def set_epoch_of_coming_batches(self, epoch: int) -> None:
        """Lightning calls `iter()` first and sets the epoch afterwards."""
        self.set_epoch(epoch)
        if coming := self.unstarted():
            coming.is_stale = True

    def _whole_identity(self) -> dict[str, Any]:
        if self.is_between_epochs():
            self.join_ranks()
        return {"format_version": _STATE_VERSION, **self._identity()}

    def state_dict(self) -> dict[str, Any]:
        """How far this loader has delivered, as plain values. In training it is the same on every rank."""
        identity = {name: value for name, value in self._whole_identity().items() if value is not None}
        return {**identity, "epoch": self._position[0], "batches": self._position[1]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next `iter()` go on with the batch after those that `state` had delivered."""
        for name, value in self._whole_identity().items():
            if name == "data" and name not in state:  # which states of earlier releases lack
                continue
            if state.get(name) != value:
                raise BenchlibError(
                    f"This state is from a loader with {name}={state.get(name)!r}, not {value!r}, so its "
                    "batches were others. Make the loader as it was, or start afresh with set_epoch."
                )
        epoch = check_int("epoch", state.get("epoch"), 0)
        batches = check_int("batches", state.get("batches"), 0)
        self.stop_epoch()
        self._position = self._resume = epoch, batches
        self._next_epoch, self._waiting = epoch + self._has_ended(batches), None

    def resume_at(self, batches: int) -> None:
        """Makes the next epoch start after that many batches."""
        self._position = self._resume = self._next_epoch, batches

    def progress(self) -> Progress:
        return Progress(self._next_epoch, self._position, self._resume)

    def go_on_from(self, progress: Progress) -> None:
        self._next_epoch, self._position, self._resume = progress

    def _has_ended(self, batches: int) -> bool:
        return batches >= len(self)
