"""The one view of a dataset that converters, loaders and verification share."""

import copy
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import Any, Self

import numpy as np
from PIL import Image

from benchlib.base.digest import digest
from benchlib.base.errors import BenchlibError
from benchlib.data.decoding.decode import decode, to_array
from benchlib.data.extents import Blocks, Extents
from benchlib.data.packing import Packing
from benchlib.data.precision import fits_float32, too_large
from benchlib.data.remote.disk_cache import DiskCache
from benchlib.data.remote.path import ByteRange, is_remote
from benchlib.data.targets import Targets
from benchlib.order.spread import spread_over_landmarks

ARRAYS = "arrays"  # the format of samples that lie in no file


class Samples(ABC):
    """Labelled images with random access. Instances can be pickled, and used after a fork.

    A format needs only `image` and `encoded`. With `extents`, `blocks` and `byte_ranges` it gets read faster.
    """

    format: str  # the name of the format that `path` holds just these samples in
    path: Path
    targets: Targets
    channels: int
    reads: str  # what is stored, as tables show it: "original files", "256-px raw", ...
    disk_bytes: int
    stamp: str  # changes whenever the stored data may have; keys the cache
    record: Mapping[str, Any] = MappingProxyType({})  # what benchlib noted in a file that it wrote
    are_originals: bool = False  # whether they are image files, which a copy resizes by default
    are_features: bool = False  # whether each is a row of numbers, which `array` gives one pixel high
    grows: bool = False  # whether a writer is adding samples
    shapes_differ: bool = False  # as far as is known without decoding
    exif: bool = False  # whether `image` turns a picture upright by its EXIF tag
    bits: int | None = None  # of a 16-bit image that are in use
    has_targets: bool = True  # False where `targets` only stands in for them
    skipped: tuple[str, ...] = ()  # files that on_error="skip" left out
    x: str = ""  # in a file: the column that the images are from
    y: str = ""  # and the labels
    dtype: np.dtype = np.dtype(np.uint8)  # of the stored values
    attributes: Mapping[str, Any] = {}  # netCDF's, which say what the stored values stand for
    groups: np.ndarray | None = None  # text for each sample, where `group` asks for it
    wanted_columns: Mapping[str, np.ndarray] = {}  # those of `columns=`, with a cell for each sample
    used: np.ndarray | None = None  # a boolean for each sample, where `only` cannot take the others out
    given: "GivenRows | None" = None  # where `only` has taken some out
    split: str = "train"  # that these samples are, or "all"
    splits: tuple[str, ...] = ()  # that their source has
    stored_hashes: np.ndarray | None = None  # in a copy: `name_hashes` of its source
    folders_above_classes: int | None = None  # where folders are the classes

    @property
    def are_pictures(self) -> bool:
        """Whether the samples are 8-bit pictures. Others are arrays, and have `array` but no `image`."""
        return self.dtype == np.uint8 and self.channels in (1, 3) and not self.are_features

    @property
    def labels(self) -> np.ndarray:
        return self.targets.values

    @property
    def classes(self) -> list[str]:
        return self.targets.classes

    def __len__(self) -> int:
        return len(self.labels)

    @abstractmethod
    def image(self, index: int) -> Image.Image:
        """Returns the decoded picture, in mode RGB or L according to `channels`."""

    @abstractmethod
    def encoded(self, index: int) -> bytes | None:
        """Returns the stored bytes of an encoded image. None where pixels are stored."""

    def decoded(self, index: int, data: bytes) -> Image.Image:
        """Returns `image`, from bytes that have been read."""
        return decode(data, self.name(index), exif=self.exif, channels=self.channels, bits=self.bits)

    def array(self, index: int) -> np.ndarray:
        """Returns the stored values as (H, W, C)."""
        return to_array(self.image(index))

    def as_floats(self, stored: np.ndarray) -> np.ndarray:
        """Returns what stored values stand for, as float32."""
        values = Packing.of(self.attributes, self.dtype).unpack(stored)
        if not fits_float32(values.dtype) and (problem := too_large(values)):
            raise BenchlibError(f"{self.path} has {problem}. Rescale its values.")
        return values.astype(np.float32, copy=False)

    def item(self, index: int) -> Any:
        """Returns what a transform gets: the picture, or float32 (H, W, C)."""
        return self.image(index) if self.are_pictures else self.as_floats(self.array(index))

    def item_and_bytes(self, index: int) -> tuple[Any, bytes | None]:
        """Returns `item` and `encoded`, from one read."""
        data = self.encoded(index)
        return self.decoded(index, data) if data else self.item(index), data

    def extents(self) -> Extents | None:
        """Returns where the samples lie, for compiled code to read."""
        return None

    def blocks(self) -> Blocks | None:
        """Returns what is cheap to read together."""
        return None

    @property
    def is_remote(self) -> bool:
        return is_remote(self.path)

    def paths(self) -> Sequence[Any]:
        """Returns the paths that the samples lie in, or below."""
        return [self.path]

    def chosen_rows(self) -> Any:
        """Returns what tells two tables in memory apart, whose `paths` are the same."""
        return b""

    def keep_on_disk(self, cache: DiskCache) -> None:
        """Keeps in that cache whatever a remote source fetches from now on."""
        for path, _, _ in self.byte_ranges(0):
            path.check_has_version("a copy on disk could go stale")
        for path in self.paths():
            path.bucket.disk_cache = cache

    def byte_ranges(self, index: int) -> list[ByteRange]:
        """Returns what reading a sample of a remote source fetches, if that is known beforehand."""
        return []

    def will_read_blocks(self) -> None:  # noqa: B027 - only a source with a cache of its own cares
        """Hears that blocks are read whole from now on, and once each."""

    def name(self, index: int) -> str:
        """Returns what error messages call a sample."""
        return f"sample {index} of {self.path}"

    def key(self, index: int) -> str:
        """Returns what `loader.names` calls a sample: its file, or its row in a file."""
        return str(index)

    def lasting_name(self, index: int) -> str:
        """Stays the same when the dataset moves or grows."""
        return self.key(index)

    def name_hashes(self) -> np.ndarray:
        """Returns the numbers that decide each sample's side under `val_fraction`."""
        if self.stored_hashes is not None:
            return self.stored_hashes
        return name_hashes(map(self.lasting_name, range(len(self))))

    def row_in_source(self, index: int) -> int:
        return index

    def with_targets(self, targets: Targets, y: str) -> Self:
        """Returns these samples with their labels, which come from the column `y`."""
        labelled = copy.copy(self)
        labelled.targets, labelled.y = targets, y
        labelled._restamp()
        return labelled

    def _restamp(self) -> None:
        self.stamp = digest(self.stamp, self.targets.stamp)

    def take(self, indices: np.ndarray) -> "Samples":
        """Returns those samples alone."""
        return Part(self, indices)

    def sample(self, count: int) -> "Samples":
        """Returns at most `count` samples, evenly spread."""
        return self.take(spread_over_landmarks(len(self), count))

    def only(self, kept: np.ndarray) -> Self:
        """Returns the same source, of which loaders give just the samples whose boolean is true."""
        rest = copy.copy(self)
        rest.used = kept if self.used is None else kept & self.used
        return rest

    def in_use(self) -> "Samples":
        return self if self.used is None else self.take(np.flatnonzero(self.used))

    def _copy_for(self, indices: np.ndarray) -> Self:
        """Returns a copy with those samples' targets, for a `take` that keeps the format."""
        part = copy.copy(self)
        part.targets, part.given = self.targets.take(indices), None
        part.groups = None if self.groups is None else self.groups[indices]
        part.wanted_columns = {name: cells[indices] for name, cells in self.wanted_columns.items()}
        part.stored_hashes = None if self.stored_hashes is None else self.stored_hashes[indices]
        return part

    def files(self) -> Iterator[str]:
        """Yields the files that an epoch reads."""
        yield str(self.path)

    def check_unchanged(self) -> None:  # noqa: B027 - an image file is whole in itself, and has its label in its name
        """Raises if what was read so far may not belong to `labels`."""

    def check_files_of(self, indices: np.ndarray) -> None:  # noqa: B027 - for a source of too many to check all
        """Raises as `check_unchanged` does, for the files that hold these samples."""

    def close(self) -> None:  # noqa: B027 - not every format holds a file open
        """Lets go of open files. They open again on the next read."""


