"""HDF5 data that lies in other files: behind an external link, in a virtual dataset, or stored externally."""

import math
import os
from collections.abc import Iterator
from contextlib import nullcontext
from itertools import chain
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from benchlib.base.errors import BenchlibError
from benchlib.data.formats.hdf5.file import datasets_in, open_file, packing_of

_DEEPEST = 16  # virtual datasets within each other
_MOSTLY = 0.99


def _source_file(name: str, beside: Path) -> Path | None:
    """Returns where HDF5 finds a virtual dataset's source. H5Pset_virtual describes this search."""
    given = Path(name)
    relative = Path(given.name) if given.is_absolute() else given
    prefixes = (
        os.environ.get("HDF5_VDS_PREFIX", "").replace("${ORIGIN}", str(beside.parent)).split(os.pathsep)
    )
    folders = [*map(Path, filter(None, prefixes)), beside.parent, Path.cwd(), beside.resolve().parent]
    places = [given] * given.is_absolute() + [folder / relative for folder in folders]
    return next((place for place in places if place.is_file()), None)


def _is_bounded(space: Any) -> bool:
    regular = space.get_select_type() == h5py.h5s.SEL_HYPERSLABS and space.is_regular_hyperslab()
    return not regular or h5py.h5s.UNLIMITED not in chain(*space.get_regular_hyperslab())


def _holds(source: h5py.Dataset, wanted: Any, count: int) -> bool:
    """Returns whether `source` has the selection `wanted`, which fills `count` values."""
    if wanted.get_select_type() == h5py.h5s.SEL_ALL:
        return bool(source.size >= count)
    return all(
        last < length for last, length in zip(wanted.get_select_bounds()[1], source.shape, strict=False)
    )


def _virtual_sources(dataset: h5py.Dataset, depth: int) -> Iterator[Path]:
    """Yields the files behind a virtual dataset, and raises for one that is missing.

    HDF5 reads a source that it cannot find as the fill value, without a word.
    """
    home, mapped = Path(dataset.file.filename), 0
    for mapping in dataset.virtual_sources():
        if not _is_bounded(mapping.vspace):  # the dataset then ends where its sources do
            mapped = dataset.size
            continue
        name, count = mapping.file_name.replace("%%", "%"), mapping.vspace.get_select_npoints()
        path, mapped = home if name == "." else _source_file(name, home), mapped + count
        needs = f"{dataset.name} in {home} is a virtual dataset that needs {mapping.dset_name} in {name}"
        if path is None:
            raise BenchlibError(f"{needs}, and that file is missing. Put it in {home.parent}.")
        with nullcontext(dataset.file) if path == home else open_file(path) as file:
            source = file.get(mapping.dset_name.replace("%%", "%"))
            if not isinstance(source, h5py.Dataset) or not _holds(source, mapping.src_space, count):
                raise BenchlibError(f"{needs}, which is absent or too small there. Write that file again.")
            yield from files_behind(source, depth + 1)
    if mapped < dataset.size:
        _refuse_unwritten(dataset, 1 - mapped / dataset.size)


def _fill_means_missing(dataset: h5py.Dataset) -> bool:
    """Returns True if what was never written reads as NaN, and so counts as any other missing value."""
    is_nan = dataset.dtype.kind == "f" and np.isnan(dataset.fillvalue)
    is_picture = dataset.dtype == np.uint8 and dataset.ndim > 2
    return bool(is_nan or (packing_of(dataset).missing and not is_picture))


def _refuse_unwritten(dataset: h5py.Dataset, share: float) -> None:
    if share > 0 and not _fill_means_missing(dataset):
        raise BenchlibError(
            f"{share:.1%} of {dataset.name} in {dataset.file.filename} was never written, and would read as "
            f"{dataset.fillvalue}. If its writer was interrupted, write it again. If that value is meant, "
            "write it there."
        )


