"""HDF5, as the table of formats knows it."""

from pathlib import Path

from benchlib.data.formats.format import Format
from benchlib.data.formats.hdf5.columns import image_datasets
from benchlib.data.formats.hdf5.file import is_hdf5, open_file, reading
from benchlib.data.formats.hdf5.read import Hdf5Images
from benchlib.data.formats.hdf5.write import Hdf5Storage, write_hdf5
from benchlib.data.listing import Listing
from benchlib.data.options import SourceOptions


def _list(path: Path, options: SourceOptions) -> Listing:
    return Hdf5Images(path, options).listing()


def _image_sets(path: Path) -> list[str]:
    with reading(path), open_file(path) as file:
        return list(image_datasets(file))


HDF5 = Format("hdf5", _list, write_hdf5, Hdf5Storage, (".h5", ".hdf5"), is_hdf5, image_sets=_image_sets)
