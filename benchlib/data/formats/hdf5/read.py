"""Reading labelled images from HDF5, whoever wrote the file."""

import math
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from PIL import Image

from benchlib.base.digest import digest
from benchlib.base.errors import BenchlibError
from benchlib.base.parallel import SharedArray
from benchlib.data.extents import Blocks, Extents, coding_of
from benchlib.data.formats.hdf5.chunks import Chunks
from benchlib.data.formats.hdf5.columns import columns_in, find_images, row_as_bytes, rows_with_labels
from benchlib.data.formats.hdf5.file import Handle, check_filters, filters_of, packing_attributes, reading
from benchlib.data.formats.hdf5.links import (
    check_partly_written,
    check_written,
    files_behind,
    refuse_outside_files,
    unwritten_rows,
)
from benchlib.data.formats.hdf5.write import DATASET_NAMES
from benchlib.data.formats.label_file import LabelFile
from benchlib.data.formats.record import hashes_in, read_record, recorded_kind
from benchlib.data.formats.storage import describe
from benchlib.data.limits import check_sample_bytes, check_sample_count
from benchlib.data.listing import Listing
from benchlib.data.local_files import changed
from benchlib.data.meaning.decide import grown_targets
from benchlib.data.options import SourceOptions
from benchlib.data.remote.path import ByteRange
from benchlib.data.rows import Rows
from benchlib.data.samples import file_stamp
from benchlib.data.targets import Targets

HASHES_ATTRIBUTE = "benchlib_name_hashes"  # in a file from elsewhere that `convert` has shuffled
MANY_ROWS = 8  # per chunk: from here on, a true shuffle of compressed data is too slow


class Hdf5Images(Rows):
    format = "hdf5"

    def __init__(self, path: Path, options: SourceOptions) -> None:
        self.path, self._options = path, options
        self.handle, self.grows = Handle(path, swmr=options.swmr), options.swmr
        with reading(path), closing(self):
            if not (options.allow_outside or self.is_remote):
                refuse_outside_files(self.handle.file, path)
            images = self._describe(self.handle.file)
            noted = {"name_hashes": self.handle.file.attrs.get(HASHES_ATTRIBUTE, "")}
            behind = [] if self.grows or self.is_remote else files_behind(images, unwritten_is_known=True)
            self._unwritten = None if self.grows or self.offsets is not None else unwritten_rows(images)
        self._files = list(dict.fromkeys([path, *behind]))
        self.handle.watch(self._files)
        self.exif = options.exif and self.record.get("exif", True)
        self.bits = options.bits or self.record.get("bits")
        self.disk_bytes = sum(file.stat().st_size for file in self._files)
        self.stamp = digest(*map(file_stamp, self._files), self.x, self.exif, self.bits, options.axes)
        self.stored_hashes = hashes_in([self.record if "name_hashes" in self.record else noted], len(self))

    def _describe(self, file: h5py.File) -> h5py.Dataset:
        """Returns the dataset of the images."""
        self.record = read_record(file.attrs["benchlib"], self.path) if "benchlib" in file.attrs else {}
        self.offsets: np.ndarray | None = None  # of encoded images that lie end to end
        self.chunk_rows, self.filtered = 1, False
        if self.record.get("encoding") == "jpeg" and self._options.x in (None, "jpeg", "/jpeg"):
            check_sample_count(len(file["offsets"]), f"/offsets in {self.path}")
            check_written(file["offsets"])
            check_written(file["jpeg"])
            self.x, images, self.offsets = "/jpeg", file["jpeg"], file["offsets"][:]
            count, self.channels = len(self.offsets) - 1, self.record["channels"]
            if (np.diff(self.offsets) <= 0).any() or self.offsets[0] != 0 or self.offsets[-1] != len(images):
                raise BenchlibError(f"The offsets in {self.path} are damaged. Convert the source again.")
            check_sample_bytes(int(np.diff(self.offsets).max(initial=0)), f"An image in {self.path}")
            self.are_encoded, self.reads = True, describe(self.record["size"], "jpeg")
        else:
            self.x = self.x or find_images(file, self.path, self._options.x)
            images = file[self.x]
            count = rows_with_labels(file, self.x, self._named()) if self.grows else len(images)
            if images.ndim == 1:
                self.are_encoded = self.are_originals = self.shapes_differ = True
                self.channels, self.reads = 3, "original bytes"
            else:
                self._describe_pixels(images)
        check_filters(images, self.path)
        if not count:
            raise BenchlibError(f"{self.x} in {self.path} holds no labelled images. Write some first.")
        check_sample_count(count, f"{self.x} in {self.path}")
        if not self.grows:
            check_partly_written(images)
        self.targets = Targets.unlabelled(count)
        return images

    def _named(self) -> list[str]:
        """Returns the datasets that the user asked for beside the images."""
        y = self._options.y or ()
        return [*([y] if isinstance(y, str) else y), *filter(None, [self._options.group])]

    def listing(self) -> Listing:
        return replace(
            self._with_columns(), lacks_image=self._unwritten, describe_lack=self._was_never_written
        )

    def _was_never_written(self, row: int) -> str:
        return f"{self.name(row)} was never written, as when a writer is interrupted"

    def _with_columns(self) -> Listing:
        options, named, kinds = self._options, self._named(), {}
        label_file = LabelFile.named_by(options.y, self.path)
        if label_file:
            listing = label_file.listing(self, options)
            if not options.group or listing.columns.has(options.group):
                return listing
        y, kind = options.y, recorded_kind(self.record)
        if kind:
            labels = f"/{DATASET_NAMES[self.record.get('layout', 'nhwc')][1]}"
            y, kinds, named = y or labels, {labels: kind}, [*named, labels]
        with reading(self.path), closing(self):
            columns = columns_in(self.handle, len(self), self.x, named, kinds)
        if label_file:  # the groups lie beside the images
            group = columns.name_of("group", options.group)
            readers = {**listing.columns.readers, group: columns.readers[group]}
            return replace(listing, columns=replace(listing.columns, readers=readers))
        return Listing(self, columns, y)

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
        chunk_cache, known = self.handle.chunk_cache, self.targets
        self.close()
        with reading(self.path), closing(self):
            self._describe(self.handle.file)
        self.handle.chunk_cache = chunk_cache
        if len(self) < len(known.values):
            raise changed(self.path, "written anew")
        if not self._options.unlabelled:
            self.targets = grown_targets(self.listing(), self._options, self.y, known)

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
        """The chunks of a remote file. They are kept, since finding them takes many requests."""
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
