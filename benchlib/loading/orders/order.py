"""The plain order, which is a true shuffle or none, and the base of all others."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from benchlib.loading.orders.planned import PlannedBatches, in_batches
from benchlib.loading.ranks import rank_and_world_size
from benchlib.loading.settings import Settings
from benchlib.order.chunked import Schedule
from benchlib.order.quality import quality_of_order, shuffle_quality
from benchlib.order.sequences import Counting, Indices, Rising, between, listed
from benchlib.order.shares import Share
from benchlib.order.shuffle import shuffled, version_for


class Leg(NamedTuple):
    """A part of an epoch that was loaded with one number of ranks and one batch size."""

    world_size: int
    batch_size: int
    batches: int  # that each rank delivered

    @property
    def samples(self) -> int:
        return self.world_size * self.batch_size * self.batches


class Place(NamedTuple):
    """How far training has got: an epoch, and the number of batches delivered in it."""

    epoch: int = 0
    batches: int = 0  # of this rank's `len(loader)`, that lie before it
    legs: tuple[Leg, ...] = ()  # of this epoch, that were loaded with other ranks or batches
    skipped: int = 0  # of `batches`, that stand for those legs


def _own_indices(number: int, indices: np.ndarray) -> np.ndarray:
    return indices


def places_in_epoch(stride: int, rank: int, ranks: int, number: int, indices: np.ndarray) -> np.ndarray:
    """Returns a number for each sample of a batch, which no other sample of any rank has in the epoch."""
    return (number * stride + np.arange(len(indices))) * ranks + rank


class Order:
    """Says which stored samples make each of this rank's batches, in any epoch."""

    fully_random = True  # False for an order that gives up some randomness for speed
    can_be_shared_anew = True  # among other ranks or in other batches, within an epoch
    batches_per_cycle = 1  # after which the pattern of reading repeats

    def __init__(self, settings: Settings, count: int) -> None:
        self.settings = settings
        self.indices: Rising = Counting(count)  # that an epoch covers
        self.rank, self.world_size = rank_and_world_size()
        self.is_gathered = False  # whether the ranks' batches are joined end to end, as under Accelerate
        self._follows_process_group = True
        if isinstance(settings.selection.shard, tuple):
            self.fix_share(*settings.selection.shard)
        elif not settings.selection.shard:
            self.unshard()

    def restrict(self, indices: np.ndarray) -> None:
        """Makes later epochs cover only these stored samples."""
        self.indices = np.sort(indices)

    def grow_to(self, count: int) -> None:
        """Takes in the samples that a writer has added, unless the epochs are restricted."""
        if isinstance(self.indices, Counting):
            self.indices = Counting(count)

    def fix_share(self, rank: int, world_size: int) -> None:
        """Gives this rank that share of each epoch, whatever the process group says."""
        self.rank, self.world_size, self._follows_process_group = rank, world_size, False

    def unshard(self) -> None:
        """Gives this rank every sample."""
        self.fix_share(0, 1)

    def share_for_gathering(self, rank: int, world_size: int) -> None:
        """Shares each epoch as Accelerate does, unless the user has said how to."""
        if self.settings.selection.shard is True:
            self.fix_share(rank, world_size)
        self.is_gathered = True

    def join_ranks(self) -> bool:
        """Takes this rank's place in a process group that has been made since. Returns True if it did."""
        if not self._follows_process_group or self.world_size > 1:
            return False
        self.rank, self.world_size = rank_and_world_size()
        return self.world_size > 1

    @property
    def share(self) -> Share:
        return Share(self.rank, self.world_size, self.settings.evens_ranks or self.is_gathered)

    @property
    def is_random(self) -> bool:
        return self.settings.shuffle or self.settings.selection.repeats

    @property
    def version(self) -> int:
        return self.settings.order_version or version_for(len(self.indices))

    def identity(self) -> dict[str, Any]:
        """Returns what a saved state must agree on, for its order to be this one."""
        return {"world_size": self.world_size, "buffer_rows": 0, "order_version": self.version}

    def count_of_all_ranks(self) -> int:
        """Returns how many samples an epoch has, over all ranks."""
        return len(self.indices)

    def count(self) -> int:
        """Returns how many samples this rank gets in an epoch."""
        return self.share.size(self.count_of_all_ranks())

    def _batches_in(self, samples: int, batch_size: int) -> int:
        return samples // batch_size if self.settings.drop_last else -(-samples // batch_size)

    def batch_count(self) -> int:
        """Returns how many batches this rank gets in an epoch."""
        return self._batches_in(self.count(), self.settings.batch_size)

    def samples_in_last_round(self) -> int:
        """Returns how many samples of the ranks' last batches are no repeats. 0 for all, or if unknown."""
        settings = self.settings
        is_known = self.is_gathered and (self.fully_random or not settings.shuffle)
        if not is_known or (settings.drop_last and self.count() % settings.batch_size):
            return 0
        return self.count_of_all_ranks() % (self.world_size * settings.batch_size)

    def of_all_ranks(self, epoch: int) -> Indices:
        """Returns an epoch's samples, before they are shared among the ranks."""
        if self.settings.shuffle:
            return shuffled(self.indices, self.settings.seed_of_order, epoch, self.version)
        return self.indices

    def _share_of(self, order: Indices, epoch: int) -> Indices:
        """Returns this rank's part of `order`, in the order of delivery."""
        if self.is_gathered:
            return self.share.by_batch(order, self.settings.batch_size)
        return self.share.in_turns(order)

    def _without(self, order: Indices, leg: Leg, epoch: int) -> Indices:
        """Returns what is left of `order` once all ranks have loaded that leg of it."""
        return between(order, leg.samples, len(order))

    def _left(self, epoch: int, legs: Sequence[Leg]) -> Indices:
        order = self.of_all_ranks(epoch)
        for leg in legs:
            order = self._without(order, leg, epoch)
        return order

    def of_rank(self, epoch: int, legs: Sequence[Leg] = ()) -> Indices:
        """Returns this rank's samples in the order of delivery, without those that came in the `legs`."""
        return self._share_of(self._left(epoch, legs), epoch)

    def mixing_of(self, labels: np.ndarray) -> float:
        """Returns the `shuffle_quality` of this rank's first epoch, for samples that have those labels."""
        order, size = self.of_rank(0), self.settings.batch_size
        if self.settings.selection.repeats:  # against a true shuffle of the same draws
            return shuffle_quality(labels[listed(order)], size)
        return quality_of_order(order, labels, size)

    def place_after(self, epoch: int, earlier: Sequence[Leg], last: Leg) -> Place:
        """Returns where to go on in an epoch of which those legs have been loaded."""
        size, count = self.settings.batch_size, self.batch_count()

        def batches_left(legs: Sequence[Leg], rank: int, world_size: int, batch_size: int) -> int:
            samples = Share(rank, world_size, self.share.even).size(len(self._left(epoch, legs)))
            return self._batches_in(samples, batch_size)

        goes_on = (last.world_size, last.batch_size) == (self.world_size, size)
        legs = tuple(earlier) if goes_on or not last.batches else (*earlier, last)
        had_ended = last.batches >= batches_left(earlier, 0, last.world_size, last.batch_size)
        if had_ended or not batches_left(legs, 0, self.world_size, size):  # rank 0 has the most
            return Place(epoch, count)
        skipped = count - batches_left(legs, self.rank, self.world_size, size)
        return Place(epoch, skipped + (last.batches if goes_on else 0), legs, skipped)

    def _draws_of(self) -> Any:
        """Returns `PlannedBatches.draws_of`. A sample that may come twice is augmented by its place."""
        if self.settings.selection.repeats:
            return partial(places_in_epoch, self.settings.batch_size, self.rank, self.world_size)
        return _own_indices

    def batches_from(self, place: Place) -> PlannedBatches:
        """Returns this rank's batches from that place to the end of its epoch."""
        order, size = self.of_rank(place.epoch, place.legs), self.settings.batch_size
        numbers = range(place.batches - place.skipped, self.batch_count() - place.skipped)
        schedule = order if isinstance(order, Schedule) else None
        return PlannedBatches(in_batches(order, size), numbers, place.batches, self._draws_of(), schedule)

    def keys_of(self, indices: np.ndarray) -> list[Any] | None:
        """Returns what a sampler gave for these indices, if it gave other keys than indices."""
        return None

    def state(self, place: Place) -> dict[str, Any]:
        """Returns what a saved state needs to give this epoch's order again, beside the seed."""
        return {}

    def restore(self, state: Mapping[str, Any]) -> None:
        """Takes back what `state` returned."""

    def begin_epoch(self, is_running: Callable[[], bool]) -> None:
        """Notes that the batches that were planned last are now being delivered."""
