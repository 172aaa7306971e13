"""Keeps what was fetched on local disk, up to a limit.

Once it is full nothing is replaced: every epoch reads all samples, so no piece is worth more than another.
"""

import hashlib
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from benchlib.base.cache import cache_dir, growing, has_room
from benchlib.base.system import scratch, scratch_name

_BLOCK_BYTES = 4096  # that a file takes at least

_stand_ins: list[Path] = []


def downloads_folder() -> Path:
    """Returns the folder for all that loaders keep of remote sources."""
    return _stand_ins[-1] if _stand_ins else cache_dir("remote")


@contextmanager
def nothing_downloaded() -> Iterator[None]:
    """Loaders that are opened meanwhile start from an empty folder, which is deleted afterwards."""
    with scratch(cache_dir("remote") / "trial") as folder:
        folder.mkdir()
        _stand_ins.append(folder)
        try:
            yield
        finally:
            _stand_ins.pop()


def _name_for(what: object) -> str:
    return hashlib.sha256(ascii(what).encode()).hexdigest()[:20]


def _checksum(piece: object, data: bytes) -> bytes:
    return zlib.crc32(data, zlib.crc32(ascii(piece).encode())).to_bytes(4)


class DiskCache:
    """Processes that read one source share its folder, and its limit."""

    def __init__(self, source: str, most_bytes: float) -> None:
        self.most_bytes, self._damaged = most_bytes, set[Path]()
        self._folder = growing(downloads_folder() / f"{_name_for(source)}.pieces", source=source)

    def _path(self, piece: object) -> Path:
        name = _name_for(piece)
        return self._folder / name[:2] / name

    def has(self, piece: object) -> bool:
        return self._path(piece).exists()

    def get(self, piece: object, size: int) -> bytes | None:
        """Returns None for a piece that is absent or damaged."""
        with suppress(OSError):
            with self._path(piece).open("rb") as file:
                data, checksum = file.read(size), file.read()
            if checksum == _checksum(piece, data):
                return data
            self._damaged.add(self._path(piece))
        return None

    def _reserve(self, size: int) -> bool:
        """Takes room for that many bytes, if there is any.

        `used` has a byte for each block that is taken. Appending to it needs no lock.
        """
        blocks, most = -(-size // _BLOCK_BYTES), self.most_bytes / _BLOCK_BYTES
        with (self._folder / "used").open("ab", buffering=0) as tally:
            if tally.tell() + blocks > most or not has_room(self._folder):
                return False
            tally.write(bytes(blocks))
            return tally.tell() <= most

    def put(self, piece: object, data: bytes) -> None:
        """Keeps a piece. A cache that cannot be written to only costs time."""
        with suppress(OSError):
            path, stored = self._path(piece), b"".join((data, _checksum(piece, data)))
            if path in self._damaged or (not path.exists() and self._reserve(len(stored))):
                self._damaged.discard(path)
                path.parent.mkdir(exist_ok=True)
                (unfinished := scratch_name(path)).write_bytes(stored)
                unfinished.replace(path)
