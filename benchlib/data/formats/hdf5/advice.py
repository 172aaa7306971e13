"""How an HDF5 file is stored, and what to change."""

import math
from collections.abc import Iterator
from typing import Any

import h5py
import numpy as np

from benchlib.data.formats.hdf5.file import filters_of, open_file, reading
from benchlib.data.formats.hdf5.read import MANY_ROWS, Hdf5Images
from benchlib.data.targets import Targets
from benchlib.order.quality import POOR_MIX, shuffle_quality

_FILTER_NAMES = {1: "gzip", 32000: "lzf", 32001: "blosc", 32004: "lz4", 32015: "zstd", 32026: "blosc2"}
_LEVELLED = (1, 32015)


def _filter_names(dataset: h5py.Dataset) -> tuple[str, ...]:
    return tuple(
        _FILTER_NAMES.get(code, name or str(code)) + (f":{values[0]}" if code in _LEVELLED and values else "")
        for code, values, name in filters_of(dataset)
    )


def _usual_cache_bytes() -> int:
    return int(h5py.h5p.create(h5py.h5p.FILE_ACCESS).get_cache()[2])


def _advice_on_codec(images: Hdf5Images, dataset: h5py.Dataset, ratio: float) -> Iterator[str]:
    could_shuffle_bytes = dataset.dtype.itemsize > 1 and dataset.compression in ("gzip", "lzf")
    if "gzip:0" in _filter_names(dataset):
        yield (
            "gzip level 0 compresses nothing, yet makes every read go through a whole chunk. h5py writes it "
            "for compression=False. Convert with compression=None."
        )
    elif could_shuffle_bytes and not dataset.shuffle:
        yield (
            f"Values of {dataset.dtype.itemsize} bytes often compress better with their bytes shuffled. Try "
            f"compression='shuffle+{dataset.compression}', as compression.ipynb does."
        )
    elif images.filtered and ratio < 1.1:
        yield f"The filters save {max(0, 1 - 1 / ratio):.0%} of the size. Convert with compression=None."


def advice_on_sorted_blocks(targets: Targets, rows: int, blocks: str) -> list[str]:
    """Returns a sentence of advice if the `blocks` of a file, of that many rows, are sorted by its target."""
    if shuffle_quality(targets.strata, min(rows, 64)) >= POOR_MIX:
        return []
    by = "target" if targets.kind == "float" else "class"
    return [f"Its {blocks} are sorted by {by}, so that mixes badly. Convert with shuffle=True."]


def _advice_on_chunks(images: Hdf5Images, pieces: int) -> Iterator[str]:
    rows, sample = images.chunk_rows, "row" if images.are_features else "image"
    # A chunk for each row of features would take longer to look up than to read.
    cure = "Convert with chunk=None" if images.are_features else "Convert with chunk=1"
    cost = f"A shuffled read decompresses {rows:,} {sample}s to deliver one."
    if images.slow_to_shuffle:
        yield f"{cost} {cure}, or load with benchlib, which shuffles such a file chunk by chunk."
        if images.targets.kind == "float":
            yield (
                "Each draw of a histogram sampler costs as much. load_regression reads its draws chunk by "
                "chunk, and so does load with sampling='histogram' and order='chunk-aware'."
            )
        yield from advice_on_sorted_blocks(images.targets, rows, "chunks")
    elif images.filtered and rows > 1:
        yield f"{cost} {cure}."
    elif rows >= MANY_ROWS and rows * images.row_bytes / pieces <= _usual_cache_bytes():
        yield (
            f"These chunks fit h5py's chunk cache, so it reads a whole one for each {sample}. In your own "
            "code, open the file with rdcc_nbytes=0, as benchlib does."
        )
    if pieces > 1:
        yield f"Each {sample} is cut into {pieces:,} chunks. {cure} to read it in one piece."


def how_it_is_stored(images: Hdf5Images) -> dict[str, Any]:
    """Fields of an `Inspection`."""
    with reading(images.path), open_file(images.path) as file:
        dataset = file[images.x]
        chunks, encoded = dataset.chunks, images.are_encoded
        chunk_bytes = math.prod(chunks) * dataset.dtype.itemsize if chunks else None
        pieces = 1 if encoded or not chunks else int(np.prod(np.ceil(np.divide(dataset.shape, chunks))[1:]))
        ratio = 1.0 if dataset.dtype.hasobject else dataset.nbytes / max(1, dataset.id.get_storage_size())
        amplification = pieces * (chunk_bytes or 0) * len(images) / dataset.nbytes if images.filtered else 1.0
        return {
            "layout": "jpeg" if encoded else images.layout,
            "shape": dataset.shape,
            "chunks": chunks,
            "chunk_bytes": chunk_bytes,
            "filters": _filter_names(dataset),
            "compression_ratio": ratio,
            "read_amplification": amplification,
            "advice": (*_advice_on_codec(images, dataset, ratio), *_advice_on_chunks(images, pieces)),
        }
