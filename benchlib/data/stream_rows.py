"""Samples as they come out of a shard that is read from start to end, without an index."""

from collections.abc import Callable, Generator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from benchlib.base.errors import BenchlibError
from benchlib.data.options import SourceOptions


class NeedsIndex(BenchlibError):
    """Raised where shards cannot be streamed, and so need an index. Its message gives the cause."""


class Shard(NamedTuple):
    """The metadata of a streamed shard, which applies to all of its samples."""

    path: Path
    record: Mapping[str, Any]  # benchlib's, if it wrote the shard
    class_names: Mapping[str, Sequence[str]]  # by column


class Row(NamedTuple):
    """One sample of a shard."""

    shard: Shard
    key: str
    image: Any  # a buffer of its file's bytes
    cells: Mapping[str, Any]

    @property
    def name(self) -> str:
        return f"{self.key} in {self.shard.path}"


# Yields a shard's rows with their images and those columns. For None, it gives all columns and no images.
ReadRows = Callable[[Path, SourceOptions, Sequence[str] | None], Generator[Row, None, None]]
