"""A place in a bucket, with as much of `pathlib.Path` as the readers of formats use."""

import errno
import hashlib
import io
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import total_ordering
from pathlib import PurePosixPath
from typing import IO, Any, NamedTuple, Self

from benchlib.base.errors import BenchlibError
from benchlib.data.remote.address import as_key
from benchlib.data.remote.bucket import Bucket, Piece
from benchlib.data.remote.file import RemoteFile


class _Stat(NamedTuple):
    st_size: int
    st_mtime_ns: int  # stands for the object's version
    st_ctime_ns: int = 0
    st_ino: int = 0


@total_ordering
class RemotePath:
    """Its text is its URL, without credentials. It answers from the bucket's listing, as first seen."""

    def __init__(self, bucket: Bucket, key: str) -> None:
        self.bucket, self.key = bucket, key
        self.anchor, self.name = str(bucket.address), posixpath.basename(key) or bucket.address.host
        self.stem, self.suffix = posixpath.splitext(self.name) if key else (self.name, "")

    def __str__(self) -> str:
        return self.bucket.address.shown(self.key)

    def __repr__(self) -> str:
        return repr(str(self))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RemotePath) and str(self) == str(other)

    def __lt__(self, other: Self) -> bool:
        return str(self) < str(other)

    def __hash__(self) -> int:
        return hash(str(self))

    def __truediv__(self, name: str) -> "RemotePath":
        parts = self.key.split("/")
        if name.startswith(self.anchor):
            parts, name = [], as_key(name.removeprefix(self.anchor))
        for part in name.split("/"):
            parts = parts[:-1] if part == ".." else [*parts, part]
        return RemotePath(self.bucket, "/".join(part for part in parts if part not in ("", ".")))

    @property
    def parent(self) -> "RemotePath":
        return RemotePath(self.bucket, posixpath.dirname(self.key))

    @property
    def parents(self) -> list["RemotePath"]:
        return [self.parent, *self.parent.parents] if self.key else []

    def resolve(self) -> Self:
        return self

    def relative_to(self, other: "RemotePath") -> PurePosixPath:
        return PurePosixPath(self.key).relative_to(other.key)

    def is_file(self) -> bool:
        return self.bucket.listed(self.key) is not None

    def is_dir(self) -> bool:
        return self.bucket.is_folder(self.key)

    def exists(self) -> bool:
        return self.is_file() or self.is_dir()

    def iterdir(self) -> Iterator["RemotePath"]:
        prefix = f"{self.key}/" * bool(self.key)
        return (RemotePath(self.bucket, prefix + name) for name in sorted(self.bucket.names_in(self.key)))

    def list_all(self) -> None:
        """Lists every folder below it now, which takes far fewer requests than one at a time."""
        self.bucket.names_in(self.key, deep=True)

    def _files_below(self) -> Iterator["RemotePath"]:
        for entry in self.iterdir():
            if not entry.name.startswith("."):
                yield from entry._files_below() if entry.is_dir() else [entry]

    def matches(self) -> list["RemotePath"]:
        """Returns the files that this path stands for, as a pattern."""
        from fsspec.utils import glob_translate

        folder = next((path for path in self.parents if not re.search(r"[*?[]", path.key)), self)
        if is_deep := folder != self.parent or "**" in self.name:
            folder.list_all()
        wanted, files = (
            re.compile(glob_translate(self.key)),
            folder._files_below() if is_deep else folder.iterdir(),
        )
        return [file for file in files if wanted.match(file.key) and not file.name.startswith(".")]

    def stat(self) -> _Stat:
        if (listed := self.bucket.listed(self.key)) is None:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self))
        return _Stat(
            listed.size, int.from_bytes(hashlib.sha256(self.bucket.version(self.key).encode()).digest()[:7])
        )

    def check_has_version(self, needed_for: str) -> None:
        """Refuses an object whose changes could not be noticed."""
        listed = self.bucket.listed(self.key)
        if listed and not listed.version and not self.bucket.address.is_immutable:
            raise BenchlibError(
                f"The server gives {self} no ETag and no date, so {needed_for}. Download it, or if it never "
                "changes, give storage_options={'immutable': True}."
            )

    def piece(self, start: int = 0, size: int | None = None) -> Piece:
        whole = (self.bucket.listed(self.key) or self.stat())[0]
        return Piece(self.key, int(start), whole if size is None else min(int(start) + int(size), whole))

    def read_bytes(self) -> bytes:
        return self.bucket.read(self.piece())

    def open(
        self, mode: str = "r", encoding: str | None = None, in_order: bool = False, keep: bool = True
    ) -> IO[Any]:
        file: Any = RemoteFile(self.bucket, self.key, self.stat().st_size, in_order or "b" not in mode, keep)
        return file if "b" in mode else io.TextIOWrapper(io.BufferedReader(file), encoding)


ByteRange = tuple[Any, int, int | None]  # a path, a start, and a size unless it is all the rest


def is_remote(path: object) -> bool:
    return isinstance(path, RemotePath)


def look_up_together(paths: Sequence[Any]) -> None:
    """Asks for the sizes and versions of all remote paths among these, and not for one after another."""
    keys = defaultdict[Bucket, list[str]](list)
    for path in filter(is_remote, paths):
        keys[path.bucket].append(path.key)
    for bucket, own in keys.items():
        bucket.look_up_all(own)


@contextmanager
def fetching(ranges: Iterable[ByteRange]) -> Iterator[None]:
    """Asks for all of them at once, so that reading each within the block waits for no request of its own."""
    pieces = defaultdict[Bucket, list[Piece]](list)
    for path, start, size in ranges:
        pieces[path.bucket].append(path.piece(start, size))
    try:
        for bucket, own in pieces.items():
            bucket.expect(own)
        yield
    finally:
        for bucket, own in pieces.items():
            bucket.forget(own)
