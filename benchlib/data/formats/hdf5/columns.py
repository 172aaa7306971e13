"""The datasets of an HDF5 file that hold images, and those that have a row for each image."""

import math
import posixpath
import warnings
from collections.abc import Mapping, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

import h5py
import numpy as np

from benchlib.base.errors import BenchlibError, listed
from benchlib.data.columns import Column, Columns
from benchlib.data.formats.hdf5.file import Handle, broken_links, datasets_in, packing_of, reading
from benchlib.data.formats.hdf5.links import check_written, files_behind
from benchlib.data.meaning.label_column import is_like_a_label
from benchlib.data.remote.path import is_remote
from benchlib.data.split_words import side_of

_MAGIC_NUMBERS = (b"\xff\xd8\xff", b"\x89PNG", b"RIFF", b"GIF8", b"II*\0", b"MM\0*")


def row_as_bytes(row: object) -> bytes:
    return row if isinstance(row, bytes) else np.asarray(row).tobytes()


def holds_image_files(dataset: h5py.Dataset) -> bool:
    """Returns whether each row of a dataset has the bytes of an image file."""
    if dataset.ndim != 1 or not len(dataset) or dataset.dtype.kind not in "OSV" or dataset.dtype.names:
        return False
    readable = not dataset.dtype.hasobject or h5py.check_vlen_dtype(dataset.dtype) is not None
    return readable and row_as_bytes(dataset[0]).startswith(_MAGIC_NUMBERS)


def _is_flat(dataset: h5py.Dataset) -> bool:
    return dataset.ndim > 0 and math.prod(dataset.shape[1:]) == 1


def _is_text(dataset: h5py.Dataset) -> bool:
    return bool(h5py.check_string_dtype(dataset.dtype)) and not holds_image_files(dataset)


def _variables_in(file: h5py.File) -> dict[str, h5py.Dataset]:
    """Returns a file's datasets, without the empty one that netCDF makes for each dimension."""
    marker = b"This is a netCDF dimension but not"
    return {
        n: d
        for n, d in datasets_in(file).items()
        if not row_as_bytes(d.attrs.get("NAME", b"")).startswith(marker)
    }


def _looks_like_images(dataset: h5py.Dataset) -> bool:
    return (dataset.ndim in (3, 4) and dataset.dtype.kind in "uif") or holds_image_files(dataset)


def _looks_like_features(dataset: h5py.Dataset) -> bool:
    return dataset.ndim == 2 and dataset.dtype.kind in "uif"


def _feature_datasets(file: h5py.File) -> dict[str, h5py.Dataset]:
    """Returns the datasets shaped (N, features) that are not named like labels."""
    return {
        f"/{name}": dataset
        for name, dataset in _variables_in(file).items()
        if _looks_like_features(dataset) and not _is_flat(dataset) and not is_like_a_label(name)
    }


def _described(datasets: Mapping[str, h5py.Dataset]) -> str:
    return listed([f"{name} {d.shape} {d.dtype}" for name, d in datasets.items()], 30) or "no datasets"


def image_datasets(file: h5py.File) -> dict[str, h5py.Dataset]:
    """Returns the datasets that could hold the images, by their paths, or else those of features."""
    found = {
        f"/{name}": dataset for name, dataset in _variables_in(file).items() if _looks_like_images(dataset)
    }
    return (
        {name: d for name, d in found.items() if d.ndim == 1 or d.size > len(d)}
        or found
        or _feature_datasets(file)
    )


def find_images(file: h5py.File, path: Path, x: str | None) -> str:
    """Returns the path of the dataset `x`, or of the only one that could hold the images."""
    named = None if x is None else file.get(x)
    if x and isinstance(named, h5py.Dataset) and (_looks_like_images(named) or _looks_like_features(named)):
        return f"/{x.lstrip('/')}"
    candidates, wanted = image_datasets(file), "numbers in 2 to 4 dimensions, or an image file in each row"
    if x is None and len(candidates) == 1:
        return next(iter(candidates))
    if x is not None:
        problem = f"x={x!r} is not a dataset of images ({wanted}) in {path}"
    elif candidates:
        problem = f"Several datasets in {path} could be the images"
    else:
        problem = f"No dataset in {path} holds images ({wanted})"
    fix = "Choose with x= from" if candidates else "It has"
    raise BenchlibError(
        f"{problem}. {fix}: {_described(candidates or _variables_in(file))}.{broken_links(file)}"
    )


def _is_a_column(dataset: h5py.Dataset) -> bool:
    if dataset.dtype.kind in "uibf":
        return dataset.ndim == 2 or _is_flat(dataset)
    return _is_flat(dataset) and _is_text(dataset)


def _texts_in(dataset: h5py.Dataset, count: int) -> list[str]:
    return list(dataset.asstr("utf-8", "surrogateescape")[:count].reshape(-1))


