"""`benchlib.inspect`: how an HDF5 file is stored, and what to change."""

import math
from dataclasses import dataclass

import h5py
import numpy as np

from benchlib.errors import BenchlibError
from benchlib.formats.hdf5.file import filters_of, reading
from benchlib.formats.hdf5.read import MANY_ROWS, Hdf5Images
from benchlib.formats.source import Source, locate
from benchlib.order.quality import shuffle_quality

_FILTER_NAMES = {1: "gzip", 32000: "lzf", 32001: "blosc", 32004: "lz4", 32015: "zstd", 32026: "blosc2"}
_LEVELLED = (1, 32015)


@dataclass(frozen=True, repr=False)
class Inspection:
    x: str
    y: str
    samples: int
    classes: int
    layout: str  # "nhwc", "nchw", "nhw", or "jpeg" for encoded images
    shape: tuple[int, ...]
    chunks: tuple[int, ...] | None  # None for contiguous
    chunk_bytes: int | None  # uncompressed
    filters: tuple[str, ...]
    compression_ratio: float
    read_amplification: float  # bytes decompressed to read one image alone, over that image's bytes
    advice: tuple[str, ...]

    def __repr__(self) -> str:
        lines = {
            "images": f"{self.x} {self.shape}, {self.layout}",
            "labels": f"{self.y}, {self.samples:,} in {self.classes:,} classes",
            "chunks": f"{self.chunks}, {self.chunk_bytes:,} bytes each" if self.chunks else "contiguous",
            "filters": f"{', '.join(self.filters)}, ratio {self.compression_ratio:.2f}"
            if self.filters
            else "none",
            "read amplification": f"{round(self.read_amplification, 1):,g}x for a shuffled read",
        }
        advice = self.advice or ("Nothing to change.",)
        return "\n".join(
            [*(f"{name:<19} {text}" for name, text in lines.items()), *(f"- {a}" for a in advice)]
        )


def _filter_names(dataset: h5py.Dataset) -> tuple[str, ...]:
    return tuple(
        _FILTER_NAMES.get(code, name or str(code)) + (f":{values[0]}" if code in _LEVELLED and values else "")
        for code, values, name in filters_of(dataset)
    )


def _advice(images: Hdf5Images, dataset: h5py.Dataset, ratio: float, pieces: int) -> list[str]:
    advice, rows = [], images.chunk_rows
    if "gzip:0" in _filter_names(dataset):
        advice.append(
            "gzip level 0 compresses nothing, yet makes every read go through a whole chunk. h5py writes it "
            "for compression=False. Convert with compression=None."
        )
    elif images.filtered and ratio < 1.1:
        advice.append(
            f"The filters save {max(0, 1 - 1 / ratio):.0%} of the size. Convert with compression=None."
        )
    if images.slow_to_shuffle:
        advice.append(
            f"A shuffled read decompresses {rows:,} images to deliver one. Convert with chunk=1, or load "
            "with benchlib, which shuffles such a file chunk by chunk."
        )
        if shuffle_quality(images.labels, min(rows, 64)) < 0.75:
            advice.append(
                "Its chunks are sorted by class, so that mixes classes badly. Convert with shuffle=True."
            )
    elif images.filtered and rows > 1:
        advice.append(f"A shuffled read decompresses {rows} images to deliver one. Convert with chunk=1.")
    elif (
        rows >= MANY_ROWS and math.prod(dataset.chunks) <= dataset.id.get_access_plist().get_chunk_cache()[1]
    ):
        advice.append(
            "These chunks fit h5py's chunk cache, so it reads a whole one for each image. In your own code, "
            "open the file with rdcc_nbytes=0, as benchlib does."
        )
    if pieces > 1:
        advice.append(
            f"Each image is cut into {pieces:,} chunks. Convert with chunk=1 to read it in one piece."
        )
    return advice


def inspect(path: Source, *, x: str | None = None, y: str | None = None) -> Inspection:
    """Reports how an HDF5 file stores its images, what a shuffled read costs, and what to change."""
    where = locate(path)
    file_path, format = where.path, where.format
    if format != Hdf5Images.format:
        raise BenchlibError(f"{file_path} is not an HDF5 file. Give one, or make one with benchlib.convert.")
    images = Hdf5Images(file_path, x, y)
    with reading(file_path), h5py.File(file_path, "r") as file:
        dataset = file[images.x]
        chunks, encoded = dataset.chunks, images.offsets is not None
        chunk_bytes, image_bytes = math.prod(chunks) if chunks else None, dataset.size / len(images)
        pieces = 1 if encoded or not chunks else int(np.prod(np.ceil(np.divide(dataset.shape, chunks))[1:]))
        amplification = 1.0
        if images.filtered and chunk_bytes:
            amplification = pieces * chunk_bytes / image_bytes
        ratio = dataset.size / max(1, dataset.id.get_storage_size())
        return Inspection(
            x=images.x,
            y=images.y,
            samples=len(images),
            classes=len(images.classes),
            layout="jpeg" if encoded else images.layout,
            shape=dataset.shape,
            chunks=chunks,
            chunk_bytes=chunk_bytes,
            filters=_filter_names(dataset),
            compression_ratio=ratio,
            read_amplification=amplification,
            advice=tuple(_advice(images, dataset, ratio, pieces)),
        )
