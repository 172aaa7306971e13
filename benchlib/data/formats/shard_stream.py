"""Shards that are read from start to end, without an index."""

from collections.abc import Generator, Sequence
from contextlib import closing
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from benchlib.base.errors import BenchlibError
from benchlib.base.stopping import in_threads
from benchlib.data.annotations.cells import CAPTIONS, Annotations, Cells
from benchlib.data.extents import Extents
from benchlib.data.formats.location import Location
from benchlib.data.formats.table import FORMATS
from benchlib.data.limits import check_sample_bytes
from benchlib.data.meaning.parts import parts_and_siblings
from benchlib.data.meaning.splits import SplitRequest
from benchlib.data.meaning.streamed import streamed_target
from benchlib.data.options import SourceOptions
from benchlib.data.remote.disk_cache import DiskCache
from benchlib.data.remote.path import RemotePath
from benchlib.data.samples import Samples
from benchlib.data.split_words import SPLIT_OF_SIDE
from benchlib.data.stream_rows import NeedsIndex, Row
from benchlib.data.targets import Targets
from benchlib.order.spread import spread

_SHARDS_LOOKED_INTO, FIRST_ROWS = 8, 16


class Streamed(NamedTuple):
    """A sample that was read from a streamed shard: its name, image bytes, target and shard."""

    name: str
    image: bytes
    target: Any  # its label, or the cell of its captions
    shard: int


class _CellsInSlots(Cells):
    stamp = ""

    def __init__(self, slots: list[Any]) -> None:
        self._slots = slots

    def __len__(self) -> int:
        return len(self._slots)

    def __getitem__(self, row: int) -> bytes:
        return bytes(self._slots[row].target)


def _shards_of_split(where: Location, options: SourceOptions) -> tuple[list[Path], str, set[str]]:
    """Returns the shards whose names say the split, that split, and the sides of all."""
    parts, _ = parts_and_siblings(where.files or [where.path], where.path, are_files=True)
    sides = {part.side for part in parts}
    if len(sides) > 1 and ("" in sides or where.is_list) and options.split != "all":
        raise NeedsIndex("their names do not tell which of them to load")
    split, side = SplitRequest(options.split, str(where.path)).resolve(sides - {""}, len(sides) == 1)
    return [part.path for part in parts if side in (None, part.side)], split, sides - {""}


class ShardStream(Samples):
    """A source that is streamed. Its indices are slots, which hold the samples of the batches in work."""

    reads, disk_bytes, stamp = "original bytes", 0, ""
    are_originals = shapes_differ = True

    def __init__(self, where: Location, options: SourceOptions) -> None:
        """Looks at the first samples of a few shards. Raises `NeedsIndex` if they cannot be streamed."""
        self.path, self.format, self._options = where.path, where.format, options
        self.shards, self.split, sides = _shards_of_split(where, options)
        self.splits = tuple(sorted({SPLIT_OF_SIDE[side] for side in sides}))
        some = [self.shards[number] for number in spread(len(self.shards), _SHARDS_LOOKED_INTO)]
        self.first_rows = list(in_threads(self._first_rows, some, len(some)))
        if not (rows := [*chain(*self.first_rows)]):
            raise NeedsIndex("they start with no samples")
        self.target, self.record = streamed_target(rows, options), rows[0].shard.record
        self.y, self.channels = self.target.column or "", self.record.get("channels", 3)
        self.exif, self.bits = (
            options.exif and self.record.get("exif", True),
            options.bits or self.record.get("bits"),
        )
        self.make_slots(1)

    def _rows(self, shard: Path, columns: Sequence[str] | None) -> Generator[Row, None, None]:
        if isinstance(shard, RemotePath):
            shard.check_has_version("a change could go unnoticed")
        read = FORMATS[self.format].stream
        assert read
        try:
            yield from read(shard, self._options, columns)
        except OSError as error:
            raise BenchlibError(f"Cannot open {shard}: {error.strerror}. Check its name.") from error

    def _first_rows(self, shard: Path) -> list[Row]:
        with closing(self._rows(shard, None)) as rows:
            return list(islice(rows, FIRST_ROWS))

    def samples_in(self, number: int) -> Generator[Streamed, None, None]:
        """Yields the samples of that shard."""
        try:
            for row in self._rows(self.shards[number], [self.y] if self.y else []):
                check_sample_bytes(len(row.image), row.name)
                yield Streamed(row.name, row.image, self.target.of(row), number)
        except NeedsIndex as error:
            raise BenchlibError(f"{error}, so it cannot be streamed. Give stream=False.") from error

    def make_slots(self, count: int) -> None:
        self.slots: list[Any] = [None] * count
        kind, classes = self.target.kind, list(self.target.classes)
        if kind == "text":
            self.targets = Targets(
                np.arange(count), [], Annotations(CAPTIONS, _CellsInSlots(self.slots)), kind
            )
        else:
            self.targets = Targets(np.zeros(count, np.float32 if kind == "float" else np.int64), classes)

    def put(self, slots: np.ndarray, samples: Sequence[Streamed]) -> None:
        """Makes those slots hold these samples."""
        for slot, sample in zip(slots.tolist(), samples, strict=True):
            self.slots[slot] = sample
        if not self.targets.annotations:
            self.labels[slots] = [sample.target for sample in samples]

    def encoded(self, index: int) -> bytes:
        return bytes(self.slots[index].image)

    def image(self, index: int) -> Image.Image:
        return self.decoded(index, self.encoded(index))

    def name(self, index: int) -> str:
        return str(self.slots[index].name)

    def extents(self) -> Extents:
        return Extents.nowhere(len(self))

    def paths(self) -> list[Path]:
        return self.shards

    def keep_on_disk(self, cache: DiskCache) -> None:
        for shard in self.shards:
            if isinstance(shard, RemotePath):
                shard.bucket.disk_cache = cache
