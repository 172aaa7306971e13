"""A loader that knows how far it has got, and can go on from there."""

import itertools
import weakref
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from benchlib.base.errors import BenchlibError, check_int
from benchlib.loading.epochs import START, Batches, EpochLoader, Place

_STATE_VERSION = 1
_WITH_DELIVERED = 2  # the version of a state that has `Place.delivered`
_WAYS_ON = "Make the loader as it was, or start afresh with set_epoch."
_SHARING = ("world_size", "batch_size")


class Progress(NamedTuple):
    """How far a loader has got."""

    next_epoch: int
    position: Place
    resume: Place


class _Pass(Iterator[Any]):
    """Until its first batch is asked for, its epoch can still be changed, and a loaded state stays."""

    def __init__(self, loader: "ResumableLoader", batches: Iterator[Any]) -> None:
        self._loader, self.batches, self.is_stale = loader, batches, False

    def __next__(self) -> Any:
        loader = self._loader
        if loader.unstarted() is self:
            if self.is_stale:
                self.batches = loader._begin(loader._resume)
            loader._waiting, loader._resume = None, START
        return next(self.batches)

    def __iter__(self) -> Self:
        return self


class ResumableLoader(EpochLoader):
    world_size: int

    def __init__(self, batch_size: int, drop_last: bool) -> None:
        super().__init__(batch_size, drop_last)
        self._position = START  # after the last batch that was delivered
        self._resume = START  # that of a loaded state, until it is taken up
        self._waiting: weakref.ref[_Pass] | None = None

    @abstractmethod
    def _identity(self) -> dict[str, Any]:
        """What the batches follow from."""

    @abstractmethod
    def _completed(self, batch: Any, indices: np.ndarray, epoch: int, number: int) -> Any:
        """The last step. `number` counts this rank's batches from the start of the epoch."""

    @abstractmethod
    def _place_shared_anew(self, state: Mapping[str, Any]) -> Place | None:
        """Returns where to go on from a state of other ranks or batches, or None if the order forbids it."""

    def unstarted(self) -> _Pass | None:
        return self._waiting() if self._waiting else None

    def __iter__(self) -> Iterator[Any]:
        epoch, batches, delivered = self._resume
        if (batches or delivered) and self._next_epoch == epoch + 1 and not self._has_ended(batches):
            self._next_epoch -= 1  # an earlier `iter()` was never used
        coming = _Pass(self, self._begin(self._resume))
        self._waiting = weakref.ref(coming)
        return coming

    def _deliver(self, batches: Batches, planned: list[np.ndarray]) -> Iterator[Any]:
        epoch, first = self._next_epoch - 1, len(self) - len(planned)
        delivered = self._resume.delivered if self._resume.epoch == epoch else 0
        self._position = Place(epoch, first, delivered)

        def completed(number: int, batch: Any) -> Any:
            return self._completed(batch, planned[min(number - first, len(planned) - 1)], epoch, number)

        def noted(number: int, batch: Any) -> Any:
            since = (number + 1 - first) * self.batch_size * self.world_size
            self._position = Place(epoch, number + 1, delivered + since if delivered else 0)
            return batch

        whole = map(completed, itertools.count(first), super()._deliver(batches, planned))
        return map(noted, itertools.count(first), self._pinned(whole))

    def _pinned(self, batches: Iterator[Any]) -> Iterator[Any]:
        return batches

    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(epoch)
        self._resume = self._resume if self._resume.epoch == epoch else START
        self._position = self._resume if self._resume.epoch == epoch else Place(self._next_epoch)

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
        state = {**identity, "epoch": self._position.epoch, "batches": self._position.batches}
        if self._position.delivered:
            state |= {"format_version": _WITH_DELIVERED, "delivered": self._position.delivered}
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next `iter()` go on with the batch after those that `state` had delivered."""
        own = self._whole_identity()
        if "data" not in state:  # which states of earlier releases lack
            del own["data"]
        if "delivered" in state:
            own["format_version"] = _WITH_DELIVERED
        differing = [name for name, value in own.items() if state.get(name) != value]
        if others := [name for name in differing if name not in _SHARING]:
            raise BenchlibError(
                f"This state is from a loader with {others[0]}={state.get(others[0])!r}, not "
                f"{own[others[0]]!r}, so its batches were others. {_WAYS_ON}"
            )
        place = Place(
            check_int("epoch", state.get("epoch"), 0), check_int("batches", state.get("batches"), 0)
        )
        if (differing and place.batches) or "delivered" in state:
            if (anew := self._place_shared_anew(state)) is None:
                name = [*differing, "world_size"][0]
                raise BenchlibError(
                    f"This state is from a loader with {name}={state.get(name)!r}, not {own[name]!r}, and "
                    f"this loader's order cannot be shared out anew within an epoch. {_WAYS_ON}"
                )
            place = anew
        self.stop_epoch()
        self._position = self._resume = place
        self._next_epoch, self._waiting = place.epoch + self._has_ended(place.batches), None

    def resume_at(self, batches: int) -> None:
        """Makes the next epoch start after that many batches."""
        self._position = self._resume = Place(self._next_epoch, batches)

    def progress(self) -> Progress:
        return Progress(self._next_epoch, self._position, self._resume)

    def go_on_from(self, progress: Progress) -> None:
        self._next_epoch, self._position, self._resume = progress

    def _has_ended(self, batches: int) -> bool:
        return batches >= len(self)
