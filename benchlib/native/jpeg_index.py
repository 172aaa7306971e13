"""The files in which `native` keeps where to start decoding in each JPEG. `kernels.jpeg.index` fills them.

`records` only grows, and `slots` has the offset and size of each sample's record. Threads, processes and
ranks share both without a lock, since a record proves by its checksum that it is whole and fits its JPEG.
"""

import os
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from benchlib.base.cache import cache_dir, growing, has_room, read_note, write_note
from benchlib.base.errors import BenchlibError
from benchlib.data.remote.disk_cache import downloads_folder
from benchlib.data.samples import Samples, digest
from benchlib.native.kernels import layout

_VERSION = 1
_STALE_BYTES = 1 << 20  # of records that serve no more, beyond as many as those that do


class JpegIndex:
    def __init__(self, samples: Samples) -> None:
        ends = samples.key(0), samples.key(len(samples) - 1)
        home = downloads_folder() if samples.is_remote else cache_dir("indexes")
        name = digest(_VERSION, str(samples.path), samples.x, len(samples), *ends)
        self._folder = growing(home / f"{name}.jpeg-index", source=str(samples.path))
        self.files = self._folder / "slots", self._folder / "records"
        with suppress(OSError):
            in_use = np.fromfile(self.files[0], np.int64)[1::2].sum()
            if self.files[1].stat().st_size > 2 * in_use + _STALE_BYTES:
                for file in self.files:
                    file.unlink()

    @classmethod
    def of(cls, samples: Samples) -> "JpegIndex | None":
        """A cache that cannot be written to only costs time."""
        with suppress(BenchlibError, OSError):
            return cls(samples)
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

    def seconds_to_build(self, stamp: str) -> Any:
        """As it was measured for the source with that stamp, or None."""
        note = read_note(self._folder)
        return note.get("build_s") if note.get("stamp") == stamp and self.existing_files() else None

    def was_built(self, stamp: str, seconds: float) -> None:
        write_note(self._folder, read_note(self._folder) | {"stamp": stamp, "build_s": seconds})
