"""The order of streamed shards. It follows from the seed and the epoch, but shows only as they are read."""

from collections import deque
from collections.abc import Generator, Sequence
from contextlib import closing
from itertools import chain, islice
from random import Random
from typing import Any

import numpy as np

from benchlib.base.digest import digest
from benchlib.base.errors import BenchlibError, Unavailable
from benchlib.base.stopping import check_not_stopped
from benchlib.data.formats.shard_stream import FIRST_ROWS, ShardStream, Streamed
from benchlib.loading.orders.by_chunk import BUFFER_MB
from benchlib.loading.orders.order import Leg, Order, Place
from benchlib.loading.settings import Settings
from benchlib.loading.streaming.ends import CommonEnd
from benchlib.order.quality import shuffle_quality
from benchlib.order.shuffle import listed_permutation, seed_from
from benchlib.order.streamed import OPEN_SHARDS, interleaved, taken_over, through_buffer

_JUDGED_SAMPLES = 4096

Samples = Generator[Streamed, None, None]


def mixing_within_shards(stream: ShardStream) -> float:
    """Returns the `shuffle_quality` of the first samples of some shards. It is low for sorted shards."""
    starts = [rows for rows in stream.first_rows if len(rows) == FIRST_ROWS]
    if stream.target.kind == "text" or not starts:
        return 1.0
    labels = np.array([stream.target.of(row) for row in chain(*starts)])
    if stream.target.kind == "float":  # by quantile
        labels = np.sort(labels).searchsorted(labels) * FIRST_ROWS // len(labels)
    elif stream.target.column and len(set(labels)) == 1:
        return 0.0
    return shuffle_quality(labels, FIRST_ROWS)


class StreamOrder(Order):
    """Deals whole shards to the ranks. Each reads several of its own at a time, through a shuffle buffer."""

    fully_random = False

    def __init__(self, settings: Settings, stream: ShardStream, buffer_mb: float | None) -> None:
        super().__init__(settings, len(stream.shards))
        self._stream, self._buffer_bytes = stream, 1e6 * (buffer_mb or BUFFER_MB)
        self._shards_digest = digest(*(shard.name for shard in stream.shards), stream.y)

    def identity(self) -> dict[str, Any]:
        own = {
            "streamed": self._shards_digest,
            "buffer_bytes": self._buffer_bytes if self.settings.shuffle else 0,
        }
        return {"world_size": self.world_size, "order_version": self.version, **own}

    def share_for_gathering(self, rank: int, world_size: int) -> None:
        if world_size > 1 and not self.settings.evens_ranks:
            raise Unavailable("Accelerate cannot gather an evaluation of streamed shards. Give stream=False.")
        super().share_for_gathering(rank, world_size)

    def samples_in_last_round(self) -> int:
        return 0

    def place_after(self, epoch: int, earlier: Sequence[Leg], last: Leg) -> Place:
        if (last.world_size, last.batch_size) == (self.world_size, self.settings.batch_size):
            return Place(epoch, last.batches, tuple(earlier))
        return Place(epoch, 0, (*earlier, last) if last.batches else tuple(earlier))

    def _dealt(self, epoch: int, rank: int, world_size: int) -> Samples:
        count, seed, shuffles = len(self._stream.shards), self.settings.seed_of_order, self.settings.shuffle
        numbers = (listed_permutation(count, seed, epoch) if shuffles else np.arange(count))[rank::world_size]
        samples = interleaved(map(self._stream.samples_in, numbers.tolist()), OPEN_SHARDS if shuffles else 1)
        if not shuffles:
            return samples
        return through_buffer(
            samples, lambda one: len(one.image), self._buffer_bytes, Random(seed_from(seed, epoch, rank))
        )

    def _samples(self, epoch: int, legs: Sequence[Leg], rank: int, world_size: int) -> Samples:
        """Yields a rank's samples. After a leg, it reads past what earlier ranks delivered."""
        if not legs:
            yield from self._dealt(epoch, rank, world_size)
            return
        *earlier, last = legs
        for other, turns in taken_over(last.world_size, rank, world_size).items():
            with closing(self._samples(epoch, earlier, other, last.world_size)) as theirs:
                for number, sample in enumerate(theirs, -last.batches * last.batch_size):
                    check_not_stopped()
                    if number >= 0 and number % world_size in turns:
                        yield sample

    def _own_batches(self, place: Place, latest: "_Latest | None") -> Generator[list[Streamed], None, None]:
        size = self.settings.batch_size
        with closing(self._samples(place.epoch, place.legs, self.rank, self.world_size)) as samples:
            while batch := list(islice(samples, size)):
                check_not_stopped()
                if latest:
                    latest.add(batch)
                if len(batch) == size or not self.settings.drop_last:
                    yield batch

    def streamed_from(self, place: Place) -> Generator[list[Streamed], None, None]:
        """Yields this rank's batches. In training, one that runs out repeats samples until all have."""
        if self.world_size == 1 or not self.share.even:
            with closing(self._own_batches(place, None)) as batches:
                yield from islice(batches, place.batches, None)
            return
        if len(self._stream.shards) < self.world_size:
            raise BenchlibError(
                f"There are fewer shards than the {self.world_size} ranks. Give stream=False."
            )
        settings, latest, count = self.settings, _Latest(self._buffer_bytes), 0
        key = digest(
            self.identity(),
            settings.seed_of_order,
            settings.batch_size,
            settings.drop_last,
            place.epoch,
            place.legs,
        )
        end = CommonEnd(key, self.rank, self.world_size)
        with closing(self._own_batches(place, latest)) as batches:
            for count, batch in enumerate(batches, 1):
                if count > place.batches:
                    end.has_at_least(count)
                    yield batch
        end.has_ended()
        while end.any_has(count := max(count, place.batches) + 1):
            yield latest.drawn(
                settings.batch_size, Random(seed_from(settings.seed, place.epoch, self.rank, count))
            )

    def quality(self) -> float:
        """Returns the `shuffle_quality` of this rank's first samples: by class, or else by shard."""
        with closing(self._dealt(0, self.rank, self.world_size)) as samples:
            seen = [(one.target, one.shard) for one in islice(samples, _JUDGED_SAMPLES)]
        target = self._stream.target
        if target.kind != "class" or not target.column:
            population = np.repeat(np.arange(len(self._stream.shards)), max(16, self.settings.batch_size))
            return shuffle_quality(
                np.array([shard for _, shard in seen]), self.settings.batch_size, population
            )
        labels = np.array([label for label, _ in seen])
        firsts = [target.of(row) for row in chain(*self._stream.first_rows)]
        elsewhere = np.repeat(firsts, max(1, len(labels) // len(firsts)))
        return shuffle_quality(labels, self.settings.batch_size, np.concatenate([labels, elsewhere]))


class _Latest:
    """The samples that a rank read last, from which it repeats some."""

    def __init__(self, most_bytes: float) -> None:
        self._samples, self._free_bytes = deque[Streamed](), most_bytes / 4

    def add(self, batch: list[Streamed]) -> None:
        self._samples.extend(batch)
        self._free_bytes -= sum(len(one.image) for one in batch)
        while self._free_bytes < 0 and len(self._samples) > len(batch):
            self._free_bytes += len(self._samples.popleft().image)

    def drawn(self, count: int, rng: Random) -> list[Streamed]:
        if not self._samples:
            raise BenchlibError(
                "This rank's shards have no samples left to keep up with the others. Give stream=False."
            )
        return (
            rng.sample(self._samples, count)
            if count <= len(self._samples)
            else rng.choices(self._samples, k=count)
        )
