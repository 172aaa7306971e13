"""Reading labelled images from HDF5, whoever wrote the file."""

import math
from collections.abc import Iterator
from contextlib import closing
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from PIL import Image

from benchlib.errors import BenchlibError
from benchlib.formats.hdf5.chunks import Chunks
from benchlib.formats.hdf5.file import Handle, check_filters, filters_of, packing_attributes, reading
from benchlib.formats.hdf5.labels import LabelDatasets, find, groups_in, holds_image_files, row_as_bytes
from benchlib.formats.hdf5.links import files_behind
from benchlib.formats.label_file import LabelFile
from benchlib.formats.storage import describe
from benchlib.formats.version import read_record
from benchlib.parallel import SharedArray
from benchlib.sources.extents import Blocks, Extents, coding_of
from benchlib.sources.local_files import changed
from benchlib.sources.options import SourceOptions
from benchlib.sources.remote.path import ByteRange
from benchlib.sources.rows import Rows
from benchlib.sources.samples import file_stamp
from benchlib.sources.targets import Targets, recorded_kind

MANY_ROWS = 8  # per chunk: from here on, a true shuffle of compressed data is too slow


def _looks_like_images(dataset: h5py.Dataset) -> bool:
    return (dataset.ndim in (3, 4) and dataset.dtype.kind in "uif") or holds_image_files(dataset)


