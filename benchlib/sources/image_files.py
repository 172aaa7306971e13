"""Samples that are each an image file."""

import os
from array import array
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image

from benchlib.sources.decode import BadImage, decode
from benchlib.sources.extents import Extents
from benchlib.sources.local_files import changed, open_bytes
from benchlib.sources.samples import Samples, digest, spread
from benchlib.sources.targets import Targets


class ImageFiles(Samples):
    """Image files under `path`. Names are packed in arrays, so forked workers share rather than copy them."""

    format = "files"
    reads = "original files"
    are_originals = True

    def __init__(
        self,
        path: Path,
        files: Iterable[tuple[str, int]],
        classes: list[str],
        *,
        exif: bool = True,
        channels: int = 3,
    ) -> None:
        """`files` gives each file's name below `path`, and its label."""
        self.path, self.exif, self.channels = path, exif, channels
        names, ends, labels, stats = bytearray(), array("q", [0]), array("q"), array("q")
        for name, label in files:
            names += os.fsencode(name)
            ends.append(len(names))
            labels.append(label)
            try:
                stat = os.stat(os.path.join(path, name))
                stats.extend((stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
            except OSError:  # a dangling link stays in, to be named or skipped like any unreadable file
                stats.extend((0, 0, 0))
        self.names, self.name_ends = bytes(names), np.array(ends)
        self.targets = Targets.of_classes(labels, classes)
        self.disk_bytes = sum(stats[::3])
        self._versions = np.array(stats[::3]) + np.array(stats[1::3])
        # Copies of TIFFs from version 0.1.0 may hold misread pixels, and must not be found in the cache.
        rules = ["TIFF rules 2"] * (b".tif" in self.names.lower())
        self.stamp = digest(str(path), self.names, self.labels, stats.tobytes(), classes, exif, *rules)

    def relative_name(self, index: int) -> str:
        return os.fsdecode(self.names[self.name_ends[index] : self.name_ends[index + 1]])

    def name(self, index: int) -> str:
        return os.path.join(self.path, self.relative_name(index))

    key = name

    def files(self) -> Iterator[str]:
        return map(self.name, range(len(self)))

    def encoded(self, index: int) -> bytes:
        try:
            with open_bytes(self.name(index)) as file:
                return file.read()
        except OSError as error:
            raise BadImage(
                f"Cannot read {self.name(index)}: {error.strerror}. Restore or remove it."
            ) from error

    def image(self, index: int) -> Image.Image:
        return decode(self.encoded(index), self.name(index), exif=self.exif, channels=self.channels)

    def extents(self) -> Extents:
        names = np.frombuffer(self.names, np.uint8)
        return Extents(self.name_ends[:-1], np.diff(self.name_ends), memory=names, folder=self.path)

    def check_as_scanned(self, indices: np.ndarray) -> None:
        """For a decoder that must be given only files that were checked."""
        for index in indices.tolist():
            with suppress(OSError):  # the reader will name it
                stat = os.stat(self.name(index))
                if stat.st_size + stat.st_mtime_ns != self._versions[index]:
                    raise changed(self.name(index))

    def _only(self, indices: Iterable[int]) -> "ImageFiles":
        kept = ((self.relative_name(index), int(self.labels[index])) for index in indices)
        return ImageFiles(self.path, kept, self.classes, exif=self.exif, channels=self.channels)

    def sample(self, count: int) -> "ImageFiles":
        return self._only(spread(len(self), count).tolist())

    def without(self, bad: Iterable[int]) -> "ImageFiles":
        gone = set(bad)
        rest = self._only(index for index in range(len(self)) if index not in gone)
        rest.skipped = tuple(self.name(index) for index in sorted(gone))
        return rest
