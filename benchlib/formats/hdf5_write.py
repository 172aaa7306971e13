"""Writing labelled images to HDF5. docs/formats.md has the layouts."""

import io
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import h5py
import numpy as np
import psutil

from benchlib.data.decode import to_array
from benchlib.data.samples import Samples
from benchlib.errors import BenchlibError
from benchlib.formats.codecs import filter_arguments
from benchlib.formats.storage import Storage
from benchlib.formats.version import write_record
from benchlib.parallel import ordered_map, spans
from benchlib.progress import ConversionBar

DATASET_NAMES = {"nhwc": ("imgs", "labels"), "nchw": ("data", "label")}

_IMAGES_PER_TASK = 16
_JPEG_CHUNK_BYTES = 1 << 16
_MOST_CHUNK_BYTES = (1 << 32) - 1  # HDF5 1.x cannot read larger ones


def _filtered(dataset: h5py.Dataset, start: int, chunk: np.ndarray) -> tuple[int, bytes]:
    try:
        dataset[start : start + len(chunk)] = chunk
    except OSError as error:
        # On HDF5 2, the Blosc2 filter fails on a chunk that it makes larger. The mask stores it unfiltered.
        if "too small after filter" not in str(error):
            raise
        return 1, chunk.tobytes()
    return dataset.id.read_direct_chunk((start, 0, 0, 0))


@dataclass(frozen=True)
class _Rows:
    """Makes the rows of the image dataset, in a worker process."""

    samples: Samples
    storage: Storage
    order: np.ndarray

    def pixels(self, row: int) -> np.ndarray:
        pixels = to_array(self.storage.fitted(self.samples.image(self.order[row])))
        return pixels.transpose(2, 0, 1) if self.storage.layout == "nchw" else pixels

    def block(self, shape: tuple[int, ...], rows: range, padded_to: int = 0) -> np.ndarray:
        block = np.zeros((max(len(rows), padded_to), *shape), np.uint8)
        for slot, row in enumerate(rows):
            pixels = self.pixels(row)
            if pixels.shape != shape:
                first, other = (self.samples.name(self.order[i]) for i in (0, row))
                raise BenchlibError(
                    f"Raw HDF5 needs images of one shape, but {first} gives {shape} and {other} gives "
                    f"{pixels.shape}. Give a size with fit='crop' or 'stretch', or use encoding='jpeg'."
                )
            block[slot] = pixels
        return block

    def compressed(self, chunks: tuple[int, ...], rows: range) -> list[tuple[int, bytes]]:
        """Each chunk's filter mask and bytes.

        HDF5 compresses under a lock, so each worker does it in a file of its own, held in memory.
        """
        starts = range(0, len(rows), chunks[0])
        block = self.block(chunks[1:], rows, len(starts) * chunks[0])
        with h5py.File(io.BytesIO(), "w", rdcc_nbytes=0) as scratch:
            filters = filter_arguments(self.storage.compression)
            dataset = scratch.create_dataset("x", block.shape, np.uint8, chunks=chunks, **filters)
            return [_filtered(dataset, start, block[start : start + chunks[0]]) for start in starts]

    def encoded(self, rows: range) -> list[bytes]:
        return [self.storage.jpeg(self.samples, self.order[row], plain=False)[0] for row in rows]


def _write_raw(file: h5py.File, rows: _Rows, workers: int, bar: ConversionBar) -> None:
    storage, count, shape = rows.storage, len(rows.order), rows.pixels(0).shape
    chunks = (min(storage.chunk, count), *shape) if storage.chunk else None
    if chunks and math.prod(chunks) > _MOST_CHUNK_BYTES:
        most = _MOST_CHUNK_BYTES // math.prod(shape)
        raise BenchlibError(f"chunk={storage.chunk} makes chunks of over 4 GiB. Use at most {most}.")
    name, filters = DATASET_NAMES[storage.layout][0], filter_arguments(storage.compression)
    dataset = file.create_dataset(name, (count, *shape), np.uint8, chunks=chunks, **filters)

    if not (chunks and filters):
        tasks = spans(count, _IMAGES_PER_TASK)
        blocks = ordered_map(partial(rows.block, shape), tasks, min(workers, len(tasks)))
        for task, block in zip(tasks, blocks, strict=True):
            with bar.saving(len(task), block.nbytes):
                dataset[task.start : task.stop] = block
        return

    tasks = spans(count, chunks[0] * max(1, _IMAGES_PER_TASK // chunks[0]))
    # A chunk is in memory about four times on its way: as pixels, in HDF5, compressed, and in transit.
    affordable = psutil.virtual_memory().available // 2 // (4 * math.prod(chunks))
    results = ordered_map(partial(rows.compressed, chunks), tasks, min(workers, len(tasks), affordable))
    for task, result in zip(tasks, results, strict=True):
        with bar.saving(len(task), sum(len(data) for _, data in result)):
            for start, (mask, data) in zip(task[:: chunks[0]], result, strict=True):
                dataset.id.write_direct_chunk((start, 0, 0, 0), data, mask)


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


@contextmanager
def _create(path: Path) -> Iterator[h5py.File]:
    # Nobody else knows this name, and forked workers would inherit a lock. Without a chunk cache, a full
    # disk shows in the write that meets it, and not later in a destructor that cannot raise.
    file = h5py.File(path, "w", locking=False, rdcc_nbytes=0)
    try:
        yield file
    except BaseException:
        with suppress(Exception):
            file.close()
        raise
    try:
        file.close()
    except RuntimeError as error:
        raise OSError(str(error)) from error


def write_hdf5(samples: Samples, path: Path, storage: Storage, workers: int) -> None:
    rows = _Rows(samples, storage, storage.rows(len(samples)))
    with _create(path) as file, ConversionBar(len(samples)) as bar:
        (_write_jpeg if storage.encoding == "jpeg" else _write_raw)(file, rows, workers, bar)
        file[DATASET_NAMES[storage.layout][1]] = samples.labels[rows.order]
        # A folder name need not be valid UTF-8. Its bytes are kept as they are.
        names = [name.encode(errors="surrogateescape") for name in samples.classes]
        file.create_dataset("classes", (len(names),), h5py.string_dtype(), names)
        file.attrs["benchlib"] = write_record(exif=samples.exif, **storage.record("hdf5"))
