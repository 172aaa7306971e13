"""A remote object as a file, for the libraries that read one."""

import gc
import io
from typing import Any

from benchlib.data.remote.bucket import Bucket, Piece

_WINDOW_BYTES = 64 << 10  # that a small read fetches, since a header takes many
_SMALL_BYTES = 8 << 10
_STREAMED_BYTES, _STREAMED_AHEAD = 4 << 20, 4


class RemoteFile(io.RawIOBase):
    def __init__(self, bucket: Bucket, key: str, size: int, in_order: bool, keep: bool) -> None:
        """Opens an object.

        With `in_order` it is read from start to end, and fetched ahead in large pieces.
        """
        self._bucket, self._key, self._size, self._in_order = bucket, key, size, in_order
        self.name, self._keep = bucket.address.shown(key), keep
        self._position, self._window_at, self._window = 0, 0, b""
        self._ahead: list[Piece] = []

    def __repr__(self) -> str:
        return self.name  # which h5py takes for the file's name

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def _piece(self, start: int, size: int) -> Piece:
        return Piece(self._key, start, min(start + size, self._size))

    def _fetch(self, wanted: int) -> None:
        piece = self._piece(self._position, wanted if wanted > _SMALL_BYTES else _WINDOW_BYTES)
        if self._bucket.expects(exact := self._piece(self._position, wanted)):
            piece = exact
        elif self._in_order:
            first = self._position - self._position % _STREAMED_BYTES
            ahead = [
                self._piece(first + n * _STREAMED_BYTES, _STREAMED_BYTES) for n in range(_STREAMED_AHEAD)
            ]
            self._bucket.forget({*self._ahead} - {*ahead})
            for one in ahead:
                self._bucket.expect([one])
            piece, self._ahead = ahead[0], ahead[1:]
        # h5py calls this with its lock held. If the thread that fetches collected one of h5py's objects
        # meanwhile, each would wait for the other.
        if collects := gc.isenabled():
            gc.disable()
        try:
            self._window_at, self._window = piece.start, self._bucket.read(piece, self._keep)
        finally:
            if collects:
                gc.enable()

    def read(self, size: int | None = -1) -> bytes:
        stop = self._size if size is None or size < 0 else min(self._size, self._position + size)
        parts = []
        while self._position < stop:
            if not 0 <= self._position - self._window_at < len(self._window):
                self._fetch(stop - self._position)
            parts.append(self._window[self._position - self._window_at : stop - self._window_at])
            self._position += len(parts[-1])
        return b"".join(parts)

    def read_at(self, start: int, size: int) -> bytes:
        return self._bucket.read(self._piece(int(start), int(size)))

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        data = self.read(len(view))
        view[: len(data)] = data
        return len(data)

    def close(self) -> None:
        self._bucket.forget(self._ahead)
        self._ahead, self._window = [], b""
        super().close()
