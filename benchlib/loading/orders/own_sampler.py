"""A user's `sampler` or `batch_sampler`: its order for each epoch, and how an epoch of it is resumed."""

import base64
import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain
from numbers import Integral
from typing import Any

import numpy as np
from torch.utils import data

from benchlib.base.errors import BenchlibError, counted, excerpt
from benchlib.base.randomness import seeded
from benchlib.data.datasets import Opaque
from benchlib.loading.orders.order import Leg, Order, Place, places_in_epoch
from benchlib.loading.orders.planned import PlannedBatches
from benchlib.loading.origin import Origin
from benchlib.loading.ranks import rank_and_world_size
from benchlib.loading.seeds import SAMPLER
from benchlib.loading.selection import check_within
from benchlib.loading.settings import Settings
from benchlib.order.sequences import Counting, Indices, listed
from benchlib.order.shuffle import seed_from

_LARGEST_OWN_BATCH = 1 << 24
_FROM_TORCHS_GENERATOR = (
    data.SequentialSampler,
    data.RandomSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
    data.DistributedSampler,
    list,
    tuple,
    range,
)


class EpochTeller:
    """Calls an object's `set_epoch` for each epoch, until the user is seen to do that themselves."""

    def __init__(self, owner: Any) -> None:
        self._owner, self._told, self._numbers = owner, 0, self._whole_numbers(owner)
        self._is_ours = hasattr(owner, "set_epoch") and not getattr(owner, "epoch", 0)

    @staticmethod
    def _whole_numbers(owner: Any) -> dict[str, int]:
        found = {**getattr(owner, "__dict__", {}), "epoch": getattr(owner, "epoch", None)}
        return {name: int(value) for name, value in found.items() if isinstance(value, Integral)}

    def tell(self, epoch: int) -> None:
        self._is_ours = self._is_ours and self._whole_numbers(self._owner) == self._numbers
        if self._is_ours and (epoch or self._told):
            self._owner.set_epoch(epoch)
            self._told, self._numbers = epoch, self._whole_numbers(self._owner)


def _packed(numbers: Any) -> str:
    return base64.b64encode(zlib.compress(np.asarray(numbers, "<i8").tobytes(), 1)).decode()


def _unpacked(text: str) -> np.ndarray:
    return np.frombuffer(zlib.decompress(base64.b64decode(text)), "<i8")


@dataclass
class Drawn:
    """One epoch of a sampler."""

    epoch: int
    keys: Any  # what it gave: an array of indices, or a list of anything else that a Dataset takes
    sizes: np.ndarray | None  # of its batches, if it makes them itself

    @cached_property
    def as_state(self) -> dict[str, str]:
        return {"order": _packed(self.keys), **({} if self.sizes is None else {"sizes": _packed(self.sizes)})}


