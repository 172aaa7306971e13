"""Samples that are each an image file."""

import os
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from PIL import Image

from benchlib.base.digest import digest
from benchlib.base.errors import BadImage
from benchlib.data.extents import Extents
from benchlib.data.limits import MOST_SAMPLE_BYTES, check_sample_bytes
from benchlib.data.local_files import changed, open_bytes
from benchlib.data.remote.path import ByteRange, is_remote
from benchlib.data.samples import Samples
from benchlib.data.targets import Targets


class ImageFiles(Samples):
    """Image files under `path`. Names are packed in arrays, so forked workers share rather than copy them."""

    format = "files"
    reads = "original files"
    are_originals = True

    def __init__(
        self,
        path: Path,
        names: Iterable[str],
        *,
        exif: bool = True,
        channels: int = 3,
        bits: int | None = None,
    ) -> None:
        """Lists the files.

        `names` are those of the files below `path`. They have no labels until `with_targets`.
        """
        self.path, self.exif, self.channels, self.bits = path, exif, channels, bits
        packed, ends = bytearray(), array("q", [0])
        for name in names:
            packed += os.fsencode(name)
            ends.append(len(packed))
        self.names, self.name_ends = bytes(packed), np.array(ends)
        self.targets = Targets.unlabelled(len(ends) - 1)

    @classmethod
    def named(cls, path: Path, names: Sequence[str], targets: Targets, **options: Any) -> Self:
        """Returns the files of those names, which may also be absolute."""
        if f"\0{path.anchor}" in (text := "\0".join(["", *names, ""])) and not is_remote(path):
            path, below = (
                Path(path.anchor),
                [os.path.join(path, name).removeprefix(path.anchor) for name in names],
            )
            text = "\0".join(["", *below, ""])
        files, packed = cls(path, (), **options), os.fsencode(text)
        files.name_ends = np.flatnonzero(np.frombuffer(packed, np.uint8) == 0) - np.arange(len(names) + 1)
        files.names, files.targets = packed.replace(b"\0", b""), targets
        return files

    @cached_property
    def _stats(self) -> tuple[int, np.ndarray, str]:
        """The files' sizes and dates. They are found only when needed, since a million take many seconds."""
        stats = array("q")
        for file in map(self.file, range(len(self))):
            try:
                stat = file.stat() if self.is_remote else os.stat(file)
                stats.extend((stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
            except OSError:  # a dangling link stays in, to be named or skipped like any unreadable file
                stats.extend((0, 0, 0))
        stamp = digest(str(self.path), self.names, stats.tobytes(), self.targets.stamp, self.exif, self.bits)
        return sum(stats[::3]), np.array(stats[::3]) + np.array(stats[1::3]), stamp

    @property
    def disk_bytes(self) -> int:  # type: ignore[override]
        return self._stats[0]

    @property
    def stamp(self) -> str:  # type: ignore[override]
        return self._stats[2]

    def chosen_rows(self) -> Any:
        return self.names

    def relative_name(self, index: int) -> str:
        return os.fsdecode(self.names[self.name_ends[index] : self.name_ends[index + 1]])

    def file(self, index: int) -> Any:
        """Returns a sample's file, for `open_bytes`.

        A local one is text, which is quicker to make than a Path.
        """
        name = self.relative_name(index)
        return self.path / name if self.is_remote else os.path.join(self.path, name)

    def name(self, index: int) -> str:
        return str(self.file(index))

    key = name

    def lasting_name(self, index: int) -> str:
        return self.relative_name(index).split("/", self.folders_above_classes or 0)[-1]

    def _restamp(self) -> None:
        vars(self).pop("_stats", None)

    def files(self) -> Iterator[str]:
        return map(self.name, range(len(self)))

    def encoded(self, index: int) -> bytes:
        try:
            if self.is_remote:
                check_sample_bytes(self.file(index).stat().st_size, self.name(index))
                return self.file(index).read_bytes()
            with open_bytes(self.name(index)) as file:
                check_sample_bytes(os.fstat(file.fileno()).st_size, self.name(index))
                return file.read()
        except OSError as error:
            raise BadImage(
                f"Cannot read {self.name(index)}: {error.strerror}. Restore or remove it."
            ) from error

    def image(self, index: int) -> Image.Image:
        return self.decoded(index, self.encoded(index))

    def byte_ranges(self, index: int) -> list[ByteRange]:
        return [(self.file(index), 0, MOST_SAMPLE_BYTES)]

    def extents(self) -> Extents:
        if self.is_remote:
            return Extents.nowhere(len(self))
        names = np.frombuffer(self.names, np.uint8)
        return Extents(self.name_ends[:-1], np.diff(self.name_ends), memory=names, folder=self.path)

    def check_as_scanned(self, indices: np.ndarray) -> None:
        """Raises if one of those files has changed, for a decoder that may get only checked files."""
        for index in indices.tolist():
            with suppress(OSError):  # the reader will name it
                stat = os.stat(self.name(index))
                if stat.st_size + stat.st_mtime_ns != self._stats[1][index]:
                    raise changed(self.name(index))

    def take(self, indices: np.ndarray) -> Self:
        part, starts, stops = self._copy_for(indices), self.name_ends[indices], self.name_ends[indices + 1]
        part.names = b"".join(self.names[a:b] for a, b in zip(starts.tolist(), stops.tolist(), strict=True))
        part.name_ends = np.append(0, np.cumsum(stops - starts))
        part._restamp()
        return part

    def only(self, kept: np.ndarray) -> Self:
        return self.take(np.flatnonzero(kept))
