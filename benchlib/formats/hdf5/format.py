"""HDF5, as the table of formats knows it."""

from pathlib import Path

from benchlib.formats.format import Format
from benchlib.formats.hdf5.file import is_hdf5
from benchlib.formats.hdf5.read import Hdf5Images
from benchlib.formats.hdf5.write import Hdf5Storage, write_hdf5
from benchlib.sources.left_out import without_empty_targets
from benchlib.sources.options import SourceOptions


def _open(path: Path, options: SourceOptions) -> Hdf5Images:
    return without_empty_targets(images := Hdf5Images(path, options), images.without_target, options.on_error)


HDF5 = Format("hdf5", _open, write_hdf5, Hdf5Storage, (".h5", ".hdf5"), recognises=is_hdf5)