class SamplerOrder(Order):
    """The order of the user's sampler, which is iterated once for each epoch, as by a DataLoader."""

    def __init__(self, settings: Settings, count: int, origin: Origin, chosen: np.ndarray | None) -> None:
        """Takes the user's sampler.

        `chosen` are the source's samples that the sampler's indices count in, unless that is all.
        """
        super().__init__(settings, count)
        source, self._origin, self._chosen = origin.source, origin, chosen
        if source.skipped and (source.given or source.used is not None):
            raise BenchlibError(
                f"{counted(len(source.skipped), 'bad sample')} would be left out, which would shift the "
                "sampler's indices. Take them out of the source, or give sampling='balanced' or a subset."
            )
        if not isinstance(settings.selection.shard, tuple):
            self.unshard()
        self._sampler = self._inner = settings.selection.own_sampler
        self._makes_batches = settings.selection.sampler is None
        if self._makes_batches:
            self._inner = getattr(self._sampler, "sampler", self._sampler)
        self._teller = EpochTeller(self._sampler if hasattr(self._sampler, "set_epoch") else self._inner)
        self._latest: Drawn | None = None
        self._is_running: Callable[[], bool] | None = None  # once the latest draw has been started

    def share_for_gathering(self, rank: int, world_size: int) -> None:
        if not isinstance(self._inner, data.DistributedSampler):  # which shares the samples by itself
            super().share_for_gathering(rank, world_size)

    def begin_epoch(self, is_running: Callable[[], bool]) -> None:
        self._is_running = is_running

    def count_of_all_ranks(self) -> int:
        """Returns how many indices or batches the epoch under way has, or else the next."""
        if self._latest is None or (self._is_running and not self._is_running()):
            return len(self._sampler)
        return len(self._latest.keys if self._latest.sizes is None else self._latest.sizes)

    def _rank_of_sampler(self) -> tuple[int, int]:
        """Returns the rank and their number, where each loads a whole sampler and must draw differently."""
        is_shared = self.world_size > 1 or self.is_gathered or self.settings.selection.shard == (0, 1)
        return (0, 1) if is_shared else rank_and_world_size()

    def _draw(self, epoch: int) -> Drawn:
        if self._latest and self._latest.epoch == epoch and not self._is_running:
            return self._latest
        self._teller.tell(epoch)
        with seeded(seed_from(self.settings.seed_of_order, epoch, SAMPLER, self._rank_of_sampler()[0])):
            given = [*map(list, self._sampler)] if self._makes_batches else list(self._sampler)
        keys: Any = [*chain(*given)] if self._makes_batches else given
        with suppress(ValueError, TypeError):
            if (numbers := np.asarray(keys)).ndim == 1 and (numbers.dtype.kind in "iu" or not keys):
                keys = numbers.astype(np.int64)
        sizes = np.array([*map(len, given)], np.int64) if self._makes_batches else None
        self._latest, self._is_running = Drawn(epoch, keys, sizes), None
        return self._latest

    def of_all_ranks(self, epoch: int) -> np.ndarray:
        keys, source = self._draw(epoch).keys, self._origin.source
        are_indices = isinstance(keys, np.ndarray)
        if isinstance(source, Opaque) and self._chosen is None:  # a Dataset may take any key
            return keys if are_indices else np.arange(len(keys))
        if not are_indices:
            raise BenchlibError(f"The sampler gave {excerpt(keys[0])}, which is no index.")
        check_within("The sampler", keys, len(source if self._chosen is None else self._chosen))
        return self._origin.as_stored(keys if self._chosen is None else self._chosen[keys])

    def keys_of(self, indices: np.ndarray) -> list[Any] | None:
        if self._latest and isinstance(self._latest.keys, list):
            return [self._latest.keys[place] for place in indices.tolist()]
        return None

    def _draws_of(self) -> Any:
        rank, ranks = (self.rank, self.world_size) if self.world_size > 1 else self._rank_of_sampler()
        stride = _LARGEST_OWN_BATCH if self._makes_batches else self.settings.batch_size
        return partial(places_in_epoch, stride, rank, ranks)

    def state(self, place: Place) -> dict[str, Any]:
        """Returns the epoch's order, unless its seed gives that again."""
        inner, latest = self._inner, self._latest
        is_plain = type(inner) in _FROM_TORCHS_GENERATOR and not getattr(inner, "generator", None)
        is_plain = is_plain and (inner is self._sampler or type(self._sampler) is data.BatchSampler)
        if is_plain or not place.batches or not latest:
            return {}
        if latest.epoch != place.epoch or isinstance(latest.keys, list):
            return {}
        return {**latest.as_state, "order_of_rank": self._rank_of_sampler()[0]}

    def restore(self, state: Mapping[str, Any]) -> None:
        if state.get("order_of_rank") != self._rank_of_sampler()[0]:
            return
        try:
            sizes = _unpacked(state["sizes"]) if self._makes_batches else None
            self._latest, self._is_running = Drawn(state["epoch"], _unpacked(state["order"]), sizes), None
        except (KeyError, TypeError, ValueError, zlib.error) as error:
            raise BenchlibError("This state is damaged. Start an epoch afresh with set_epoch.") from error


class BatchSamplerOrder(SamplerOrder):
    """The order of the user's batch_sampler. Ranks share its batches, and not its samples."""

    can_be_shared_anew = False

    def batch_count(self) -> int:
        return self.share.size(self.count_of_all_ranks())

    def samples_in_last_round(self) -> int:
        return 0

    def batches_from(self, place: Place) -> PlannedBatches:
        order, sizes = self.of_all_ranks(place.epoch), self._draw(place.epoch).sizes
        assert sizes is not None
        batches = np.split(order, sizes.cumsum()[:-1])
        own = [batches[number] for number in listed(self.share.in_turns(Counting(len(sizes))))]
        return PlannedBatches(
            own.__getitem__, range(place.batches, len(own)), place.batches, self._draws_of()
        )

    def of_rank(self, epoch: int, legs: Sequence[Leg] = ()) -> Indices:
        return np.concatenate(self.batches_from(Place(epoch))[:])
