"""`native` for shards that are streamed. Each batch's samples go into slots, which then serve as indices."""

import itertools
from collections.abc import Generator, Iterator
from contextlib import closing
from typing import Any, cast

import numpy as np

from benchlib.backends.native import NativeOptions
from benchlib.backends.native.ring import Tasks
from benchlib.backends.native.threads import Request, ThreadedLoader
from benchlib.base.errors import BenchlibError, counted
from benchlib.base.stopping import read_ahead
from benchlib.data.formats.shard_stream import ShardStream
from benchlib.loading.batch import Batches
from benchlib.loading.orders.order import Place, places_in_epoch
from benchlib.loading.orders.planned import PlannedBatches
from benchlib.loading.setup import Setup
from benchlib.loading.streaming.order import StreamOrder

_BATCHES_READ_AHEAD = 8
_SPARE_BATCHES = 6  # that keep their slots while they are on their way to the user


class NoLength(BenchlibError, TypeError):
    """What `len` raises for a loader that streams. Training frameworks expect a TypeError."""


class Streaming(ThreadedLoader):
    """Takes the place of an engine's planned batches. It comes before the class that makes the pixels."""

    samples: ShardStream
    order: StreamOrder
    has_length = False

    def __init__(self, setup: Setup, options: NativeOptions) -> None:
        super().__init__(setup, options)
        self.samples.make_slots(self.batch_size * (self.batches_ahead + _SPARE_BATCHES))
        self._is_last = False

    def __len__(self) -> int:
        raise NoLength(
            f"{self.samples.path} is streamed, so nobody knows how long an epoch is. Count steps, or give "
            "stream=False to index the shards first."
        )

    def __bool__(self) -> bool:
        return True

    def _has_ended(self, place: Place) -> bool:
        return False

    def is_at_end(self) -> bool:
        return self._is_last

    def _in_slots(self, place: Place) -> Generator[tuple[np.ndarray, np.ndarray], None, None]:
        """Yields the slots of each batch, and what its augmentation follows from."""
        size, count = self.batch_size, len(self.samples)
        self._ring = ring = np.empty(count, object)
        with closing(read_ahead(self.order.streamed_from(place), _BATCHES_READ_AHEAD)) as batches:
            for number, batch in enumerate(batches, place.batches):
                slots = (number * size + np.arange(len(batch))) % count
                self.samples.put(slots, batch)
                for slot, sample in zip(slots.tolist(), batch, strict=True):
                    ring[slot] = np.frombuffer(sample.image, np.uint8)
                yield slots, places_in_epoch(size, self.rank, self.world_size, number, slots)

    def _requests_for(self, batches: Any) -> Iterator[Request]:
        return (Request(slots, draws, slots, Tasks()) for slots, draws in batches)

    def _epoch(self, place: Place) -> Iterator[Any]:
        batches = self._in_slots(place)
        to_make, to_deliver = itertools.tee(batches)

        def made() -> Batches:
            with closing(batches):
                yield from self._batches(cast(PlannedBatches, to_make), place.epoch)

        def delivered_slots() -> Iterator[np.ndarray]:
            for (slots, _), following in itertools.pairwise(
                itertools.chain(to_deliver, [(np.empty(0), None)])
            ):
                self._is_last = not len(following[0])
                yield slots

        self._is_last, running = False, self._run(made(), place)
        for batch in self._delivered(self._on_device(running), delivered_slots(), place):
            if self._is_last:
                self.bookmark.position = Place(place.epoch + 1)
            yield batch
        self._check_not_replaced(running)
        self.bookmark.position = Place(place.epoch + 1)

    def _identity(self) -> dict[str, Any]:
        self.join_ranks()
        names = "seed", "order_seed", "batch_size", "shuffle", "drop_last"
        return {name: getattr(self.settings, name) for name in names} | self.order.identity()

    def shuffle_quality(self) -> float:
        return self.order.quality()

    def build_index(self) -> dict[str, float]:
        return {}

    def __repr__(self) -> str:
        shards = counted(len(self.samples.shards), "shard")
        return f"<{self.backend} loader: a stream of {shards}, in batches of {self.batch_size}>"