@dataclass(frozen=True)
class GivenRows:
    """Where some samples stand among all that the user gave. `subset` and `with_index` count in those."""

    whole: Samples
    rows: np.ndarray


def name_hashes(names: Iterable[object]) -> np.ndarray:
    """Returns the first 32 bits of each name's SHA-256, which decide its side under `val_fraction`."""
    encoded = (str(name).encode(errors="surrogateescape") for name in names)
    return np.frombuffer(b"".join(hashlib.sha256(name).digest()[:4] for name in encoded), ">u4")


def file_stamp(path: Path) -> str:
    stat = path.stat()
    return digest(str(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)


class Part(Samples):
    """Some samples of another dataset."""

    format = "part"  # of a file, which a backend that opens the file itself cannot read

    def __init__(self, whole: Samples, indices: np.ndarray) -> None:
        self._whole, self._indices = whole, indices
        for name in (
            "path",
            "channels",
            "reads",
            "exif",
            "bits",
            "shapes_differ",
            "are_originals",
            "are_features",
            "dtype",
            "attributes",
            "skipped",
            "split",
        ):
            setattr(self, name, getattr(whole, name))
        self.targets = whole.targets.take(indices)
        self.wanted_columns = {name: cells[indices] for name, cells in whole.wanted_columns.items()}
        self.used = None if whole.used is None or whole.used[indices].all() else whole.used[indices]
        self.disk_bytes = whole.disk_bytes * len(self) // len(whole)
        self.stamp = digest(whole.stamp, indices)

    @property
    def are_pictures(self) -> bool:
        return self._whole.are_pictures

    def image(self, index: int) -> Image.Image:
        return self._whole.image(self._indices[index])

    def array(self, index: int) -> np.ndarray:
        return self._whole.array(self._indices[index])

    def encoded(self, index: int) -> bytes | None:
        return self._whole.encoded(self._indices[index])

    def byte_ranges(self, index: int) -> list[ByteRange]:
        return self._whole.byte_ranges(int(self._indices[index]))

    def name(self, index: int) -> str:
        return self._whole.name(self._indices[index])

    def key(self, index: int) -> str:
        return self._whole.key(self._indices[index])

    def name_hashes(self) -> np.ndarray:
        stored = self._whole.stored_hashes
        return (
            name_hashes(map(self._whole.lasting_name, self._indices.tolist()))
            if stored is None
            else stored[self._indices]
        )

    def row_in_source(self, index: int) -> int:
        return self._whole.row_in_source(int(self._indices[index]))

    def files(self) -> Iterator[str]:
        return self._whole.files()

    def check_unchanged(self) -> None:
        self._whole.check_unchanged()

    def check_files_of(self, indices: np.ndarray) -> None:
        self._whole.check_files_of(self._indices[indices])

    def close(self) -> None:
        self._whole.close()
