"""`benchlib.split_hdf5`: a train and a test file that share no row."""

import hashlib
import json
import os
import posixpath
import re
import sys
from collections.abc import Sequence
from contextlib import ExitStack, closing
from itertools import chain
from numbers import Real
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.lib.recfunctions import repack_fields

from benchlib.base.digest import digest
from benchlib.base.errors import BenchlibError, check_bool, check_choice, check_positive
from benchlib.base.progress import Bar
from benchlib.base.system import atomic
from benchlib.data.formats.hdf5.file import (
    Handle,
    check_filters,
    create,
    find_dataset,
    names_of,
    reading,
)
from benchlib.data.formats.hdf5.links import check_written, files_behind, refuse_outside_files
from benchlib.data.formats.hdf5.mirror import mirror, rows_per_block, tracks_order, walk
from benchlib.data.formats.location import Source, as_path
from benchlib.data.formats.outputs import check_may_replace, mark_untouched, provenance
from benchlib.data.formats.record import Record, read_record
from benchlib.data.local_files import open_bytes

# benchlib's record goes into the user block, the bytes before the HDF5 data, so that it adds no attribute.
_MARK = b"benchlib split "
_USER_BLOCK_BYTES = 512
_MOST_ROWS_HASHED_AT_ONCE = 1 << 16


def _value_bytes(value: Any) -> bytes:
    """Returns the bytes of a variable-length value, whose array holds pointers.

    Each part follows its length.
    """
    if isinstance(value, bytes):
        return value
    if not value.dtype.hasobject:
        return bytes(value.tobytes())
    parts = map(_value_bytes, [value[name] for name in value.dtype.names] if value.ndim == 0 else value.flat)
    return b"".join(len(part).to_bytes(8, "little") + part for part in parts)


def _row_bytes(block: np.ndarray) -> list[bytes]:
    if block.dtype.hasobject:
        return [_value_bytes(row) for row in block]
    if block.dtype.names:  # the padding between fields holds anything
        block = repack_fields(block, recurse=True)
    data, size = block.tobytes(), block.nbytes // len(block)
    return [data[row * size : (row + 1) * size] for row in range(len(block))]


def _hashes(keys: list[h5py.Dataset], budget: float) -> np.ndarray:
    """Returns the first 64 bits of each row's SHA-256. They rank rows as the whole digests do."""
    hashes = np.empty(len(keys[0]), np.uint64)
    step = min(rows_per_block(key, budget / 4 / len(keys)) for key in keys)
    with Bar("Hashing", len(hashes), " rows") as bar:
        for start in range(0, len(hashes), step):
            blocks = [key[start : start + step] for key in keys]
            for offset in range(0, len(blocks[0]), _MOST_ROWS_HASHED_AT_ONCE):
                columns = [_row_bytes(block[offset : offset + _MOST_ROWS_HASHED_AT_ONCE]) for block in blocks]
                digests = [hashlib.sha256(b"".join(row)).digest()[:8] for row in zip(*columns, strict=True)]
                hashes[start + offset :][: len(digests)] = np.frombuffer(b"".join(digests), ">u8")
                bar.update(len(digests))
    return hashes


def rows_for_test(hashes: np.ndarray, fraction: float, mode: str) -> np.ndarray:
    if mode == "threshold":
        return hashes < np.uint64(int(fraction * 2**64))
    wanted = int(len(hashes) * fraction)
    if not wanted:
        return np.zeros(len(hashes), bool)
    boundary = np.partition(hashes, wanted)[wanted]
    # The rows equal to the one at the boundary go to whichever side keeps the count closer, and none empty.
    masks = hashes < boundary, hashes <= boundary
    return min(masks, key=lambda mask: (mask.all() or not mask.any(), abs(int(mask.sum()) - wanted)))


def _user_block(path: Path, size: int) -> bytes:
    with open_bytes(path) as file:
        return file.read(size)


def _record_in(path: Path) -> Record:
    head = _user_block(path, _USER_BLOCK_BYTES)
    return read_record(head.removeprefix(_MARK).rstrip(b"\0"), path) if head.startswith(_MARK) else {}


def _check_outputs(source: Path, outputs: list[Path], made: Record, overwrite: bool) -> None:
    for path in filter(Path.exists, outputs):
        if path.samefile(source) or path.is_dir():
            what = "a folder" if path.is_dir() else "the input itself"
            raise BenchlibError(f"{path} is {what}. Give another output folder.")
        check_may_replace(path, made["source"], overwrite, _record_in)


def _check_pandas_objects(file: h5py.File, per_row: list[str]) -> None:
    """Refuses what pandas wrote.

    pandas and PyTables keep indexes, counts and pickled columns that would no longer match the rows.
    """
    for path, group in walk(file):
        if not isinstance(group, h5py.Group) or not any(name.startswith(f"{path}/") for name in per_row):
            continue
        kind = group.attrs.get("pandas_type")
        # The fixed format is plain arrays: the index, blocks of values, and the names of their columns.
        names_columns = "axis0|block\\d+_items" if kind == b"frame" else "(?!)"
        plain = kind in (b"frame", b"series") and all(
            (f"{path}/{name}" in per_row) != bool(re.fullmatch(names_columns, name))
            and item.attrs.get("freq", b"N.") == b"N."  # a pickled None
            for name, item in group.items()
        )
        if (kind is not None and not plain) or group.attrs.get("CLASS") == b"TINDEX":
            _refuse_pandas(file, path)
    for path in per_row:
        if f"_i_{posixpath.basename(path)}" in file[posixpath.dirname(path)]:
            _refuse_pandas(file, path)


