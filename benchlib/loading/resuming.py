"""How far a loader has got, and the saved state that says so."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from benchlib.base.errors import BenchlibError, check_int
from benchlib.loading.orders.order import Leg, Order, Place
from benchlib.order.shuffle import COMPUTED, LISTED

START = Place()
_STATE_VERSION = 3
_WAYS_ON = "Make the loader as it was, or start afresh with set_epoch."
_SHARING = ("world_size", "batch_size")


@dataclass
class Bookmark:
    """How far a loader has got."""

    next_epoch: int = 0
    position: Place = START  # after the last batch that was delivered
    resume: Place = START  # that of a loaded state, until it is taken up

    def set_epoch(self, epoch: int) -> None:
        """Makes that epoch the next. A loaded state stays if it lies in it."""
        self.next_epoch = check_int("epoch", epoch, 0)
        self.resume = self.resume if self.resume.epoch == epoch else START
        self.position = self.resume if self.resume.epoch == epoch else Place(self.next_epoch)

    def resume_at(self, place: Place) -> None:
        self.position = self.resume = place

    def begin_epoch(self) -> Place:
        """Returns where the next epoch starts, and counts it as begun."""
        epoch, self.next_epoch = self.next_epoch, self.next_epoch + 1
        return self.resume if self.resume.epoch == epoch else Place(epoch)


def state_of(place: Place, identity: Mapping[str, Any], order: Order) -> dict[str, Any]:
    """Returns a loader's state as plain values. `identity` is what its batches follow from."""
    state = {name: value for name, value in identity.items() if value is not None}
    state |= {"epoch": place.epoch, "batches": place.batches - place.skipped}
    if place.legs:
        state["legs"] = [list(leg) for leg in place.legs]
    return {"format_version": _STATE_VERSION, **state, **order.state(place)}


def order_version_in(state: Mapping[str, Any]) -> int:
    """Returns the version of a state's order. Those of earlier releases name none, and have the first."""
    return check_int("order_version", state.get("order_version", LISTED), LISTED, COMPUTED)


def _in_latest_version(state: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a state of any version as this version would have written it."""
    version = state.get("format_version")
    if version not in range(1, _STATE_VERSION + 1):
        raise BenchlibError(
            f"This state has format_version={version!r}, and this benchlib reads 1 to {_STATE_VERSION}. "
            "Give what state_dict returned, or update benchlib."
        )
    latest = {**state, "order_version": order_version_in(state)}
    if version == 2:  # which counted the samples that all ranks had delivered
        latest |= {"legs": [[1, 1, state.get("delivered")]], "batches": 0}
    return latest


def _legs_in(state: Mapping[str, Any]) -> list[Leg]:
    """Returns the legs of a state's epoch. The last is the one in which it was saved."""
    try:
        legs = [*state.get("legs", ()), [state.get(name) for name in (*_SHARING, "batches")]]
        return [
            Leg(
                check_int("world_size", ranks, 1),
                check_int("batch_size", size, 1),
                check_int("batches", count, 0),
            )
            for ranks, size, count in legs
        ]
    except (TypeError, ValueError) as error:
        raise BenchlibError(f"This state is damaged. {_WAYS_ON}") from error


def place_of(state: Mapping[str, Any], identity: Mapping[str, Any], order: Order) -> Place:
    """Returns where a loader goes on from a state. It refuses the state of a loader with other batches."""
    state = _in_latest_version(state)
    differing = [name for name, value in identity.items() if state.get(name) != value]
    if "data" in differing and "data" not in state:  # which states of earlier releases lack
        differing.remove("data")
    if others := [name for name in differing if name not in _SHARING]:
        raise BenchlibError(
            f"This state is from a loader with {others[0]}={state.get(others[0])!r}, not "
            f"{identity[others[0]]!r}, so its batches were others. {_WAYS_ON}"
        )
    epoch, (*earlier, last) = check_int("epoch", state.get("epoch"), 0), _legs_in(state)
    is_shared_anew = earlier or (differing and last.batches)
    if is_shared_anew and not order.can_be_shared_anew:
        name = [*differing, "world_size"][0]
        raise BenchlibError(
            f"This state is from a loader with {name}={state.get(name)!r}, not {identity[name]!r}, and "
            f"this loader's order cannot be shared out anew within an epoch. {_WAYS_ON}"
        )
    order.restore(state)
    return order.place_after(epoch, earlier, last) if is_shared_anew else Place(epoch, last.batches)
