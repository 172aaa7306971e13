"""From what a user calls a source to its samples."""

import os
from pathlib import Path

import h5py

from benchlib.data.demo import demo_folder
from benchlib.data.folder import SPLIT_FOLDERS, scan
from benchlib.data.samples import Samples
from benchlib.data.screen import without_bad_files
from benchlib.errors import BenchlibError, check_bool, check_choice
from benchlib.formats.beton import Beton
from benchlib.formats.hdf5_read import Hdf5Images

Source = str | os.PathLike[str]

SUFFIXES = {".h5": "hdf5", ".hdf5": "hdf5", ".beton": "beton"}


def as_path(name: str, value: object) -> Path:
    if not isinstance(value, str | os.PathLike) or value == "":
        raise BenchlibError(f"{name}={value!r} is not valid. Give a path.")
    return Path(value).expanduser().absolute()


def locate(source: Source) -> tuple[Path, str]:
    """The source's path and its format."""
    if source == "demo":
        return demo_folder(), "files"
    path = as_path("source", source).resolve()
    try:
        if path.is_dir():
            return path, "files"
        path.open("rb").close()
    except OSError as error:
        raise BenchlibError(
            f"Cannot open the source {path}: {error.strerror}. "
            "Give a folder of class folders, an HDF5 file, a .beton file or 'demo'."
        ) from error
    format = SUFFIXES.get(Path(source).suffix.lower()) or ("hdf5" if h5py.is_hdf5(path) else None)
    if format is None:
        raise BenchlibError(
            f"{path} is neither HDF5 nor a .beton file. For images, give their dataset's folder."
        )
    return path, format


def open_source(
    source: Source,
    split: str = "train",
    *,
    exif: bool = True,
    on_error: str = "raise",
    x: str | None = None,
    y: str | None = None,
    swmr: bool = False,
) -> Samples:
    check_choice("split", split, SPLIT_FOLDERS)
    check_choice("on_error", on_error, ("raise", "skip"))
    check_bool("exif", exif)
    path, format = locate(source)
    if format == "beton":
        return Beton(path, x, y)
    if format == "hdf5":
        return Hdf5Images(path, x, y, exif=exif, swmr=swmr)
    if x is not None or y is not None:
        raise BenchlibError(f"x= and y= choose data inside a file, but {path} is a folder. Leave them out.")
    files = scan(path, split, exif=exif)
    return without_bad_files(files) if on_error == "skip" else files
