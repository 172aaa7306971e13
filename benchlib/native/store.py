"""Tells the kernel where each sample is, from a source's extents."""

import os
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np

from benchlib.data.extents import ENCODED, Extents, coding_of
from benchlib.data.image_files import ImageFiles
from benchlib.data.samples import Samples
from benchlib.native.jpeg_index import JpegIndex
from benchlib.native.kernels.layout import (
    AT,
    FILTERED,
    IN_FILE,
    IN_MEMORY,
    MEDIUM,
    NAMED,
    PLACE_COLUMNS,
    SIZE,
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


def _of_each(column: Any, indices: Any) -> Any:
    """Returns a column of `Extents` at those indices. It may be one number for all samples."""
    return column[indices] if isinstance(column, np.ndarray) else column


def in_memory(rows: np.ndarray, positions: np.ndarray, planar: bool = False) -> np.ndarray:
    """Returns the places of some `rows`: arrays of encoded bytes, or pixels as `coding_of` takes them."""
    if rows.dtype == object:
        chosen = rows[positions]
        return _places(
            len(chosen), IN_MEMORY, [row.ctypes.data for row in chosen], [*map(len, chosen)], ENCODED
        )
    size, shape = rows[0].size, coding_of(rows.shape[1:], planar)
    return _places(len(positions), IN_MEMORY, rows.ctypes.data + positions * size, size, *shape)


def filtered_rows(rows: np.ndarray, pixel_bytes: int) -> np.ndarray:
    """Returns the place of one PNG's filtered rows."""
    shape = len(rows), (rows.shape[1] - 1) // pixel_bytes
    return _places(1, IN_MEMORY, rows.ctypes.data, rows.size, FILTERED + pixel_bytes - 1, *shape)


class Store:
    """Tells the kernel where a source's samples lie. Any thread may ask."""

    def __init__(self, samples: Samples, keeps_index: bool = False) -> None:
        # Without extents every sample is empty, so the kernel leaves it to `Samples.image`.
        nothing = Extents(np.broadcast_to(0, len(samples)), 0, memory=np.empty(0))
        self.samples, self.extents = samples, samples.extents() or nothing
        extents, blocks = self.extents, samples.blocks()
        self._row_shape = blocks and blocks.row_shape
        self.folder = os.path.join(os.fsencode(extents.folder), b"") if extents.folder else b""
        self._start = 0 if extents.memory is None else extents.memory.ctypes.data
        self._medium = IN_FILE if extents.memory is None else IN_MEMORY
        self._is_out_of_reach = self._medium == IN_FILE and (samples.is_remote or not READS_FILES)
        is_encoded = bool(extents.folder) or np.any(extents.shapes[0] == ENCODED)
        self._names_remotely = isinstance(samples, ImageFiles) and samples.is_remote
        self.index = self._index() if keeps_index and is_encoded else None

    def _index(self) -> JpegIndex | None:
        """Returns the source's JPEG index. Samples without names share one only with the very same rows."""
        samples = self.samples
        identity: tuple[object, ...] = (samples.x,)
        if not (self.extents.folder or self._names_remotely):
            identity += len(samples), samples.key(0), samples.key(len(samples) - 1)
        return JpegIndex.named(str(samples.path), *identity, is_remote=samples.is_remote)

    def index_numbers(self, indices: np.ndarray) -> np.ndarray:
        """Returns the int64 that the JPEG index knows samples by, unless the kernel has their names."""
        if self._names_remotely:
            return np.array(
                [zlib.crc32(os.fsencode(self.samples.key(i))) for i in indices.tolist()], np.int64
            )
        return indices.astype(np.int64)

    def places(self, indices: np.ndarray, staging: Staging) -> np.ndarray:
        """Returns where the kernel finds those samples. Those that it cannot read are read into `staging`."""
        extents = self.extents
        starts, sizes = extents.offsets[indices], _of_each(extents.sizes, indices)
        if extents.folder:
            within = [column[indices] for column in extents.within or ()]
            return _places(
                len(indices), WITHIN if within else NAMED, self._start + starts, sizes, ENCODED, *within
            )
        shapes = (_of_each(column, indices) for column in extents.shapes)
        places = _places(len(indices), self._medium, self._start + starts, sizes, *shapes)
        elsewhere = np.arange(len(indices)) if self._is_out_of_reach else np.flatnonzero(starts < 0)
        if not len(elsewhere):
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
        """Returns a sample's height and width."""
        coding, height, width = (int(_of_each(column, index)) for column in self.extents.shapes)
        return self.samples.image(index).size[::-1] if coding == ENCODED else (height, width)

    def close(self) -> None:
        self.extents.close()
