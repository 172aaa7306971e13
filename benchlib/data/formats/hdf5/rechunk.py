"""Copies an HDF5 file with other chunks, another codec or another order, and changes nothing else."""

import json
from collections.abc import Mapping, Sequence
from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from benchlib.base.digest import digest
from benchlib.base.errors import BenchlibError, check_int
from benchlib.base.progress import Bar
from benchlib.base.system import atomic, scratch
from benchlib.data.formats.hdf5.codecs import filter_arguments, parse_codec
from benchlib.data.formats.hdf5.columns import find_images, image_datasets
from benchlib.data.formats.hdf5.file import Handle, check_filters, create, filters_of, open_file, reading
from benchlib.data.formats.hdf5.links import files_behind, refuse_outside_files
from benchlib.data.formats.hdf5.mirror import (
    create_like,
    mirror,
    read_rows,
    rows_per_block,
    tracks_order,
    walk,
    write_rows,
)
from benchlib.data.formats.hdf5.read import HASHES_ATTRIBUTE
from benchlib.data.formats.outputs import check_may_replace, mark_untouched, provenance
from benchlib.data.formats.record import Record, hashes_in, packed_hashes, read_record
from benchlib.data.local_files import open_bytes
from benchlib.data.samples import name_hashes
from benchlib.order.shuffle import listed_permutation

RECHUNKING = {"chunk", "compression", "preshuffle", "preshuffle_seed"}
_BLOCK_BYTES = 256e6
_MARK = b"benchlib "


def rechunkable_datasets(path: Path, x: str | None) -> list[str]:
    """Returns the datasets of pixels that `x` means. There are none in a file of encoded images."""
    with reading(path), open_file(path) as file:
        names = list(image_datasets(file)) if x is None else [find_images(file, path, x)]
        return [name for name in names if file[name].ndim > 1]


def _record_in_comment(path: Path) -> Record:
    """Returns the record of a rechunked file.

    The root group's comment is no attribute, so that no program takes it for part of the data.
    """
    with reading(path), open_file(path) as file:
        comment = file["/"].id.get_comment(b".")
    return read_record(comment.removeprefix(_MARK), path) if comment.startswith(_MARK) else {}


def _create_rechunked(
    source: h5py.Dataset, file: h5py.File, path: str, options: Mapping[str, Any]
) -> h5py.Dataset:
    chunks = source.chunks
    if "chunk" in options:
        rows = options["chunk"] and min(check_int("chunk", options["chunk"], 1), len(source))
        chunks = None if rows is None else (rows, *source.shape[1:])
    keeps_filters = "compression" not in options and chunks is not None and bool(filters_of(source))
    filters = {} if keeps_filters else filter_arguments(parse_codec(options.get("compression")))
    if chunks is None and filters:
        if "chunk" in options:
            raise BenchlibError("HDF5 cannot compress contiguous data. Give a chunk.")
        chunks = (1, *source.shape[1:])
    if keeps_filters:
        properties = source.id.get_create_plist()
        properties.set_chunk(chunks)
        file[path] = h5py.Dataset(
            h5py.h5d.create(file.id, None, source.id.get_type().copy(), source.id.get_space(), properties)
        )
        return file[path]
    limits = {"maxshape": source.maxshape} if chunks else {}
    stored_type = h5py.Datatype(source.id.get_type().copy())
    return file.create_dataset(
        path, source.shape, stored_type, chunks=chunks, fillvalue=source.fillvalue, **limits, **filters
    )


def _copy(source: h5py.File, dest: h5py.File, images: Sequence[str], options: Mapping[str, Any]) -> None:
    def create_one(dataset: h5py.Dataset, file: h5py.File, path: str, rows: int) -> h5py.Dataset:
        if path in images:
            return _create_rechunked(dataset, file, path, options)
        return create_like(dataset, file, path, rows)

    with Bar("Copying", sum(len(source[name]) for name in images)) as bar:
        mirror(source, [(dest, None)], images, _BLOCK_BYTES, bar.update, create_one)


