"""Shuffling of samples that can only be read in turn: several shards at a time, through a buffer."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from itertools import islice
from random import Random
from typing import TypeVar

Sample = TypeVar("Sample")

OPEN_SHARDS = 8
_FIRST_BUFFER = 256  # samples. It then grows by one with each that is delivered, so that the first come soon


def interleaved(
    shards: Iterable[Generator[Sample, None, None]], at_once: int
) -> Generator[Sample, None, None]:
    """Yields a sample of each open shard in turn. When one ends, the next is opened."""
    waiting = iter(shards)
    reading = deque(islice(waiting, at_once))
    try:
        while reading:
            try:
                sample = next(reading[0])
            except StopIteration:
                reading.popleft()
                reading.extend(islice(waiting, 1))
            else:
                reading.rotate(-1)
                yield sample
    finally:
        for shard in reading:
            shard.close()


def through_buffer(
    samples: Generator[Sample, None, None], size_of: Callable[[Sample], int], most_bytes: float, rng: Random
) -> Generator[Sample, None, None]:
    """Yields the samples as they are drawn from a buffer, which grows until it holds `most_bytes`."""
    buffer: list[Sample] = []
    held_bytes = delivered = 0

    def draw() -> Sample:
        place = rng.randrange(len(buffer))
        buffer[place], buffer[-1] = buffer[-1], buffer[place]
        return buffer.pop()

    with closing(samples):
        for sample in samples:
            buffer.append(sample)
            held_bytes += size_of(sample)
            while buffer and (held_bytes > most_bytes or len(buffer) > _FIRST_BUFFER + delivered):
                drawn = draw()
                held_bytes, delivered = held_bytes - size_of(drawn), delivered + 1
                yield drawn
    while buffer:
        yield draw()


def taken_over(earlier_ranks: int, rank: int, world_size: int) -> dict[int, set[int]]:
    """Returns which of every `world_size` samples that an earlier rank left this one takes, by that rank."""
    parts: dict[int, set[int]] = {}
    for part in range(rank * earlier_ranks, (rank + 1) * earlier_ranks):
        parts.setdefault(part // world_size, set()).add(part % world_size)
    return parts
