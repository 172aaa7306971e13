"""`benchlib.convert`."""

from contextlib import ExitStack, closing
from pathlib import Path
from typing import Literal

import numpy as np

from benchlib.errors import BenchlibError, check_bool, check_int
from benchlib.formats.format import Format, SourceOptions
from benchlib.formats.hdf5.format import HDF5
from benchlib.formats.hdf5.write import Hdf5Storage
from benchlib.formats.source import Source, as_path, open_source
from benchlib.formats.storage import Storage
from benchlib.formats.table import format_by_suffix, known_suffixes, storage_option_names
from benchlib.limits import usable_cores
from benchlib.sources.samples import Samples
from benchlib.system import atomic, scratch


def write(samples: Samples, path: Path, format: Format, storage: Storage, workers: int | None = None) -> None:
    workers = usable_cores() if workers is None else workers
    with closing(samples), ExitStack() as stack:
        blocks, ordered = samples.blocks(), samples
        if blocks and blocks.costly and (np.diff(storage.rows(len(samples))) < 0).any():
            # Reading it in a shuffled order would decompress a chunk per image, so it is unpacked first.
            unpacked = stack.enter_context(
                scratch(path.with_name(f"{path.name.strip('.').split('.')[0]}.unpacked"))
            )
            HDF5.write(
                samples, unpacked, Hdf5Storage(size=None, chunk=None, channels=samples.channels), workers
            )
            ordered = stack.enter_context(closing(HDF5.open(unpacked, SourceOptions())))
        format.write(ordered, path, storage, workers)
        samples.check_unchanged()


def _is_ours(path: Path, format: Format) -> bool:
    try:
        return bool(format.open(path, SourceOptions()).record)
    except (BenchlibError, OSError):
        return False


def convert(
    source: Source,
    dest: Source,
    *,
    split: str = "train",
    root: Source | None = None,
    size: int | Literal["auto"] | None = "auto",
    fit: str | None = None,
    resizer: str = "bilinear",
    encoding: str = "raw",
    quality: int = 90,
    layout: str = "nhwc",
    chunk: int | None = 1,
    compression: str | tuple[str, int] | None = None,
    channels: int | None = None,
    shuffle: bool = False,
    seed: int = 0,
    workers: int | None = None,
    exif: bool = True,
    on_error: str = "raise",
    x: str | None = None,
    y: str | None = None,
    unlabelled: bool = False,
    overwrite: bool = False,
) -> Path:
    """Writes one split of `source` to the `.h5`, `.hdf5` or `.beton` file `dest`, and returns its path.

    By default a folder's images are stored at 256 px and a file's as they are. docs/api.md describes
    every option.
    """
    path = as_path("dest", dest)
    format = format_by_suffix(path)
    if format is None:
        raise BenchlibError(f"Cannot tell the format of {path}. End its name in {known_suffixes()}.")
    check_bool("overwrite", overwrite)
    check_bool("shuffle", shuffle)
    workers = None if workers is None else check_int("workers", workers, 0)

    given = {**locals(), "preshuffle": shuffle, "preshuffle_seed": seed}
    defaults = {**(convert.__kwdefaults__ or {}), "preshuffle": False, "preshuffle_seed": 0}
    options = {name: given[name] for name in storage_option_names() if given.get(name) != defaults.get(name)}
    if foreign := [name for name in options if name not in format.options.names()]:
        raise BenchlibError(
            f"{format.name} has no option {', '.join(foreign)}. Leave it out for {path.name}."
        )
    samples = open_source(
        source, split, root=root, exif=exif, on_error=on_error, x=x, y=y, unlabelled=unlabelled
    )
    storage = format.options.for_source(samples, options, size=256)
    if path.is_dir():
        raise BenchlibError(f"{path} is a folder. Give a file name.")
    if path.exists() and samples.path.exists() and path.samefile(samples.path):
        raise BenchlibError(f"{path} is the source itself. Give another name.")
    if path.exists() and not overwrite and not _is_ours(path, format):
        raise BenchlibError(
            f"{path} exists and benchlib did not write it. To replace it, pass overwrite=True."
        )
    with atomic(path) as unfinished:
        write(samples, unfinished, format, storage, workers)
    return path
