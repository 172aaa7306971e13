"""Reads an HDF5 dataset around h5py, whose one lock would let only one thread work at a time."""

import math
import os
from collections.abc import Callable
from importlib import import_module
from typing import Any

import h5py
import numpy as np

from benchlib.base.errors import BenchlibError
from benchlib.data.formats.hdf5.file import Handle, filters_of, reading
from benchlib.data.local_files import open_bytes, read_at
from benchlib.data.remote.path import is_remote

# By filter id. Others, such as Blosc2, are left to h5py.
_DECODERS = {1: "deflate_decode", 32000: "lzf_decode", 32004: "lz4h5_decode", 32015: "zstd_decode"}
_SHUFFLE = 2  # puts the first bytes of all values first, then their second bytes, and so on


class Chunks:
    """Where the chunks of the image dataset lie. A contiguous dataset counts as one chunk."""

    def __init__(self, handle: Handle, name: str, through_h5py: Callable[[int, np.ndarray], None]) -> None:
        self._path, self._through_h5py, self.file = handle.path, through_h5py, None
        self._decode: Any = None
        self._shuffled_bytes = 1  # of a value
        with reading(handle.path):
            dataset = handle[name]
            self.rows = dataset.chunks[0] if dataset.chunks else len(dataset)
            self.row_bytes = math.prod(dataset.shape[1:]) * dataset.dtype.itemsize
            self._table = self._locate(dataset) if hasattr(os, "pread") else None
            if self._table is not None and is_remote(handle.path):
                self.file = open_bytes(handle.path)
            elif self._table is not None:
                # The very file that HDF5 has open, which is another one behind an external link.
                self.file = os.fdopen(os.dup(dataset.file.id.get_vfd_handle()), "rb", buffering=0)
        if self._table is not None and self.file:
            (offsets, sizes, _), end = self._table.T, self._size()
            whole = self._decode is not None or (sizes == self.rows * self.row_bytes).all()
            if not whole or ((offsets < 0) | (sizes <= 0) | (sizes > end - offsets)).any():
                self.file.close()
                raise self.damaged("a chunk lies outside it, or has the wrong size")

    def _size(self) -> int:
        assert self.file is not None
        return (self._path.stat() if is_remote(self._path) else os.fstat(self.file.fileno())).st_size

    def damaged(self, cause: object) -> BenchlibError:
        return BenchlibError(f"Cannot read {self._path}: {cause}. It is damaged: write it again.")

    def _locate(self, dataset: Any) -> np.ndarray | None:
        """Returns each chunk's offset, size, and whether it was stored without its compression."""
        as_in_numpy = dataset.dtype.itemsize == 1 or dataset.id.get_type() == h5py.h5t.py_create(
            dataset.dtype
        )
        if dataset.is_virtual or dataset.external or dataset.file.userblock_size or not as_in_numpy:
            return None
        if dataset.chunks is None:
            offset = dataset.id.get_offset()
            return None if offset is None else np.array([[offset, dataset.id.get_storage_size(), 0]])
        filters = [(n, code) for n, (code, _, _) in enumerate(filters_of(dataset)) if code != _SHUFFLE]
        known = len(filters) <= 1 and all(code in _DECODERS for _, code in filters)
        if len(filters) < len(filters_of(dataset)) and dataset.dtype.itemsize > 1:
            self._shuffled_bytes, known = dataset.dtype.itemsize, known and [n for n, _ in filters] == [1]
        if not known or dataset.chunks[1:] != dataset.shape[1:] or not hasattr(dataset.id, "chunk_iter"):
            return None
        table, skipped = np.zeros((-(-len(dataset) // self.rows), 3), np.int64), 0
        for position, code in filters:
            self._decode, skipped = getattr(import_module("imagecodecs"), _DECODERS[code]), 1 << position

        def note(chunk: Any) -> None:
            if (number := chunk.chunk_offset[0] // self.rows) < len(table):
                size = 0 if chunk.filter_mask and self._shuffled_bytes > 1 else chunk.size % 2**63
                table[number] = chunk.byte_offset % 2**63, size, chunk.filter_mask & skipped

        dataset.id.chunk_iter(note)
        return table if table[:, 1].all() else None  # h5py knows what to put for a chunk never written

    def offsets_of(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """Returns the offset of each range of rows, or -1 unless it is stored as it is, in one piece."""
        if self._table is None or self._decode is not None:
            return np.full(len(starts), -1)
        offsets, first = self._table[:, 0], starts // self.rows
        gaps = np.cumsum(np.diff(offsets, prepend=0) != self.rows * self.row_bytes)
        in_one_piece = gaps[first] == gaps[(stops - 1) // self.rows]
        return np.where(in_one_piece, offsets[first] + starts % self.rows * self.row_bytes, -1)

    def byte_ranges(self, start: int, stop: int) -> list[tuple[int, int]]:
        """Returns the offset and size of what those rows take of each chunk. Empty if h5py reads them."""
        ranges = []
        for number in (
            range(start // self.rows, (stop - 1) // self.rows + 1) if self._table is not None else ()
        ):
            offset, size, plain = self._table[number].tolist()  # type: ignore[index]
            first, last = (min(max(row - number * self.rows, 0), self.rows) for row in (start, stop))
            part = offset + first * self.row_bytes, (last - first) * self.row_bytes
            ranges.append(part if plain or self._decode is None else (offset, size))
        return ranges

    def stored_bytes(self, start: int, stop: int) -> bytes | None:
        """Returns the bytes of those rows, from any number of chunks.

        None unless they are stored as they are.
        """
        if self._table is None or self._decode is not None:
            return None
        return b"".join(self._read(*part) for part in self.byte_ranges(start, stop))

    def read_into(self, start: int, out: np.ndarray) -> None:
        """Fills `out` with the rows from `start` on, which lie in one chunk. Any thread may call it."""
        if self._table is None:
            self._through_h5py(start, out)
            return
        offset, size, plain = self._table[start // self.rows].tolist()
        within, flat = start % self.rows * self.row_bytes, out.reshape(-1).view(np.uint8)
        if plain or self._decode is None:
            # A remote file has been asked for each row by itself.
            for part in flat.reshape(len(out) if is_remote(self._path) else 1, -1):
                part[:] = np.frombuffer(self._read(offset + within, len(part)), np.uint8)
                within += len(part)
            return
        whole = len(out) == self.rows and self._shuffled_bytes == 1
        chunk = flat if whole else np.empty(self.rows * self.row_bytes, np.uint8)
        try:
            if len(self._decode(self._read(offset, size), out=chunk)) != len(chunk):
                raise ValueError("too few bytes")
        except (RuntimeError, ValueError, MemoryError) as error:
            raise self.damaged(f"the chunk of sample {start} does not decompress ({error})") from error
        step = self._shuffled_bytes
        for place, plane in enumerate(() if whole else chunk.reshape(step, -1)):
            flat[place::step] = plane[within // step : (within + len(flat)) // step]

    def _read(self, offset: int, size: int) -> bytes:
        assert self.file is not None
        data = read_at(self.file, offset, size)
        if len(data) != size:
            raise self.damaged("it was cut short")
        return data
