"""Brings a loader's files into the page cache, when a timing that should be warm has read the disk."""

import os
import time
from contextlib import suppress

from benchlib.base import progress
from benchlib.base.limits import free_memory
from benchlib.data.local_files import open_bytes
from benchlib.loading.engine import Engine
from benchlib.results.records import WARM_DISK_SHARE, Repeat

_MOST_FILLS = 3  # for one loader, whose pages the system may take back again and again
_LONGEST_FILL_S = 60
_PIECE_BYTES = 1 << 20


class WarmCache:
    """Keeps one loader's files in the page cache. While they are there, it costs nothing."""

    def __init__(self, loader: Engine) -> None:
        self._loader, self._fills_left = loader, _MOST_FILLS

    def filled_after(self, timed: Repeat) -> bool:
        """Reads the loader's files if `timed` waited for the disk. Returns whether to time it again."""
        samples = self._loader.samples
        if not timed.storage_bytes or not self._fills_left or samples.is_remote:
            return False
        stored_bytes = timed.images * samples.disk_bytes / max(1, len(samples))
        if timed.storage_bytes <= WARM_DISK_SHARE * stored_bytes:
            return False
        filled = self._read_files()
        self._fills_left = self._fills_left - 1 if filled else 0
        return filled

    def _read_files(self) -> bool:
        """Returns whether the files were read. They may be unknown, too large or too slow for that."""
        room, deadline = free_memory() / 2, time.monotonic() + _LONGEST_FILL_S
        if self._loader.samples.disk_bytes > room:
            return False
        piece, size = bytearray(_PIECE_BYTES), 0
        for name in self._loader.files():
            with suppress(OSError), open_bytes(name) as file:  # reporting a bad file is the loader's job
                size += os.fstat(file.fileno()).st_size
                if size > room:
                    return False
                while file.readinto(piece):  # type: ignore[attr-defined]
                    progress.heartbeat()
                    if time.monotonic() > deadline:
                        return False
        return size > 0
