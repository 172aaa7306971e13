"""Writing labelled images to HDF5. docs/formats.md has the layouts."""

import io
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from benchlib.base.errors import BenchlibError, check_choice, check_int
from benchlib.base.limits import free_memory
from benchlib.base.parallel import bulk_map, ordered_map, spans
from benchlib.base.progress import ConversionBar
from benchlib.data.decoding.decode import to_array
from benchlib.data.fetching import fetched_in_turn
from benchlib.data.formats.hdf5.codecs import filter_arguments, parse_codec
from benchlib.data.formats.hdf5.file import create
from benchlib.data.formats.record import Record
from benchlib.data.formats.storage import ImageStorage
from benchlib.data.samples import Samples

DATASET_NAMES = {"nhwc": ("imgs", "labels"), "nchw": ("data", "label")}

_IMAGES_PER_TASK, _FEATURE_BYTES_PER_TASK = 16, 1 << 16
_JPEG_CHUNK_BYTES = 1 << 16
_MOST_CHUNK_BYTES = (1 << 32) - 1  # HDF5 1.x cannot read larger ones


@dataclass(frozen=True)
class Hdf5Storage(ImageStorage):
    layout: str = "nhwc"
    chunk: int | None = 1
    compression: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("layout", self.layout, DATASET_NAMES)
        object.__setattr__(self, "chunk", None if self.chunk is None else check_int("chunk", self.chunk, 1))
        object.__setattr__(self, "compression", parse_codec(self.compression))
        if self.compression and self.encoding == "jpeg":
            raise BenchlibError(f"JPEG is compressed already. Leave out compression={self.compression!r}.")
        if self.chunk is None and self.compression:
            raise BenchlibError(
                f"HDF5 cannot compress contiguous data. Give a chunk for compression={self.compression!r}."
            )

    @property
    def needs_one_shape(self) -> bool:
        return self.encoding == "raw"

    @property
    def takes_bands(self) -> bool:
        return self.encoding == "raw"

    @classmethod
    def without_effect(cls, given: Mapping[str, Any]) -> tuple[str, ...]:
        return ("layout", "chunk", "compression") if given.get("encoding") == "jpeg" else ("quality",)


def _room(chunk_bytes: int) -> int:
    """Returns the most bytes that a stored chunk takes. A codec makes noise slightly larger."""
    return int(1.02 * chunk_bytes) + 4096


def _corner(dataset: h5py.Dataset, row: int) -> tuple[int, ...]:
    return (row, *[0] * (dataset.ndim - 1))


def _filtered(dataset: h5py.Dataset, start: int, chunk: np.ndarray, out: np.ndarray) -> tuple[int, int]:
    """Puts the chunk into `out` as the file stores it, and returns its filter mask and its size."""
    try:
        dataset[start : start + len(chunk)] = chunk
    except OSError as error:
        # On HDF5 2, the Blosc2 filter fails on a chunk that it makes larger. The mask stores it unfiltered.
        if "too small after filter" not in str(error):
            raise
        out[: chunk.nbytes] = chunk.reshape(-1).view(np.uint8)
        return 1, chunk.nbytes
    mask, data = dataset.id.read_direct_chunk(_corner(dataset, start), out=out)
    return mask, len(data)


@dataclass(frozen=True)
class _Rows:
    """Makes the rows of the image dataset, in a worker process."""

    samples: Samples
    storage: Hdf5Storage
    order: np.ndarray

    def pixels(self, index: int) -> np.ndarray:
        samples = self.samples
        if samples.are_features:
            return samples.array(index).reshape(-1)
        pixels = (
            to_array(self.storage.fitted(samples.image(index)))
            if samples.are_pictures
            else samples.array(index)
        )
        return pixels.transpose(2, 0, 1) if self.storage.layout == "nchw" else pixels

    def block(self, shape: tuple[int, ...], rows: range, out: np.ndarray) -> None:
        slots = out.view(self.samples.dtype).reshape(-1, *shape)
        for index, slot in zip(fetched_in_turn(self.samples, self.order[rows]), slots, strict=False):
            pixels = self.pixels(index)
            if pixels.shape != shape:
                first, other = map(self.samples.name, (self.order[0], index))
                raise BenchlibError(
                    f"Raw HDF5 needs images of one shape, but {first} gives {shape} and {other} gives "
                    f"{pixels.shape}. Give a size with fit='crop' or 'stretch', or use encoding='jpeg'."
                )
            slot[...] = pixels

    def compressed(self, chunks: tuple[int, ...], rows: range, out: np.ndarray) -> list[tuple[int, int]]:
        """Puts compressed chunks into `out`.

        HDF5 compresses under a lock, so each worker does it in a file of its own, held in memory.
        """
        starts = range(0, len(rows), chunks[0])
        block = np.zeros((len(starts) * chunks[0], *chunks[1:]), self.samples.dtype)
        self.block(chunks[1:], rows, block)
        with h5py.File(io.BytesIO(), "w", rdcc_nbytes=0) as scratch:
            filters = filter_arguments(self.storage.compression)
            dataset = scratch.create_dataset("x", block.shape, block.dtype, chunks=chunks, **filters)
            slots = zip(starts, out.reshape(-1, _room(block[: chunks[0]].nbytes)), strict=False)
            return [
                _filtered(dataset, start, block[start : start + chunks[0]], slot) for start, slot in slots
            ]

    def encoded(self, rows: range) -> list[bytes]:
        indices = fetched_in_turn(self.samples, self.order[rows])
        return [self.storage.jpeg(self.samples, index, plain=False)[0] for index in indices]


