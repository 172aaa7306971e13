"""The files in which `native` keeps where to start decoding in each JPEG. `kernels.jpeg.index` fills them.

`records` only grows, and `slots` is a hash table with the place of each record. Threads, processes and
ranks share both without a lock, since a record proves by its checksum that it is whole and fits its JPEG.
"""

import os
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np

from benchlib.base.cache import cache_dir, growing, has_room, read_note, write_note
from benchlib.base.digest import digest
from benchlib.base.errors import BenchlibError
from benchlib.data.remote.disk_cache import downloads_folder
from benchlib.native.kernels import layout

_VERSION = 2
_MOST_SUMMED_BYTES = 64 << 20  # of slots. An index with more is never searched for stale records
_STALE_BYTES = 1 << 20  # of records that serve no more, beyond as many as those that do


class JpegIndex:
    """The index of one source's JPEGs, in a folder of the cache."""

    def __init__(self, folder: Path, source: str) -> None:
        self._folder = growing(folder.with_suffix(".jpeg-index"), source=source)
        self.files = self._folder / "slots", self._folder / "records"
        with suppress(OSError):
            if self._is_mostly_stale():
                for file in self.files:
                    file.unlink()

    def _is_mostly_stale(self) -> bool:
        slots_bytes, records_bytes = (file.stat().st_size for file in self.files)
        if slots_bytes > _MOST_SUMMED_BYTES:
            return False
        sizes = np.fromfile(self.files[0], np.int64)[1::2] & (1 << layout.SIZE_BITS) - 1
        return records_bytes > 2 * sizes.sum() + _STALE_BYTES

    @classmethod
    def named(cls, name: str, *identity: object, is_remote: bool = False) -> "JpegIndex | None":
        """Returns the index with this name and identity, or None for a cache that cannot be written to."""
        if os.name != "posix":
            return None
        with suppress(BenchlibError, OSError):
            home = downloads_folder() if is_remote else cache_dir("indexes")
            return cls(home / digest(_VERSION, name, *identity), name)
        return None

    def open_for(self, thread: np.ndarray) -> None:
        """Opens the index for a thread's kernel. The files stay open for as long as that array lives."""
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