def _unwritten_share(dataset: h5py.Dataset) -> float:
    if dataset.is_virtual or dataset.external:
        return 0.0
    if not dataset.size or dataset.id.get_space_status() == h5py.h5d.SPACE_STATUS_ALLOCATED:
        return 0.0
    if dataset.chunks is None:
        return 1.0
    chunks = math.prod(-(-length // part) for length, part in zip(dataset.shape, dataset.chunks, strict=True))
    return float(1 - dataset.id.get_num_chunks() / chunks)


def check_written(dataset: h5py.Dataset) -> None:
    """Refuses a dataset that has chunks which were never written."""
    _refuse_unwritten(dataset, _unwritten_share(dataset))


def check_partly_written(dataset: h5py.Dataset) -> None:
    """Refuses a dataset that is next to empty, whatever its shape says, before any memory is spent on it."""
    if (share := _unwritten_share(dataset)) > _MOSTLY:
        _refuse_unwritten(dataset, share)


def unwritten_rows(dataset: h5py.Dataset) -> np.ndarray | None:
    """Returns a boolean for each row, which is true where a chunk of it is absent. None if none is."""
    if not _unwritten_share(dataset) or _fill_means_missing(dataset) or dataset.chunks is None:
        return None
    rows = dataset.chunks[0]
    pieces = math.prod(
        -(-length // part) for length, part in zip(dataset.shape[1:], dataset.chunks[1:], strict=True)
    )
    written: list[int] = []
    dataset.id.chunk_iter(lambda chunk: written.append(chunk.chunk_offset[0] // rows))
    return np.repeat(np.bincount(written, minlength=-(-len(dataset) // rows)) < pieces, rows)[: len(dataset)]


def _named_files(dataset: h5py.Dataset, depth: int = 0) -> Iterator[Path]:
    """Yields every file that its values could come from, whether or not they are whole."""
    home = Path(dataset.file.filename)
    yield home
    prefix = os.environ.get("HDF5_EXTFILE_PREFIX", "").replace("${ORIGIN}", str(home.parent))
    yield from (Path(prefix, name) for name, _, _ in dataset.external or ())
    for mapping in dataset.virtual_sources() if dataset.is_virtual and depth < _DEEPEST else ():
        name = mapping.file_name.replace("%%", "%")
        path = home if name == "." else _source_file(name, home)
        yield path or home.parent / name
        if path:
            with nullcontext(dataset.file) if path == home else open_file(path) as file:
                if isinstance(source := file.get(mapping.dset_name.replace("%%", "%")), h5py.Dataset):
                    yield from _named_files(source, depth + 1)


def refuse_outside_files(file: h5py.File, path: Path) -> None:
    """Refuses data that lies outside the file's folder.

    A file from elsewhere could otherwise pass off any file of this machine as its own data.
    """
    folders = path.resolve().parent, path.absolute().parent.resolve()
    for name, dataset in datasets_in(file).items():
        for other in _named_files(dataset):
            if not any(map(other.resolve().is_relative_to, folders)):
                raise BenchlibError(
                    f"{name} in {path} takes its data from {other}, which is outside its folder. If you "
                    "trust the file, pass allow_outside=True."
                )


def files_behind(dataset: h5py.Dataset, depth: int = 0, unwritten_is_known: bool = False) -> list[Path]:
    """Returns the files that hold its values. Raises if one is missing, or if some values are nowhere."""
    home = Path(dataset.file.filename)
    files = [home]
    if depth > _DEEPEST:
        raise BenchlibError(
            f"The virtual dataset {dataset.name} in {home} is its own source. Write it again."
        )
    if dataset.is_virtual:
        files += _virtual_sources(dataset, depth)
    elif dataset.external:
        prefix = os.environ.get("HDF5_EXTFILE_PREFIX", "").replace("${ORIGIN}", str(home.parent))
        left = dataset.nbytes
        for name, offset, size in dataset.external:
            files.append(path := Path(prefix, name))
            if left > 0 and (not path.is_file() or path.stat().st_size < offset + min(size, left)):
                raise BenchlibError(
                    f"{dataset.name} in {home} is stored in {path}, which is missing or cut short."
                )
            left -= size
    elif not unwritten_is_known:
        check_written(dataset)
    return list(dict.fromkeys(path.absolute() for path in files if path.is_file()))