def _shuffled_copy(
    source: h5py.File, dest: h5py.File, images: Sequence[str], options: Mapping[str, Any], plain: Path
) -> np.ndarray:
    """Shuffles every dataset that has a row for each image, and returns that order."""
    count = len(source[images[0]])
    if len(images) > 1:
        raise BenchlibError(f"Several datasets in {source.filename} could be the images. Choose with x=.")
    order = listed_permutation(count, check_int("seed", options.get("preshuffle_seed", 0), 0), 0)
    per_row = [
        path
        for path, item in walk(source)
        if isinstance(item, h5py.Dataset) and item.shape and len(item) == count
    ]
    per_row = [path for path in per_row if path != "/classes" or "benchlib" not in source.attrs]
    # A shuffled read of large chunks would decompress one for each row, so the rows are unpacked first.
    with create(plain) as unpacked:
        _copy(source, unpacked, images, {"chunk": None, "compression": None})

        def create_one(dataset: h5py.Dataset, file: h5py.File, path: str, rows: int) -> h5py.Dataset:
            made = (
                _create_rechunked(dataset, file, path, options)
                if path in images
                else create_like(dataset, file, path, rows)
            )
            if path in per_row:
                rows_from, step = unpacked[path], rows_per_block(made, _BLOCK_BYTES / 2)
                whole = None if path in images else read_rows(rows_from, 0, count)
                for start in range(0, count, step):
                    some = order[start : start + step]
                    block = (
                        whole[some]
                        if whole is not None
                        else np.concatenate([read_rows(rows_from, row, 1) for row in some.tolist()])
                    )
                    write_rows(made, start, block)
            return made

        mirror(
            source,
            [(dest, np.zeros(count, bool))],
            per_row,
            _BLOCK_BYTES,
            lambda rows: None,
            lambda dataset, file, path, rows: create_one(dataset, file, path, len(dataset)),
        )
    return order


def _note_changes(file: h5py.File, images: str, options: Mapping[str, Any], order: np.ndarray | None) -> None:
    """Keeps benchlib's record true, and lets each shuffled sample keep its side under `val_fraction`."""
    record = read_record(file.attrs["benchlib"], Path(file.filename)) if "benchlib" in file.attrs else {}
    if order is not None:
        noted = record if "name_hashes" in record else {"name_hashes": file.attrs.get(HASHES_ATTRIBUTE, "")}
        hashes = hashes_in([noted], len(order))
        packed = packed_hashes((name_hashes(range(len(order))) if hashes is None else hashes)[order])
        if "name_hashes" in record:
            record["name_hashes"] = packed
        else:
            file.attrs[HASHES_ATTRIBUTE] = packed
    if record:
        changes = {**options, "chunk": file[images].chunks and file[images].chunks[0]}
        changes["compression"] = parse_codec(options.get("compression", record.get("compression")))
        kept = {name: value for name, value in record.items() if name not in ("source", "written")}
        file.attrs["benchlib"] = json.dumps(kept | changes)


def rechunk(
    source: Path,
    dest: Path,
    images: Sequence[str],
    options: Mapping[str, Any],
    overwrite: bool,
    allow_outside: bool,
) -> Path:
    """Writes `source` to `dest` with the `options` for its datasets `images`. All names and values stay."""
    made = {"format_version": 1, **provenance(digest(str(source), "rechunked"))}
    if dest.is_dir() or (dest.exists() and dest.samefile(source)):
        raise BenchlibError(
            f"{dest} is {'a folder' if dest.is_dir() else 'the source itself'}. Give another name."
        )
    check_may_replace(dest, made["source"], overwrite, _record_in_comment)
    with closing(Handle(source)) as handle, atomic(dest) as unfinished:
        with reading(source):
            file = handle.file
            if not allow_outside:
                refuse_outside_files(file, source)
            handle.watch(chain(*(files_behind(file[name]) for name in images)))
            for name in images:
                check_filters(file[name], source)
        block = {"userblock_size": file.userblock_size} if file.userblock_size else {}
        with create(unfinished, track_order=tracks_order(file), **block) as copy:
            order = None
            if options.get("preshuffle"):
                with scratch(dest) as plain:
                    order = _shuffled_copy(file, copy, images, options, plain)
            else:
                _copy(file, copy, images, options)
            _note_changes(copy, images[0], options, order)
            copy["/"].id.set_comment(b".", _MARK + json.dumps(made).encode())
        with open_bytes(source) as original, unfinished.open("r+b") as output:
            output.write(original.read(file.userblock_size))
        handle.check_unchanged()
        mark_untouched(unfinished, made)
    return dest
