"""Opens a source's files, and notices that one is no longer the one that was opened."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from benchlib.base.errors import BenchlibError
from benchlib.base.progress import heartbeat


def open_bytes(path: Any, **if_remote: bool) -> BinaryIO:
    """Opens a local or remote file.

    Every file of a source is opened here, unless by a library's own compiled reader.
    """
    return open(path, "rb") if isinstance(path, str | os.PathLike) else path.open("rb", **if_remote)


def read_at(file: BinaryIO, start: int, size: int) -> bytes:
    """Reads a part of a file, from any thread. It is shorter where the file ends."""
    if hasattr(file, "read_at"):  # it is remote
        return file.read_at(start, size)
    if hasattr(os, "pread"):
        return os.pread(file.fileno(), size, start)
    file.seek(start)  # on Windows, no open file is shared between threads
    return file.read(size)


def download(path: Any, dest: Path) -> None:
    with open_bytes(path, in_order=True, keep=False) as data, dest.open("wb") as file:
        while part := data.read(1 << 22):
            file.write(part)
            heartbeat()


class _Version(NamedTuple):
    inode: int
    size: int
    modified_ns: int


def _version(path: Path) -> _Version | None:
    try:
        stat = path.stat()
    except OSError:
        return None
    return _Version(stat.st_ino, stat.st_size, stat.st_mtime_ns)


def changed(path: object, how: str = "changed") -> BenchlibError:
    return BenchlibError(
        f"{path} was {how} after it was opened, so its labels and data may no longer match. Load it again."
    )


class FileVersions:
    """A file as it was when its labels and offsets were read, and the files that it refers to."""

    def __init__(self, path: Path, *, grows: bool = False) -> None:
        self._path, self._grows, self._first = path, grows, _version(path)
        self._linked: dict[Path, _Version | None] = {}

    def watch(self, files: Iterable[Path]) -> None:
        self._linked = {path: _version(path) for path in files if path != self._path} | self._linked

    def check(self, *, opening: bool = False) -> None:
        """Raises if a file has changed. Call it after reading, and with `opening` after opening by name.

        A reader that has the file open keeps to it, so it comes to no harm if the name goes to another.
        """
        first, now = self._first, _version(self._path)
        if first is None or now is None or now.inode != first.inode:
            if opening and now != first:
                raise changed(self._path, "replaced or deleted")
        elif now.size < first.size or (now != first and not self._grows):
            raise changed(self._path, "cut short" if now.size < first.size else "changed")
        for path, version in self._linked.items():  # HDF5 opens these by name whenever it likes
            if _version(path) != version:
                raise changed(path)
