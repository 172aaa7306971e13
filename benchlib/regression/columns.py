"""Inputs and continuous targets from one or more HDF5 files."""

import math
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import h5py
import numpy as np

from benchlib.base.errors import BenchlibError
from benchlib.data.formats.hdf5.file import (
    Handle,
    check_filters,
    filters_of,
    find_dataset,
    names_of,
    packing_of,
    reading,
)
from benchlib.data.formats.hdf5.links import files_behind
from benchlib.data.formats.hdf5.mirror import rows_per_block
from benchlib.data.formats.hdf5.read import MANY_ROWS
from benchlib.data.packing import Packing
from benchlib.data.precision import PROBED_ROWS, Precision, fits_float32

_BLOCK_BYTES = 64e6
_CHUNK_CACHE_BYTES = 256e6
_PROBED_VALUES = 1e6


@dataclass(frozen=True)
class _Part:
    """The rows that one file contributes."""

    handle: Handle
    start: int
    stop: int
    packings: dict[str, Packing]


class Hdf5Columns:
    """One dataset, or a list of datasets that are stacked side by side, over all files."""

    def __init__(
        self, argument: str, given: str | Sequence[str], handles: list[Handle], precision: Precision
    ) -> None:
        self._precision = precision
        self._names, self._stacked = names_of(argument, given), not isinstance(given, str)
        self._parts: list[_Part] = []
        self._chunk_rows: list[int] = []  # for each part: how many are decompressed together
        shapes, dtypes, self.filtered = set(), [], False
        for handle in handles:
            with reading(handle.path), closing(handle):
                datasets = [find_dataset(handle.file, argument, name) for name in self._names]
                self._check(argument, datasets, handle.path)
                start = self._parts[-1].stop if self._parts else 0
                packings = dict(zip(self._names, map(packing_of, datasets), strict=True))
                self._parts.append(_Part(handle, start, start + len(datasets[0]), packings))
                handle.watch(chain(*map(files_behind, datasets)))
                for dataset in datasets:
                    if not fits_float32(dataset.dtype):
                        count = min(
                            PROBED_ROWS, math.ceil(_PROBED_VALUES * len(dataset) / max(1, dataset.size))
                        )
                        first = packing_of(dataset).unpack(dataset[:count])
                        precision.check_distinct(first, f"{dataset.name} in {handle.path}")
                shapes.add(tuple(dataset.shape[1:] for dataset in datasets))
                dtypes += [precision.dtype if packing_of(dataset) else dataset.dtype for dataset in datasets]
                self.filtered |= any(map(filters_of, datasets))
                rows = max(dataset.chunks[0] if filters_of(dataset) else 1 for dataset in datasets)
                self._chunk_rows.append(rows)
            if len(shapes) > 1:
                raise BenchlibError(f"The rows of {argument}={given!r} have another shape in {handle.path}.")
        self._shapes = shapes.pop()
        self.row_shape = (sum(map(math.prod, self._shapes)),) if self._stacked else self._shapes[0]
        self.lengths = [part.stop - part.start for part in self._parts]
        # Small types, such as uint8 images, stay small in memory and are converted a batch at a time.
        common = np.result_type(*dtypes).newbyteorder("=")
        self.compact_dtype = common if common.itemsize < 4 else precision.dtype

    def _check(self, argument: str, datasets: list[h5py.Dataset], path: Path) -> None:
        for dataset in datasets:
            where = f"{dataset.name} in {path}"
            check_filters(dataset, path)
            if dataset.dtype.kind not in "biuf" or not dataset.shape:
                raise BenchlibError(
                    f"{where} is {dataset.dtype} shaped {dataset.shape}. Give rows of real numbers."
                )
            if dataset.ndim > 2 and (self._stacked or argument == "y"):
                raise BenchlibError(
                    f"{where} is shaped {dataset.shape}. Targets and columns are (N,) or (N, k)."
                )
            if len(dataset) != len(datasets[0]):
                raise BenchlibError(
                    f"{where} has {len(dataset):,} rows, but {datasets[0].name} has {len(datasets[0]):,}."
                )

    def _slots(self, out: np.ndarray) -> list[tuple[str, np.ndarray]]:
        """Returns each dataset's name, and the view of `out` that it fills."""
        if not self._stacked:
            return [(self._names[0], out)]
        ends = np.cumsum([math.prod(shape) for shape in self._shapes])
        views = np.split(out, ends[:-1], axis=1)
        return [
            (name, view if shape else view[:, 0])
            for name, shape, view in zip(self._names, self._shapes, views, strict=True)
        ]

    def _unpacked(self, part: _Part, name: str, stored: np.ndarray) -> np.ndarray:
        values = part.packings[name].unpack(stored)
        self._precision.check_range(values, f"{name} in {part.handle.path}")
        return values

    def read_all(self, dtype: np.dtype) -> np.ndarray:
        out = np.empty((sum(self.lengths), *self.row_shape), dtype)
        for part in self._parts:
            with reading(part.handle.path), closing(part.handle):
                for name, view in self._slots(out[part.start : part.stop]):
                    dataset = part.handle[name]
                    step = rows_per_block(dataset, _BLOCK_BYTES)
                    for start in range(0, len(view), step):
                        view[start : start + step] = self._unpacked(part, name, dataset[start : start + step])
            part.handle.check_unchanged()
        return out

    def name(self, row: int) -> str:
        return f"row {row}"

    def chunk_starts(self) -> np.ndarray | None:
        """Returns the first row of each chunk, or None where single rows are cheap to read."""
        if max(self._chunk_rows) < MANY_ROWS:
            return None
        both = zip(self._parts, self._chunk_rows, strict=True)
        return np.concatenate([np.arange(part.start, part.stop, max(rows, MANY_ROWS)) for part, rows in both])

    def cache_chunks(self, budget: float) -> None:
        """Lets each dataset keep decompressed chunks, which spares a read in order from repeating them."""
        size = int(min(_CHUNK_CACHE_BYTES, budget / len(self._names) / len(self._parts)))
        for part in self._parts if self.filtered else ():
            part.handle.chunk_cache = 1000, size

    def read(self, rows: np.ndarray) -> np.ndarray:
        """Returns those rows. h5py takes only sorted, distinct indices, and a balanced batch repeats rows."""
        distinct, places = np.unique(rows, return_inverse=True)
        out = np.empty((len(distinct), *self.row_shape), self._precision.dtype)
        for part in self._parts:
            first, last = np.searchsorted(distinct, (part.start, part.stop))
            if first == last:
                continue
            local = distinct[first:last] - part.start
            # One slice is much quicker than a list of rows, and within a chunk it costs no more.
            span = local[-1] - local[0]
            whole = span < max(len(local), self._chunk_rows[self._parts.index(part)])
            selection = slice(local[0], local[-1] + 1) if whole else local
            with reading(part.handle.path):
                for name, view in self._slots(out[first:last]):
                    stored = part.handle[name][selection]
                    view[...] = self._unpacked(part, name, stored[local - local[0]] if whole else stored)
            part.handle.check_unchanged()
        return out[places]
