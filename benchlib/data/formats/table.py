"""The table of formats. A new one is a module that declares a `Format`, and a line here."""

from collections.abc import Iterable
from pathlib import Path

from benchlib.data.formats.beton import BETON
from benchlib.data.formats.files import FILES
from benchlib.data.formats.format import Format
from benchlib.data.formats.hdf5.format import HDF5
from benchlib.data.formats.litdata import LITDATA
from benchlib.data.formats.npy import NPY
from benchlib.data.formats.parquet import PARQUET
from benchlib.data.formats.tar import TAR

FORMATS = {
    format.name: format
    for format in (
        FILES,
        HDF5,
        BETON,
        TAR,
        PARQUET,
        NPY,
        LITDATA,
    )
}


def format_by_suffix(path: Path) -> Format | None:
    return next((format for format in FORMATS.values() if path.suffix.lower() in format.suffixes), None)


def known_suffixes(written: bool = False) -> str:
    return ", ".join(s for format in FORMATS.values() if format.write or not written for s in format.suffixes)


def storage_option_names(formats: Iterable[str] = FORMATS) -> list[str]:
    return list(dict.fromkeys(name for format in formats for name in FORMATS[format].options.names()))
