"""Asks a remote source for several samples at once, before they are read one by one."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from benchlib.data.remote.path import fetching
from benchlib.data.samples import Samples


def fetched_together(samples: Samples, indices: Iterable[Any]) -> AbstractContextManager[None]:
    """Returns a context in which to read those samples. Remote ones are all asked for at its start."""
    wanted = indices if samples.is_remote else ()
    return fetching(part for index in wanted for part in samples.byte_ranges(int(index)))


def fetched_in_turn(samples: Samples, indices: Iterable[Any]) -> Iterator[int]:
    """Yields the indices to a loop that reads those samples. Remote ones are fetched meanwhile."""
    with fetched_together(samples, each := [*map(int, indices)]):
        yield from each