class Hdf5Images(Rows):
    format = "hdf5"

    def __init__(self, path: Path, options: SourceOptions) -> None:
        self.path, self._options = path, options
        self.handle, self.grows = Handle(path, swmr=options.swmr), options.swmr
        self._label_file = LabelFile.named_by(options.y, path)
        with reading(path), closing(self):
            datasets = self._describe(self.handle.file)
            behind = [*chain(*map(files_behind, datasets * (not self.grows)))]
            self._files = [path] if self.is_remote else list(dict.fromkeys([path, *behind]))
        self.handle.watch(self._files)
        self.exif = options.exif and self.record.get("exif", True)
        self.disk_bytes = sum(file.stat().st_size for file in self._files)
        # A column that is not the usual guess is in the stamp, so that no copy with ids for labels is used.
        chosen = self.y if self._overruled else options.y
        stamps = map(file_stamp, [*self._files, *([self._label_file.path] if self._label_file else [])])
        more = filter(None, (options.target, options.axes, "unlabelled" * options.unlabelled))
        self.stamp = f"{''.join(stamps)}{options.x}{chosen}{options.exif}{''.join(more)}"

    def _describe(self, file: h5py.File) -> list[h5py.Dataset]:
        """Returns the datasets that it reads."""
        self.record = read_record(file.attrs["benchlib"], self.path) if "benchlib" in file.attrs else {}
        self.offsets: np.ndarray | None = None  # of encoded images that lie end to end
        self.chunk_rows, self.filtered = 1, False
        if self.record.get("encoding") == "jpeg" and self._options.x in (None, "jpeg", "/jpeg"):
            self.x, images, self.offsets = "/jpeg", file["jpeg"], file["offsets"][:]
            count, self.channels = len(self.offsets) - 1, self.record["channels"]
            if (np.diff(self.offsets) <= 0).any() or self.offsets[0] != 0 or self.offsets[-1] != len(images):
                raise BenchlibError(f"The offsets in {self.path} are damaged. Convert the source again.")
            self.are_encoded, self.reads = True, describe(self.record["size"], "jpeg")
        else:
            self.x = self.x or find(
                file,
                self.path,
                "x",
                self._options.x,
                _looks_like_images,
                lambda d: d.size > len(d) or d.ndim == 1,
            )
            images = file[self.x]
            count = len(images)
            if images.ndim == 1:
                self.are_encoded = self.are_originals = self.shapes_differ = True
                self.channels, self.reads = 3, "original bytes"
            else:
                self._describe_pixels(images)
        check_filters(images, self.path)
        return [images, *self._read_labels(file, count)]

    def _read_labels(self, file: h5py.File, count: int) -> list[h5py.Dataset]:
        options, datasets, self._overruled = self._options, [], False
        self.without_target = np.zeros(count, bool)
        if options.unlabelled:
            self.targets = Targets.unlabelled(count)
        elif self._label_file:
            self.y = str(options.y)
            self.targets, self.without_target, self.groups = self._label_file.read(options, count)
        else:
            kind = recorded_kind(self.record, options.target) if options.y is None else options.target
            y = options.y or self.y or None  # when it is refreshed, it keeps to its choice
            labels = LabelDatasets(file, self.path, y, count, self.x, kind)
            self.y, self.other_columns, self._overruled = (
                ", ".join(labels.names),
                labels.others,
                labels.overruled,
            )
            datasets, lengths = labels.datasets, [*map(len, labels.datasets)]
            if self.grows:  # the writer may be between the two
                count = min(count, *lengths)
            elif other := next((str(f"{n:,}") for n in lengths if n != count), None):
                raise BenchlibError(
                    f"In {self.path}, {self.x} has {count:,} images but {self.y} has {other} "
                    "labels. Choose datasets of one length with x= and y=."
                )
            if count:
                self.targets, self.without_target = labels.read(count, kind)
                if self.record and options.y is None and datasets[0].ndim == 2 and self.labels.ndim == 1:
                    self.targets = (
                        Targets(self.labels[:, None], self.classes) if kind == "float" else self.targets
                    )
        if not count:
            raise BenchlibError(f"{self.x} in {self.path} holds no labelled images. Write some first.")
        if options.group and self.groups is None:
            self.groups = groups_in(file, self.path, options.group, count)
        return datasets

    def _describe_pixels(self, images: h5py.Dataset) -> None:
        where, noted = f"{self.x} in {self.path}", images.attrs.get("layout", self.record.get("layout"))
        if "MATLAB_class" in images.attrs and "layout" not in images.attrs:
            raise BenchlibError(
                f"{where} is from MATLAB, which stores axes in reverse, which swaps height and width. "
                "Transpose it to NHWC or NCHW. If it is one of them already, set its attribute 'layout'."
            )
        self._describe_rows(
            images.shape,
            images.dtype,
            self._options.axes,
            where,
            noted.decode() if isinstance(noted, bytes) else noted,
        )
        self.attributes = {} if self.are_pictures else packing_attributes(images)
        self.chunk_rows = images.chunks[0] if images.chunks else 1
        self.filtered = bool(filters_of(images))
        if self.filtered:
            # Room for the chunks that one image lies in, so that reading in order decompresses each once.
            pieces = math.prod(
                -(-side // part) for side, part in zip(self.row_shape, images.chunks[1:], strict=True)
            )
            self.handle.chunk_cache = pieces, pieces * math.prod(images.chunks) * self.dtype.itemsize

    def refresh(self) -> None:
        """Takes in what an SWMR writer has flushed since."""
        chunk_cache, known = self.handle.chunk_cache, self.labels
        self.close()
        with reading(self.path), closing(self):
            self._describe(self.handle.file)
        self.handle.chunk_cache = chunk_cache
        if len(self.labels) < len(known):
            raise changed(self.path, "written anew")
        if self.without_target.any():
            raise BenchlibError(
                f"{self.name(int(self.without_target.argmax()))} has no target. Mend the writer."
            )

    @property
    def slow_to_shuffle(self) -> bool:
        """Whether reading one image decompresses many."""
        return self.filtered and self.chunk_rows >= MANY_ROWS and self.memory is None

    def blocks(self) -> Blocks | None:
        if self.are_encoded or self.memory is not None:
            return None
        return Blocks(
            self.chunk_rows, self.row_shape, self.layout == "nchw", self.slow_to_shuffle, self.dtype
        )

    def will_read_blocks(self) -> None:
        self.handle.chunk_cache = (0, 0)

    @cached_property
    def _remote_chunks(self) -> Chunks:
        """Kept, since finding them takes many requests."""
        return Chunks(self.handle, self.x, self.read_into)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_remote_chunks"}

    def byte_ranges(self, index: int) -> list[ByteRange]:
        if self.memory is not None or (self.are_encoded and self.offsets is None):
            return []
        start, stop = (index, index + 1) if self.offsets is None else self.offsets[index : index + 2].tolist()
        return [(self.path, *part) for part in self._remote_chunks.byte_ranges(start, stop)]

    def extents(self) -> Extents:
        if self.are_encoded and self.offsets is None:
            return Extents.nowhere(len(self))
        # h5py's handle stays open meanwhile, and its lock keeps writers out.
        chunks = self._remote_chunks if self.is_remote else Chunks(self.handle, self.x, self.read_into)
        if self.offsets is not None:
            ends = self.offsets.astype(np.int64)
            return Extents(chunks.offsets_of(ends[:-1], ends[1:]), np.diff(ends), file=chunks.file)
        rows, shapes = np.arange(len(self)), coding_of(self.row_shape, self.layout == "nchw")
        offsets = chunks.offsets_of(rows, rows + 1)
        return Extents(offsets, chunks.row_bytes, shapes, chunks.file, read_rows=chunks.read_into)

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return self.handle[self.x].shape

    def hold_in_memory(self, memory: SharedArray) -> None:
        if self.are_encoded and self.offsets is None:
            raise BenchlibError(
                f"mode='memory' cannot hold the rows of {self.path}. Give encoding='jpeg' too."
            )
        super().hold_in_memory(memory)

    def _read(self, rows: int | slice, what: object) -> np.ndarray:
        if self.memory is not None:
            return self.memory.array[rows]
        with reading(what):
            return self.handle[self.x][rows]

    def read(self, row: int) -> np.ndarray:
        return self._read(row, self.name(row))

    def read_into(self, start: int, out: np.ndarray) -> None:
        with reading(self.path):
            self.handle[self.x].read_direct(out, slice(start, start + len(out)))

    def encoded(self, index: int) -> bytes | None:
        if self.offsets is None:
            return row_as_bytes(self.read(index)) if self.are_encoded else None
        start, stop = self.offsets[index : index + 2].tolist()
        around_h5py = self.is_remote and self.memory is None and self._remote_chunks.stored_bytes(start, stop)
        return around_h5py or self._read(slice(start, stop), self.path).tobytes()

    def image(self, index: int) -> Image.Image:
        if self.are_encoded:
            return self.decoded(index, self.encoded(index) or b"")
        return super().image(index)

    def files(self) -> Iterator[str]:
        return map(str, self._files)

    def check_unchanged(self) -> None:
        if self.memory is None:
            self.handle.check_unchanged()

    def close(self) -> None:
        self.handle.close()