def _class_names(file: h5py.File, name: str, values: np.ndarray) -> list[str]:
    """Returns the strings of a dataset with `class` in its name, beside the labels or at the root."""
    named = {
        own: item
        for place in dict.fromkeys((file[posixpath.dirname(name)], file["/"]))
        for own in place
        if "class" in own.lower() and isinstance(item := place.get(own), h5py.Dataset)
        if item.ndim == 1 and _is_text(item)
    }
    is_whole = values.size and np.isfinite(values).all() and (values == np.rint(values)).all()
    if not named or not is_whole:
        return []
    dataset = named.get("classes", next(iter(named.values())))
    names = _texts_in(dataset, len(dataset))
    least = int(values.max()) + 1 if values[0].size == 1 else values[0].size
    fits = len(names) >= least if values[0].size == 1 else len(names) == least
    if fits and len(set(names)) == len(names):
        return names
    warnings.warn(
        f"Ignoring {dataset.name} in {file.filename}: it is not one name for each label "
        f"from 0 to {least - 1}.",
        stacklevel=2,
    )
    return []


def _read_column(handle: Handle, name: str, count: int, kind: str | None, may_be_classes: bool) -> Column:
    with reading(handle.path), closing(handle):
        dataset = handle[name]
        if is_remote(handle.path):
            check_written(dataset)
        elif not handle.swmr:
            handle.watch(files_behind(dataset))
        if _is_text(dataset):
            return Column.of_texts(name, _texts_in(dataset, count))
        values = packing_of(dataset).unpack(dataset[:count])
        if kind is not None:
            return Column(name, values, None, _texts_in(handle["classes"], len(handle["classes"])), kind)
        return Column(name, values, None, _class_names(handle.file, name, values) if may_be_classes else ())


def _beside(x: str, datasets: dict[str, h5py.Dataset]) -> dict[str, h5py.Dataset]:
    """Leaves out those of another split than the images `x`, and prefers those in their group."""
    if side := side_of(x):
        datasets = {name: dataset for name, dataset in datasets.items() if side_of(name) in ("", side)}
    near = {name: d for name, d in datasets.items() if posixpath.dirname(name) == posixpath.dirname(x)}
    return near if any(map(is_like_a_label, near)) else datasets


def rows_with_labels(file: h5py.File, x: str, named: Sequence[str]) -> int:
    """Returns how many images have their labels yet, in a file that is being written."""
    growing = {
        f"/{n}": d for n, d in _variables_in(file).items() if _is_a_column(d) and d.maxshape[0] is None
    }
    labels = [file[name] for name in named if name in file]
    labels = labels or [dataset for name, dataset in growing.items() if is_like_a_label(name)]
    return min(map(len, [file[x], *(labels or growing.values())]))


def columns_in(handle: Handle, count: int, x: str, named: Sequence[str], kinds: Mapping[str, str]) -> Columns:
    """Returns the datasets that have a row for each of the `count` images in `x`.

    `named` are those that the user asked for, and `kinds` has the kind of target of any that benchlib wrote.
    """
    file = handle.file
    every = {f"/{name}": d for name, d in _variables_in(file).items() if f"/{name}" != x and _is_a_column(d)}
    asked = {f"/{name.lstrip('/')}": file.get(name) for name in named}
    asked = {
        name: item for name, item in asked.items() if isinstance(item, h5py.Dataset) and _is_a_column(item)
    }
    near = _beside(x, every)

    def fits(dataset: h5py.Dataset) -> bool:
        return len(dataset) >= count if handle.swmr else len(dataset) == count

    datasets = {name: dataset for name, dataset in near.items() if fits(dataset)} | asked
    likely = asked or {
        name: dataset for name, dataset in near.items() if is_like_a_label(name) and not _is_text(dataset)
    }
    if wrong := [name for name, dataset in likely.items() if not fits(dataset) and (asked or not datasets)]:
        raise BenchlibError(
            f"There are {count:,} images in {x or 'the source'}, but {wrong[0]} in {handle.path} has "
            f"{len(likely[wrong[0]]):,} labels. Choose datasets of one length with x= and y=."
        )
    broken = broken_links(file)
    if not named and is_like_a_label(broken.partition(" is a link")[0]):
        raise BenchlibError(f"Cannot read the labels of {handle.path}.{broken} Or choose others with y=.")
    readers = {
        name: partial(
            _read_column, handle, name, count, kinds.get(name), is_like_a_label(name) or len(datasets) == 1
        )
        for name in datasets
    }
    texts = {name: _texts_in(dataset, 1)[0] for name, dataset in datasets.items() if _is_text(dataset)}
    advice = "" if datasets else f"It has: {_described(_variables_in(file))}. y= may also name a second file."
    return Columns(
        str(handle.path),
        readers,
        texts,
        row_name=lambda row: f"sample {row} of {handle.path}",
        advice=advice + broken,
    )
