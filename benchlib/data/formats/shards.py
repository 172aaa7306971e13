"""What tar and Parquet share: image files in a series of shards, and how those are written."""

import io
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, Self

import numpy as np
from PIL import Image

from benchlib.base.digest import digest
from benchlib.base.errors import BenchlibError
from benchlib.base.parallel import ordered_map, spans
from benchlib.base.progress import ConversionBar
from benchlib.data.annotations.kinds import ANNOTATED_KINDS
from benchlib.data.columns import Columns
from benchlib.data.decoding.decode import open_image
from benchlib.data.fetching import fetched_in_turn
from benchlib.data.formats.outputs import check_whole_sets
from benchlib.data.formats.record import Record, hashes_in, recorded_kind
from benchlib.data.formats.storage import ImageStorage, describe
from benchlib.data.limits import check_sample_bytes
from benchlib.data.local_files import FileVersions, open_bytes
from benchlib.data.options import SourceOptions
from benchlib.data.samples import Samples, file_stamp
from benchlib.data.tables import Table
from benchlib.data.targets import Targets

_IMAGES_PER_TASK = 32
_LEAST_SHARDS, _SHARD_BYTES = 8, 128 << 20
_OWN_KEYS = (
    "format_version",
    "target",
    "name_hashes",
    "source",
    "split",
    "written",
    "shard",
)  # may differ among shards
_EXTENSIONS = {"JPEG": "jpg", "MPO": "jpg", "TIFF": "tif", "HEIF": "heic"}


class Sharded(Samples):
    """`shard_of` has each sample's shard. Each is opened by its name whenever it is read."""

    are_originals = shapes_differ = True
    shard_of: np.ndarray
    keys: Any  # a pandas array of text or bytes
    per_sample: tuple[str, ...] = ("shard_of", "keys")  # the attributes that have a row for each

    def __init__(self, path: Path, shards: Sequence[Path]) -> None:
        self.path, self.shards, self._versions = path, list(shards), [*map(FileVersions, shards)]
        self.disk_bytes = sum(shard.stat().st_size for shard in shards)

    def _describe(self, records: Sequence[Record], options: SourceOptions) -> None:
        """Takes in benchlib's record of each shard, which is empty in a shard from elsewhere."""
        shared = [{key: value for key, value in record.items() if key not in _OWN_KEYS} for record in records]
        if other := next((s for s, own in zip(self.shards, shared, strict=True) if own != shared[0]), None):
            raise BenchlibError(f"{other} is from another conversion than {self.shards[0]}. Load them apart.")
        check_whole_sets(self.path, self.shards, records)
        self.record = records[0]
        size, self.channels = self.record.get("size"), self.record.get("channels", 3)
        self.exif = options.exif and self.record.get("exif", True)
        self.bits = options.bits or self.record.get("bits")
        self.reads = ShardStorage(size, encoding=self.record.get("encoding", "raw")).reads(self)
        self.are_originals = not size
        self.targets = Targets.unlabelled(len(self.shard_of))
        self.stored_hashes = hashes_in(list(records), len(self))
        self.stamp = digest(*map(file_stamp, self.shards), self.x, self.exif, self.bits)

    def columns(self, table: Table, label: str, class_names: Mapping[str, Sequence[str]]) -> Columns:
        """Returns the shards' other fields. `label` is the one that benchlib writes its target into."""
        kind = recorded_kind(self.record)
        if kind is None or kind in ANNOTATED_KINDS:
            columns = table.columns(class_names=class_names)
        else:
            columns = table.columns(class_names={label: self.record["classes"]}, kinds={label: kind})
        return replace(columns, row_name=self.name)

    def open_shard(self, number: int, in_order: bool = False) -> BinaryIO:
        try:
            return open_bytes(self.shards[number], in_order=in_order)
        finally:
            self._versions[number].check(opening=True)

    def image(self, index: int) -> Image.Image:
        return self.decoded(index, self.encoded(index) or b"")

    def key(self, index: int) -> str:
        key = self.keys[index]
        return os.fsdecode(key) if isinstance(key, bytes) else str(key)

    def name(self, index: int) -> str:
        return f"{self.key(index)} in {self.shards[self.shard_of[index]]}"

    def only(self, kept: np.ndarray) -> Self:
        part = self._copy_for(indices := np.flatnonzero(kept))
        for name in self.per_sample:
            setattr(part, name, getattr(self, name)[indices])
        part.disk_bytes, part.stamp = self.disk_bytes * len(part) // len(self), digest(self.stamp, indices)
        return part

    def paths(self) -> list[Path]:
        return self.shards

    def files(self) -> Iterator[str]:
        return map(str, self.shards)

    def check_files_of(self, indices: np.ndarray) -> None:
        for number in set(self.shard_of[indices].tolist()):
            self._versions[number].check(opening=True)


@dataclass(frozen=True)
class ShardStorage(ImageStorage):
    """Unless `encoding` is "jpeg", nothing is lost to it: images keep their bytes, or become PNG."""

    size: int | None = None
    fit: str = "short"

    @classmethod
    def without_effect(cls, given: Mapping[str, Any]) -> tuple[str, ...]:
        return () if given.get("size") else super().without_effect(given)

    @classmethod
    def for_source(cls, samples: Samples, given: Mapping[str, Any], **preferred: Any) -> Self:
        storage = super().for_source(samples, given)
        return replace(storage, encoding="jpeg") if storage.size and "encoding" not in given else storage

    def reads(self, samples: Samples) -> str:
        return (
            describe(self.size, "jpeg" if self.encoding == "jpeg" else "PNG")
            if self.size
            else "original bytes"
        )

    def image_files(self, samples: Samples, indices: np.ndarray) -> list[tuple[bytes, str]]:
        """Returns each sample's bytes, and the extension that says what they are."""
        files = []
        for index in fetched_in_turn(samples, indices):
            if self.encoding == "jpeg":
                data = self.jpeg(samples, index, plain=False)[0]
            else:
                image, original = self.picture_and_original(samples, index)  # which also finds a bad file
                if not (data := original or b""):
                    image.save(buffer := io.BytesIO(), "PNG", compress_level=1)
                    data = buffer.getvalue()
            check_sample_bytes(len(data), samples.name(index))
            kind = str(open_image(data).format)
            files.append((data, _EXTENSIONS.get(kind, kind.lower())))
        return files


def shards_for(samples: Samples) -> int:
    """Returns how many shards a copy in the cache gets. Libraries that shuffle shards need many."""
    return min(len(samples), max(_LEAST_SHARDS, samples.disk_bytes // _SHARD_BYTES))


def image_files_in_turn(
    samples: Samples, storage: ShardStorage, workers: int
) -> Iterator[tuple[int, bytes, str]]:
    """Yields each row's index in `samples`, its bytes and its extension."""
    order = storage.rows(len(samples))
    tasks = [order[span] for span in spans(len(order), _IMAGES_PER_TASK)]
    results = ordered_map(partial(storage.image_files, samples), tasks, min(workers, len(tasks)))
    with ConversionBar(len(order)) as bar:
        for task, files in zip(tasks, results, strict=True):
            with bar.saving(len(task), sum(len(data) for data, _ in files)):
                yield from ((index, *file) for index, file in zip(task.tolist(), files, strict=True))