def _refuse_pandas(file: h5py.File, path: str) -> None:
    raise BenchlibError(
        f"{path} in {file.filename} is from pandas or PyTables, with an index or columns that a split would "
        "spoil. Store the columns as plain datasets with h5py, or split the DataFrame itself."
    )


def _write(
    handle: Handle,
    outputs: list[Path],
    in_test: np.ndarray,
    per_row: list[str],
    budget: float,
    record: Record,
) -> None:
    source = handle.file
    head = _user_block(handle.path, source.userblock_size)
    if not head or head.startswith(_MARK):  # another program's user block, such as MATLAB's, is kept instead
        head = (_MARK + json.dumps(record).encode()).ljust(_USER_BLOCK_BYTES, b"\0")
    options = {"userblock_size": len(head), "track_order": tracks_order(source)}
    with atomic(outputs[1]) as test, atomic(outputs[0]) as train:
        with ExitStack() as stack:
            files = [stack.enter_context(create(path, **options)) for path in (train, test)]
            bar = stack.enter_context(Bar("Writing", len(in_test) * len(per_row), " rows"))
            mirror(
                source, list(zip(files, (~in_test, in_test), strict=True)), set(per_row), budget, bar.update
            )
        handle.check_unchanged()
        for path in (train, test):
            with path.open("r+b") as file:
                file.write(head)
                file.flush()
                os.fsync(file.fileno())
            mark_untouched(path, record)
        # Two renames are not one step. A crash between them must not pair a new train with an old test.
        outputs[1].unlink(missing_ok=True)


def split_hdf5(
    path: Source,
    out_dir: Source,
    *,
    test_fraction: float = 0.2,
    key: str | Sequence[str] = "X",
    mode: str = "rank",
    shared: str | Sequence[str] = (),
    memory_mb: float = 256,
    overwrite: bool = False,
    allow_outside: bool = False,
) -> tuple[Path, Path]:
    """Splits an HDF5 file so that equal rows are never on both sides, and returns the two new files' paths.

    Rows are ranked by the SHA-256 of their bytes in `key`. Every dataset with as many rows is split alike,
    and all else is copied to both files.

    Args:
        path: The HDF5 file, which is only read.
        out_dir: It gets train/NAME and test/NAME.
        test_fraction: The share of the rows that go to test.
        key: The dataset, or the list of them, that says which rows are equal.
        mode: rank gives test an exact count. With threshold, a row keeps its side as the file grows.
        shared: Datasets to copy whole, although they have as many rows as the key.
        memory_mb: How much data is held at a time.
        overwrite: Needed to replace anything but an untouched, earlier split of this file.
        allow_outside: Lets the file take its data from files outside its own folder.
    """
    source, folder = as_path("path", path), as_path("out_dir", out_dir)
    if isinstance(test_fraction, bool) or not isinstance(test_fraction, Real) or not 0 < test_fraction < 1:
        raise BenchlibError(f"test_fraction={test_fraction!r} is not valid. Give a number between 0 and 1.")
    check_choice("mode", mode, ("rank", "threshold"))
    check_bool("overwrite", overwrite)
    budget, fraction = check_positive("memory_mb", memory_mb) * 1e6, float(test_fraction)
    outputs = [folder / side / source.name for side in ("train", "test")]
    made = {"format_version": 1, "mode": mode, "test_fraction": fraction}
    made |= provenance(digest(str(source.resolve())))

    with closing(Handle(source)) as handle:
        file = handle.file
        _check_outputs(source, outputs, made, overwrite)
        if not allow_outside:
            refuse_outside_files(file, source)
        keys = [find_dataset(file, "key", name) for name in names_of("key", key)]
        count = len(keys[0]) if keys[0].shape else 0
        if not count or any(dataset.shape[:1] != (count,) for dataset in keys):
            shapes = ", ".join(f"{dataset.name} {dataset.shape}" for dataset in keys)
            raise BenchlibError(f"key needs datasets with one row per sample, but {source} has {shapes}.")
        whole = {
            find_dataset(file, "shared", name).id for name in (names_of("shared", shared) if shared else ())
        }
        datasets = {name: item for name, item in walk(file) if isinstance(item, h5py.Dataset)}
        per_row = [
            name
            for name, item in datasets.items()
            if item.shape and len(item) == count and item.id not in whole
        ]
        if whole & {dataset.id for dataset in keys}:
            raise BenchlibError("shared names the key, which has to be split. Leave it out.")
        for name in per_row:
            check_filters(datasets[name], source)
            if not datasets[name].is_scale:
                check_written(datasets[name])
        handle.watch(
            chain(*(files_behind(item) for item in datasets.values() if item.is_virtual or item.external))
        )
        _check_pandas_objects(file, per_row)

        with reading(source):
            in_test = rows_for_test(_hashes(keys, budget), fraction, mode)
        tested = int(in_test.sum())
        if tested in (0, count):
            empty = "train" if tested else "test"
            raise BenchlibError(
                f"test_fraction={fraction} would leave the {empty} side of {source} empty: "
                f"it has {count:,} rows, and equal ones stay together. Change the fraction or the key."
            )
        _write(
            handle,
            outputs,
            in_test,
            per_row,
            budget,
            made,
        )
    print(
        f"benchlib: train has {count - tested:,} rows ({1 - tested / count:.2%}), "
        f"test has {tested:,} ({tested / count:.2%})",
        file=sys.stderr,
    )
    return outputs[0], outputs[1]
