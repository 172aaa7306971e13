"""The files in which `native` keeps where to start decoding in each JPEG. `kernels.jpeg.index` fills them.

`records` only grows, and `slots` has the offset and size of each sample's record. Threads, processes and
ranks share both without a lock, since a record proves by its checksum that it is whole and fits its JPEG.
"""

import os
import struct
import time
import weakref
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np

from benchlib.base.cache import cache_dir, growing, has_room, read_note, write_note
from benchlib.base.digest import digest
from benchlib.base.errors import BenchlibError
from benchlib.data.remote.disk_cache import downloads_folder
from benchlib.data.samples import Samples
from benchlib.native.kernels import layout

_VERSION = 1
_STALE_BYTES = 1 << 20  # of records that serve no more, beyond as many as those that do
_BUCKET, _TIERS = 8, (1 << 9, 1 << 12, 1 << 15, 1 << 18)  # tags in a bucket, and buckets in each tier
_TAGS, _TAGGED_BYTES = struct.Struct(f"<{_BUCKET}Q"), 1024


class JpegIndex:
    def __init__(self, folder: Path, source: str) -> None:
        self._folder = growing(folder.with_suffix(".jpeg-index"), source=source)
        self.files = self._folder / "slots", self._folder / "records"
        with suppress(OSError):
            in_use = np.fromfile(self.files[0], np.int64)[1::2].sum()
            if self.files[1].stat().st_size > 2 * in_use + _STALE_BYTES:
                for file in self.files:
                    file.unlink()

    @classmethod
    def of(cls, samples: Samples) -> "JpegIndex | None":
        """Returns the index of a source, or None for a cache that cannot be written to."""
        with suppress(BenchlibError, OSError):
            ends = samples.key(0), samples.key(len(samples) - 1)
            home = downloads_folder() if samples.is_remote else cache_dir("indexes")
            name = digest(_VERSION, str(samples.path), samples.x, len(samples), *ends)
            return cls(home / name, str(samples.path))
        return None

    def open_for(self, thread: np.ndarray) -> None:
        """The files stay open for as long as that array lives."""
        with suppress(OSError):
            for field, path, more in zip(
                (layout.RECORDS_FILE, layout.SLOTS_FILE), self.files[::-1], (os.O_APPEND, 0), strict=True
            ):
                thread[field] = file = os.open(path, os.O_RDWR | os.O_CREAT | more, 0o666)
                weakref.finalize(thread, os.close, file)
            thread[layout.TAKES_RECORDS] = has_room(self._folder)

    @property
    def disk_bytes(self) -> int:
        return sum(file.stat().st_size for file in self.existing_files())

    def existing_files(self) -> list[Path]:
        return [file for file in self.files if file.exists()]

    def built_by(self, build: Callable[[], object], stamp: str) -> dict[str, float]:
        """Calls `build`, unless that was done for the source with this stamp. Returns its time and size."""
        note = read_note(self._folder)
        if note.get("stamp") != stamp or not self.existing_files():
            began = time.perf_counter()
            build()
            note |= {"stamp": stamp, "build_s": time.perf_counter() - began}
            write_note(self._folder, note)
        return {"index_s": note["build_s"], "index_bytes": size} if (size := self.disk_bytes) else {}


class IndexByContent(JpegIndex):
    """An index of JPEGs that have no number, such as those that a user's own code opens.

    A third file, `tags`, is a hash table whose places are the slots. It has tiers of growing size, and a
    JPEG takes the first that has room in its bucket. So a few photos make only small files.
    """

    def __init__(self, folder: Path, source: str) -> None:
        super().__init__(folder, source)
        self._tags = os.open(self._folder / "tags", os.O_RDWR | os.O_CREAT, 0o666)
        weakref.finalize(self, os.close, self._tags)

    @classmethod
    def named(cls, name: str, *identity: object) -> "IndexByContent | None":
        """Returns the index with this name and identity, or None for a cache that cannot be written to."""
        if os.name != "posix":
            return None
        with suppress(BenchlibError, OSError):
            return cls(cache_dir("indexes") / digest(_VERSION, name, *identity), name)
        return None

    def slot_of(self, jpeg: bytes) -> int | None:
        """Returns the JPEG's slot, or None if there is no room for it."""
        middle = len(jpeg) // 2
        checksum = zlib.crc32(jpeg[middle : middle + _TAGGED_BYTES])
        tag, first_bucket = len(jpeg) << 32 | checksum, 0
        with suppress(OSError):
            for buckets in _TIERS:
                first = _BUCKET * (first_bucket + checksum % buckets)
                tags = _TAGS.unpack(os.pread(self._tags, _TAGS.size, 8 * first).ljust(_TAGS.size, b"\0"))
                if tag in tags:
                    return first + tags.index(tag)
                if 0 in tags:
                    slot = first + tags.index(0)
                    os.pwrite(self._tags, tag.to_bytes(8, "little"), 8 * slot)
                    return slot
                first_bucket += buckets
        return None
