"""Tells the kernel where each sample is, from a source's extents."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np

from benchlib.data.extents import ENCODED, Extents, coding_of
from benchlib.data.samples import Samples
from benchlib.native.jpeg_index import JpegIndex
from benchlib.native.kernels.layout import (
    AT,
    CODING,
    FILTERED,
    HEIGHT,
    IN_FILE,
    IN_MEMORY,
    MEDIUM,
    NAMED,
    PLACE_COLUMNS,
    SIZE,
    WIDTH,
    WITHIN,
)

# Gives memory for that many rows, which lasts until the kernel has run.
Staging = Callable[[int, tuple[int, ...]], np.ndarray]
READS_FILES = os.name == "posix"  # whether the kernel can


def _places(count: int, *columns: Any) -> np.ndarray:
    places = np.zeros((count, PLACE_COLUMNS), np.int64)
    for number, column in enumerate(columns):
        places[:, number] = column
    return places


def in_memory(rows: np.ndarray, positions: np.ndarray, planar: bool = False) -> np.ndarray:
    """Of some of `rows`: arrays of encoded bytes, or contiguous pixels as `coding_of` takes them."""
    if rows.dtype == object:
        chosen = rows[positions]
        return _places(
            len(chosen), IN_MEMORY, [row.ctypes.data for row in chosen], [*map(len, chosen)], ENCODED
        )
    size, shape = rows[0].size, coding_of(rows.shape[1:], planar)
    return _places(len(positions), IN_MEMORY, rows.ctypes.data + positions * size, size, *shape)


def filtered_rows(rows: np.ndarray, pixel_bytes: int) -> np.ndarray:
    """The place of one PNG."""
    shape = len(rows), (rows.shape[1] - 1) // pixel_bytes
    return _places(1, IN_MEMORY, rows.ctypes.data, rows.size, FILTERED + pixel_bytes - 1, *shape)


class Store:
    """Any thread may call `places`."""

    def __init__(self, samples: Samples, keeps_index: bool = False) -> None:
        # Without extents every sample is empty, so the kernel leaves it to `Samples.image`.
        nothing = Extents(np.zeros(len(samples), np.int64), 0, memory=np.empty(0))
        self.samples, self.extents = samples, samples.extents() or nothing
        extents, blocks = self.extents, samples.blocks()
        self._row_shape = blocks and blocks.row_shape
        self.folder = os.path.join(os.fsencode(extents.folder), b"") if extents.folder else b""
        self._table, self._start = None, 0 if extents.memory is None else extents.memory.ctypes.data
        if not extents.folder:  # whose table would take more memory than its names
            medium = IN_FILE if extents.memory is None else IN_MEMORY
            self._table = _places(
                len(samples), medium, extents.offsets + self._start, extents.sizes, *extents.shapes
            )
            if medium == IN_FILE and (samples.is_remote or not READS_FILES):
                self._table[:, AT] = -1
        self._direct = self._table is None or bool((self._table[:, AT] >= 0).all())
        is_encoded = self._table is None or (self._table[:, CODING] == ENCODED).any()
        self.index = JpegIndex.of(samples) if keeps_index and is_encoded and READS_FILES else None

    def places(self, indices: np.ndarray, staging: Staging) -> np.ndarray:
        if self._table is None:
            starts, sizes = self.extents.offsets[indices], np.take(self.extents.sizes, indices)
            within = [column[indices] for column in self.extents.within or ()]
            return _places(
                len(indices), WITHIN if within else NAMED, self._start + starts, sizes, ENCODED, *within
            )
        places = self._table.take(indices, axis=0)
        if self._direct or not len(elsewhere := np.flatnonzero(places[:, AT] < 0)):
            return places
        fetched = indices[elsewhere].tolist()
        if self._row_shape and self.extents.read_rows:
            rows = staging(len(fetched), self._row_shape)
            for number, index in enumerate(fetched):
                self.extents.read_rows(index, rows[number : number + 1])
        else:
            files = [*map(self._stored_bytes, fetched)]
            places[elsewhere, SIZE] = [*map(len, files)]
            rows = staging(len(files), (max(1, *map(len, files)),))
            for row, data in zip(rows, files, strict=True):
                row[: len(data)] = np.frombuffer(data, np.uint8)
        places[elsewhere, MEDIUM] = IN_MEMORY
        places[elsewhere, AT] = rows.ctypes.data + np.arange(len(rows)) * rows[0].size
        return places

    def _stored_bytes(self, index: int) -> bytes:
        data = self.samples.encoded(index)
        return self.samples.image(index).convert("RGB").tobytes() if data is None else data

    def shape_of(self, index: int) -> tuple[int, int]:
        if self._table is None or self._table[index, CODING] == ENCODED:
            return self.samples.image(index).size[::-1]
        return int(self._table[index, HEIGHT]), int(self._table[index, WIDTH])

    def close(self) -> None:
        self.extents.close()
