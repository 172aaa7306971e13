"""The one view of a dataset that converters, loaders and verification share."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np
from PIL import Image

from benchlib.sources.extents import Blocks, Extents
from benchlib.sources.targets import Targets

ARRAYS = "arrays"  # the format of samples that lie in no file


class Samples(ABC):
    """Labelled images with random access. Instances can be pickled, and used after a fork."""

    format: str  # the name of the format that `path` holds just these samples in
    path: Path
    targets: Targets
    channels: int
    reads: str  # what is stored, as tables show it: "original files", "256-px raw", ...
    disk_bytes: int
    stamp: str  # changes whenever the stored data may have; keys the cache
    record: Mapping[str, Any] = MappingProxyType({})  # what benchlib noted in a file that it wrote
    are_originals: bool = False  # whether they are image files, which a copy resizes by default
    grows: bool = False  # whether a writer is adding samples
    shapes_differ: bool = False  # as far as is known without decoding
    exif: bool = False  # whether `image` turns a picture upright by its EXIF tag
    has_targets: bool = True  # False where `targets` only stands in for them
    skipped: tuple[str, ...] = ()  # files that on_error="skip" left out
    y: str = ""  # in a file: the column that the labels are from
    other_columns: tuple[str, ...] = ()  # and those beside it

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
        """The decoded picture, in mode RGB or L according to `channels`."""

    @abstractmethod
    def encoded(self, index: int) -> bytes | None:
        """The stored bytes of an encoded image. None where pixels are stored."""

    def extents(self) -> Extents | None:
        """Where the samples lie, for compiled code to read."""
        return None

    def blocks(self) -> Blocks | None:
        """What is cheap to read together."""
        return None

    def will_read_blocks(self) -> None:  # noqa: B027 - only a source with a cache of its own cares
        """From now on blocks are read whole, and once each."""

    def name(self, index: int) -> str:
        """What error messages call a sample."""
        return f"sample {index} of {self.path}"

    def key(self, index: int) -> str:
        """What `loader.names` calls it: its file, or its row in a file."""
        return str(index)

    def sample(self, count: int) -> "Samples":
        """At most `count` samples, evenly spread."""
        return Spread(self, count)

    def files(self) -> Iterator[str]:
        """The files that an epoch reads."""
        yield str(self.path)

    def check_unchanged(self) -> None:  # noqa: B027 - an image file is whole in itself, and has its label in its name
        """Raises if what was read so far may not belong to `labels`."""

    def close(self) -> None:  # noqa: B027 - not every format holds a file open
        """Lets go of open files. They open again on the next read."""

    def fingerprint(self) -> str:
        """Identifies the data in results. Unlike `stamp`, it is the same for a copy on another machine."""
        content = [self.encoded(index) or self.image(index).tobytes() for index in spread(len(self), 32)]
        return digest(self.labels, self.classes, self.disk_bytes, *content)


def digest(*parts: object) -> str:
    sha = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            part = part.tobytes()
        sha.update(hashlib.sha256(part if isinstance(part, bytes) else ascii(part).encode()).digest())
    return sha.hexdigest()[:20]


def file_stamp(path: Path) -> str:
    stat = path.stat()
    return digest(str(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)


class Spread(Samples):
    """At most `count` samples, evenly spread over another dataset and in its order."""

    format = "part"  # of a file, which a backend that opens the file itself cannot read

    def __init__(self, whole: Samples, count: int) -> None:
        self._whole, self._indices = whole, spread(len(whole), count)
        for name in ("path", "channels", "reads", "exif", "shapes_differ", "are_originals"):
            setattr(self, name, getattr(whole, name))
        self.targets = whole.targets.take(self._indices)
        self.disk_bytes = whole.disk_bytes * len(self) // len(whole)
        self.stamp = digest(whole.stamp, len(self))

    def image(self, index: int) -> Image.Image:
        return self._whole.image(self._indices[index])

    def encoded(self, index: int) -> bytes | None:
        return self._whole.encoded(self._indices[index])

    def name(self, index: int) -> str:
        return self._whole.name(self._indices[index])

    def check_unchanged(self) -> None:
        self._whole.check_unchanged()

    def close(self) -> None:
        self._whole.close()


def spread(length: int, count: int) -> np.ndarray:
    """At most `count` distinct indices from the first to the last."""
    return np.linspace(0, length - 1, min(count, length)).round().astype(np.int64)