def _write_raw(file: h5py.File, rows: _Rows, workers: int, bar: ConversionBar) -> None:
    storage, count, shape = rows.storage, len(rows.order), rows.pixels(rows.order[0]).shape
    chunks = (min(storage.chunk, count), *shape) if storage.chunk else None
    dtype = rows.samples.dtype
    row_bytes = math.prod(shape) * dtype.itemsize
    if chunks and chunks[0] > (most := _MOST_CHUNK_BYTES // row_bytes):
        raise BenchlibError(f"chunk={storage.chunk} makes chunks of over 4 GiB. Use at most {most}.")
    name, filters = DATASET_NAMES[storage.layout][0], filter_arguments(storage.compression)
    dataset = file.create_dataset(name, (count, *shape), dtype, chunks=chunks, **filters)
    dataset.attrs.update(rows.samples.attributes)

    task_rows = _IMAGES_PER_TASK
    if rows.samples.are_features:
        task_rows = max(task_rows, _FEATURE_BYTES_PER_TASK // row_bytes)

    if not (chunks and filters):
        tasks = spans(count, task_rows)
        blocks = bulk_map(partial(rows.block, shape), tasks, workers, task_rows * row_bytes)
        for task, (_, block) in zip(tasks, blocks, strict=True):
            with bar.saving(len(task), len(task) * row_bytes):
                dataset[task.start : task.stop] = block.view(dtype).reshape(-1, *shape)[: len(task)]
        return

    per_task = max(1, task_rows // chunks[0])
    tasks = spans(count, chunks[0] * per_task)
    # A chunk is in memory about six times on its way: as pixels, in HDF5's buffers, stored, and handed over.
    affordable = free_memory() // 2 // (6 * chunks[0] * row_bytes)
    results = bulk_map(
        partial(rows.compressed, chunks),
        tasks,
        min(workers, affordable),
        per_task * _room(chunks[0] * row_bytes),
    )
    for task, (stored, slots) in zip(tasks, results, strict=True):
        with bar.saving(len(task), sum(size for _, size in stored)):
            for start, (mask, size), slot in zip(
                task[:: chunks[0]], stored, slots.reshape(per_task, -1), strict=False
            ):
                dataset.id.write_direct_chunk(_corner(dataset, start), slot[:size], mask)


def _write_jpeg(file: h5py.File, rows: _Rows, workers: int, bar: ConversionBar) -> None:
    flat = file.create_dataset("jpeg", (0,), np.uint8, maxshape=(None,), chunks=(_JPEG_CHUNK_BYTES,))
    sizes = np.zeros(len(rows.order) + 1, np.int64)
    tasks = spans(len(rows.order), _IMAGES_PER_TASK)
    for task, images in zip(tasks, ordered_map(rows.encoded, tasks, min(workers, len(tasks))), strict=True):
        data = np.frombuffer(b"".join(images), np.uint8)
        with bar.saving(len(task), data.nbytes):
            flat.resize((len(flat) + len(data),))
            flat[-len(data) :] = data
        sizes[task.start + 1 : task.stop + 1] = [len(image) for image in images]
    file["offsets"] = sizes.cumsum()


def write_hdf5(samples: Samples, path: Path, storage: Hdf5Storage, workers: int, record: Record) -> None:
    rows = _Rows(samples, storage, storage.rows(len(samples)))
    with create(path) as file, ConversionBar(len(samples)) as bar:
        (_write_jpeg if storage.encoding == "jpeg" else _write_raw)(file, rows, workers, bar)
        file[DATASET_NAMES[storage.layout][1]] = samples.labels[rows.order]
        # A folder name need not be valid UTF-8. Its bytes are kept as they are.
        names = [name.encode(errors="surrogateescape") for name in samples.classes]
        file.create_dataset("classes", (len(names),), h5py.string_dtype(), names)
        file.attrs["benchlib"] = json.dumps(record)
