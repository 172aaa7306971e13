"""A bucket as it was first listed, and reads of its objects that are started ahead of their use."""

import os
import posixpath
import secrets
from collections.abc import Coroutine, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, Future, wait
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from benchlib.base.parallel import never_collect
from benchlib.base.progress import heartbeat
from benchlib.base.stopping import result_of
from benchlib.data.remote.address import Address
from benchlib.data.remote.client import Client, Refused, not_there
from benchlib.data.remote.disk_cache import DiskCache
from benchlib.data.remote.transport import Listed

Result = TypeVar("Result")

_FEW_KEYS = 32  # that are quicker to look up than their folder is to list
MOST_GAP_BYTES = 64 << 10  # between neighbours that one request fetches
_MOST_MERGED_BYTES = 8 << 20


class Piece(NamedTuple):
    key: str
    start: int
    stop: int


class _Connection(NamedTuple):
    """Of one process."""

    client: Client
    coming: dict[Piece, tuple[Future[bytes], int]]  # each one's request, and where that starts


def merged(pieces: Iterable[Piece]) -> Iterator[tuple[Piece, list[Piece]]]:
    """Yields each request, and the pieces that it holds."""
    whole, held = None, []
    for piece in sorted(pieces):
        if (
            whole
            and piece.key == whole.key
            and piece.start - whole.stop <= MOST_GAP_BYTES
            and piece.stop - whole.start <= _MOST_MERGED_BYTES
        ):
            whole = whole._replace(stop=max(whole.stop, piece.stop))
            held.append(piece)
        else:
            yield from [(whole, held)] if whole else ()
            whole, held = piece, [piece]
    yield from [(whole, held)] if whole else ()


class Bucket:
    """A bucket's listed objects, and reads of them. Each is listed once, and held to that version."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self.disk_cache: DiskCache | None = None
        self._objects: dict[str, Listed] = {}
        self._names: dict[str, set[str]] = {}  # in each folder that has been listed
        self._folders, self._absent = {""}, set[str]()
        self._opening = "" if address.is_immutable else secrets.token_hex(8)
        self._connections: dict[int, _Connection] = {}  # by process id

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_connections": {}}

    @property
    def _client(self) -> Client:
        if (pid := os.getpid()) not in self._connections:
            never_collect([own for other, own in [*self._connections.items()] if other != pid] or None)
            self._connections.setdefault(pid, _Connection(Client(self.address), {}))  # threads may race
        return self._connections[pid].client

    @property
    def _coming(self) -> dict[Piece, tuple[Future[bytes], int]]:
        own = self._connections.get(os.getpid())
        return own.coming if own else {}

    def _answer(self, request: Coroutine[Any, Any, Result]) -> Result:
        future = self._client.start(request)
        try:
            while not wait([future], 1).done:
                heartbeat()
            return future.result()
        finally:
            future.cancel()

    def names_in(self, folder: str, deep: bool = False) -> set[str]:
        """Returns the names in a folder. With `deep`, all below it are listed too, in fewer requests."""
        if folder not in self._names or (deep and not self._knows_all_below(folder)):
            try:
                found = self._answer(self._client.listing(folder, deep))
            except FileNotFoundError:  # a web server may serve the files of a folder that it does not list
                parent, name = posixpath.split(folder)
                if self.address.is_web and name in self._names.get(parent, ()):
                    raise not_there(self.address, folder) from None
                return set()
            self._names.setdefault(folder, set())
            for key, listed in found.items():
                if listed is None:
                    self._folders.add(key)
                    self._names.setdefault(key, set()) if deep else None
                else:
                    self._objects.setdefault(key, listed)
                while key != folder:
                    key, name = posixpath.split(key)
                    self._folders.add(key)
                    self._names.setdefault(key, set()).add(name)
        return self._names[folder]

    def _knows_all_below(self, folder: str) -> bool:
        below = (posixpath.join(folder, name) for name in self._names[folder])
        return all(key in self._names and self._knows_all_below(key) for key in below if key in self._folders)

    def _is_unknown(self, key: str) -> bool:
        return not (key in self._objects or key in self._folders or posixpath.dirname(key) in self._names)

    def _note(self, found: Mapping[str, Listed | None]) -> None:
        self._objects |= {key: listed for key, listed in found.items() if listed}
        self._folders |= {key for key, listed in found.items() if not listed}

    def _look_up(self, key: str) -> None:
        if self._is_unknown(key) and key not in self._absent:
            with suppress(FileNotFoundError):
                self._note({key: self._answer(self._client.look_up(key))})

    def look_up_all(self, keys: Sequence[str], may_be_refused: bool = False) -> None:
        """Looks up many objects at once. With `may_be_refused`, one that is refused counts as absent."""
        if len(keys) > _FEW_KEYS and not self.address.is_web:  # whose listing looks up each file too
            for folder in {*map(posixpath.dirname, filter(self._is_unknown, keys))}:
                with suppress(Refused):
                    self.names_in(folder)
        if unknown := [key for key in keys if self._is_unknown(key) and key not in self._absent]:
            self._note(found := self._answer(self._client.look_up_all(unknown)))
            self._absent |= set(unknown) - found.keys() if may_be_refused else set()

    def listed(self, key: str) -> Listed | None:
        self._look_up(key)
        return self._objects.get(key)

    def version(self, key: str) -> str:
        """Returns what caches know a listed object by. One without a version is new at each opening."""
        return self._objects[key].version or self._opening

    def is_folder(self, key: str) -> bool:
        self._look_up(key)
        return key in self._folders

    def _request(self, piece: Piece) -> Future[bytes]:
        key, start, stop = piece
        return self._client.start(self._client.read(key, self._objects[key], start, stop))

    def _cached_as(self, piece: Piece) -> tuple[Any, ...]:
        return *piece, self._objects[piece.key].size, self.version(piece.key)

    def expect(self, pieces: Iterable[Piece]) -> None:
        """Starts to fetch them. Each is kept until it is read, so the caller bounds the memory."""
        cache = self.disk_cache
        wanted = {piece for piece in pieces if piece.start < piece.stop and piece not in self._coming}
        for whole, held in merged(p for p in wanted if not (cache and cache.has(self._cached_as(p)))):
            request = self._request(whole)  # first, since it makes the connection
            self._coming.update(dict.fromkeys(held, (request, whole.start)))

    def expects(self, piece: Piece) -> bool:
        return piece in self._coming

    def read(self, piece: Piece, keep: bool = True) -> bytes:
        return bytes(self.view(piece, keep))

    def view(self, piece: Piece, keep: bool = True) -> bytes | memoryview:
        """Returns a piece's bytes uncopied. With `keep`, it goes into the disk cache, if there is one."""
        cache, size = self.disk_cache, piece.stop - piece.start
        if size <= 0:
            return b""
        coming = self._coming.pop(piece, None)
        if cache and not coming and (data := cache.get(self._cached_as(piece), size)):
            return data
        request, start = coming or (self._request(piece), piece.start)
        try:
            view = memoryview(result_of(request))[piece.start - start : piece.stop - start]
        except CancelledError:  # a piece that shared its request was forgotten
            view = memoryview(result_of(self._request(piece)))
        if cache and keep:
            cache.put(self._cached_as(piece), bytes(view))
        return view

    def forget(self, pieces: Iterable[Piece]) -> None:
        """Calls off those that were expected and have not been read."""
        for piece in pieces:
            if coming := self._coming.pop(piece, None):
                coming[0].cancel()
