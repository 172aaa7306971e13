"""HDF5, as the table of formats knows it."""

from pathlib import Path

import h5py

from benchlib.formats.format import Format, SourceOptions
from benchlib.formats.hdf5.read import Hdf5Images
from benchlib.formats.hdf5.write import Hdf5Storage, write_hdf5


def _open(path: Path, options: SourceOptions) -> Hdf5Images:
    return Hdf5Images(path, options.x, options.y, exif=options.exif, swmr=options.swmr)


HDF5 = Format("hdf5", _open, write_hdf5, Hdf5Storage, (".h5", ".hdf5"), recognises=h5py.is_hdf5)
