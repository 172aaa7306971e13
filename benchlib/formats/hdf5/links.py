"""HDF5 data that lies in other files: behind an external link, in a virtual dataset, or stored externally."""

import math
import os
import warnings
from collections.abc import Iterator
from contextlib import nullcontext
from itertools import chain
from pathlib import Path
from typing import Any

import h5py

from benchlib.errors import BenchlibError
from benchlib.formats.hdf5.file import open_file


def _source_file(name: str, beside: Path) -> Path | None:
    """Where HDF5 finds a virtual dataset's source. H5Pset_virtual describes this search."""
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
    """Whether `source` has the selection `wanted`, which fills `count` values."""
    if wanted.get_select_type() == h5py.h5s.SEL_ALL:
        return bool(source.size >= count)
    return all(
        last < length for last, length in zip(wanted.get_select_bounds()[1], source.shape, strict=False)
    )


def _virtual_sources(dataset: h5py.Dataset, depth: int) -> Iterator[Path]:
    """HDF5 reads a source that it cannot find as the fill value, without a word."""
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
        _warn_of_fill(dataset, 1 - mapped / dataset.size)


def _warn_of_fill(dataset: h5py.Dataset, share: float) -> None:
    warnings.warn(
        f"{share:.1%} of {dataset.name} in {dataset.file.filename} was never written, and reads as "
        f"{dataset.fillvalue}. If its writer was interrupted, write it again.",
        stacklevel=2,
    )


def _unwritten_share(dataset: h5py.Dataset) -> float:
    if not dataset.size or dataset.id.get_space_status() == h5py.h5d.SPACE_STATUS_ALLOCATED:
        return 0.0
    if dataset.chunks is None:
        return 1.0
    chunks = math.prod(-(-length // part) for length, part in zip(dataset.shape, dataset.chunks, strict=True))
    return float(1 - dataset.id.get_num_chunks() / chunks)


def files_behind(dataset: h5py.Dataset, depth: int = 0) -> list[Path]:
    """The files that hold its values. Raises if one is missing, and warns of values that are nowhere."""
    home = Path(dataset.file.filename)
    files = [home]
    if depth > 16:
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
    elif (share := _unwritten_share(dataset)) > 0:
        _warn_of_fill(dataset, share)
    return list(dict.fromkeys(path.absolute() for path in files if path.is_file()))
