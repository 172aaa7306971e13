"""Tells the `native` backend's kernel where each sample is, for every kind of source."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np

from benchlib.backends.native.kernels.layout import (
    AT,
    CODING,
    ENCODED,
    GRAY,
    HEIGHT,
    IN_FILE,
    IN_MEMORY,
    MEDIUM,
    NAMED,
    PLACE_COLUMNS,
    PLANAR,
    RGB,
    SIZE,
    WIDTH,
)
from benchlib.formats.beton import JPEG, Beton
from benchlib.formats.hdf5.chunks import Chunks
from benchlib.formats.hdf5.read import Hdf5Images
from benchlib.sources.folder import ImageFiles
from benchlib.sources.samples import Samples

# Gives memory for that many rows, which lasts until the kernel has run.
Staging = Callable[[int, tuple[int, ...]], np.ndarray]

READS_FILES = os.name == "posix"  # whether the kernel can


def _places(count: int, *columns: Any) -> np.ndarray:
    places = np.zeros((count, PLACE_COLUMNS), np.int64)
    for number, column in enumerate(columns):
        places[:, number] = column
    return places


def in_memory(rows: np.ndarray, positions: np.ndarray, planar: bool = False) -> np.ndarray:
    """The places of some of `rows`, which are contiguous (H, W), (H, W, C) or, if planar, (C, H, W)."""
    height, width = rows.shape[2:] if planar else rows.shape[1:3]
    size = rows[0].size
    coding = GRAY if size == height * width else PLANAR if planar else RGB
    return _places(
        len(positions), IN_MEMORY, rows.ctypes.data + positions * size, size, coding, height, width
    )


class Store:
    """Of a source that only `Samples.image` can read. Any thread may call `places`."""

    folder = b""

    def __init__(self, samples: Samples) -> None:
        self.samples = samples
        self._file = samples.open() if isinstance(samples, Beton) and READS_FILES else None

    @property
    def descriptor(self) -> int | None:
        return self._file.fileno() if self._file else None

    def places(self, indices: np.ndarray, staging: Staging) -> np.ndarray:
        return _places(len(indices), IN_MEMORY, 0, 0, ENCODED)  # nothing, which the kernel finds unusual

    def shape_of(self, index: int) -> tuple[int, int]:
        width, height = self.samples.image(index).size
        return height, width

    def close(self) -> None:
        if self._file:
            self._file.close()


class _Files(Store):
    def __init__(self, samples: ImageFiles) -> None:
        super().__init__(samples)
        self.folder, self._ends = os.path.join(os.fsencode(samples.path), b""), samples.name_ends
        self._names = np.frombuffer(samples.names, np.uint8).ctypes.data

    def places(self, indices: np.ndarray, staging: Staging) -> np.ndarray:
        starts = self._ends[indices]
        return _places(len(indices), NAMED, self._names + starts, self._ends[indices + 1] - starts, ENCODED)


class _Listed(Store):
    def __init__(self, samples: Samples, table: np.ndarray) -> None:
        super().__init__(samples)
        self._table = table

    def places(self, indices: np.ndarray, staging: Staging) -> np.ndarray:
        return self._table.take(indices, axis=0)

    def shape_of(self, index: int) -> tuple[int, int]:
        coding, height, width = self._table[index, [CODING, HEIGHT, WIDTH]].tolist()
        return super().shape_of(index) if coding == ENCODED else (height, width)


class Hdf5Store(_Listed):
    samples: Hdf5Images

    def __init__(self, samples: Hdf5Images) -> None:
        super().__init__(samples, _places(0))  # the table needs the open file
        # h5py's handle stays open meanwhile, and its lock keeps writers out.
        self.chunks, count = Chunks(samples, READS_FILES), len(samples)
        self._file = self.chunks.file
        if samples.offsets is not None:
            ends = samples.offsets.astype(np.int64)
            self._table = _places(count, IN_FILE, self.chunks.offsets_of(ends[:-1], ends[1:]), np.diff(ends))
        else:
            self.planar, rows = samples.layout == "nchw", np.arange(count)
            self._table = in_memory(np.empty((1, *samples.row_shape), np.uint8), rows, self.planar)
            self._table[:, MEDIUM], self._table[:, AT] = IN_FILE, self.chunks.offsets_of(rows, rows + 1)
        self._direct = bool((self._table[:, AT] >= 0).all())

    def places(self, indices: np.ndarray, staging: Staging) -> np.ndarray:
        places = super().places(indices, staging)
        if self._direct or not len(elsewhere := np.flatnonzero(places[:, AT] < 0)):
            return places
        encoded = self.samples.offsets is not None
        shape = (int(places[elsewhere, SIZE].max()),) if encoded else self.samples.row_shape
        rows = staging(len(elsewhere), shape)
        for number, index in enumerate(indices[elsewhere].tolist()):
            if data := self.samples.encoded(index):
                rows[number, : len(data)] = np.frombuffer(data, np.uint8)
            else:
                self.chunks.read_into(index, rows[number : number + 1])
        places[elsewhere, MEDIUM] = IN_MEMORY
        places[elsewhere, AT] = rows.ctypes.data + np.arange(len(rows)) * rows[0].size
        return places


def store_of(samples: Samples) -> Store:
    if isinstance(samples, Hdf5Images):
        return Hdf5Store(samples)
    if (pixels := getattr(samples, "pixels", None)) is not None:
        return _Listed(samples, in_memory(pixels, np.arange(len(pixels))))
    if isinstance(samples, Beton) and READS_FILES:
        images = samples.images
        coding = np.where(images["mode"] == JPEG, ENCODED, RGB)
        columns = (IN_FILE, images["offset"], samples.sizes, coding, images["height"], images["width"])
        return _Listed(samples, _places(len(samples), *columns))
    return _Files(samples) if isinstance(samples, ImageFiles) and READS_FILES else Store(samples)
