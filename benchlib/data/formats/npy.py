"""NumPy's `.npy`, read in place. Nothing in it is ever unpickled."""

import math
import os
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.lib import format as npy

from benchlib.base.digest import digest
from benchlib.base.errors import BenchlibError
from benchlib.data.columns import Columns
from benchlib.data.extents import Blocks, Extents, coding_of
from benchlib.data.formats.format import Format
from benchlib.data.formats.label_file import LabelFile
from benchlib.data.listing import Listing
from benchlib.data.local_files import FileVersions, changed, open_bytes, read_at
from benchlib.data.options import SourceOptions
from benchlib.data.remote.path import ByteRange
from benchlib.data.rows import Rows
from benchlib.data.samples import file_stamp
from benchlib.data.targets import Targets


class NpyImages(Rows):
    format = "npy"

    def __init__(self, path: Path, options: SourceOptions) -> None:
        self.path, self._versions, self.disk_bytes = path, FileVersions(path), path.stat().st_size
        try:
            with self._open() as file:
                read_header = (
                    npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
                )
                (shape, by_columns, dtype), self._start = read_header(file), file.tell()
            if dtype.kind not in "uif" or len(shape) not in (3, 4) or not shape[0]:
                raise ValueError(f"it holds {dtype} shaped {shape}, and not numbers in 3 or 4 dimensions")
            if by_columns:
                raise ValueError(
                    "it is in Fortran order, which scatters each sample. Use np.ascontiguousarray"
                )
            if self._start + math.prod(shape) * dtype.itemsize > self.disk_bytes:
                raise ValueError("it was cut short")
        except ValueError as error:
            raise BenchlibError(f"Cannot read {path}: {error}. Save it again.") from error
        self._describe_rows(shape, dtype, options.axes, str(path))
        self.targets, self.stamp = Targets.unlabelled(shape[0]), digest(file_stamp(path), self.layout)

    def _open(self) -> BinaryIO:
        try:
            return open_bytes(self.path)
        finally:
            self._versions.check(opening=True)

    def _read_from(self, file: BinaryIO, start: int, out: np.ndarray) -> None:
        flat, at = out.reshape(-1).view(np.uint8), self._start + start * self.row_bytes
        if self.is_remote:  # a row at a time, as `byte_ranges` has them
            for number, row in enumerate(flat.reshape(len(out), -1)):
                row[:] = np.frombuffer(read_at(file, at + number * len(row), len(row)), np.uint8)
            return
        while len(flat):
            if not (count := os.preadv(file.fileno(), [flat.data], at)):
                raise changed(self.path, "cut short")
            flat, at = flat[count:], at + count

    def read_into(self, start: int, out: np.ndarray) -> None:
        with self._open() as file:
            self._read_from(file, start, out)

    def byte_ranges(self, index: int) -> list[ByteRange]:
        return [(self.path, self._start + index * self.row_bytes, self.row_bytes)]

    def blocks(self) -> Blocks:
        return Blocks(1, self.row_shape, self.layout == "nchw", False, self.dtype)

    def extents(self) -> Extents:
        offsets, file = self._start + np.arange(len(self)) * self.row_bytes, self._open()
        shapes = coding_of(self.row_shape, self.layout == "nchw")
        return Extents(offsets, self.row_bytes, shapes, file, read_rows=lambda *a: self._read_from(file, *a))

    def check_unchanged(self) -> None:
        self._versions.check()


def _list(path: Path, options: SourceOptions) -> Listing:
    images, labels = NpyImages(path, options), LabelFile.named_by(options.y, path)
    if options.x is not None or not (labels or options.unlabelled):
        raise BenchlibError(
            f"{path} is one array. Give no x, and the file of its labels as y, or unlabelled=True."
        )
    return labels.listing(images, options) if labels else Listing(images, Columns(str(path)))


NPY = Format("npy", _list, None, suffixes=(".npy",))
