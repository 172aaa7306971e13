"""The `hdf5` backend: h5py under a DataLoader."""

from benchlib.loaders.dataloader import DataLoaderBackend


class Hdf5Loader(DataLoaderBackend):
    """Each worker opens the file for itself (see `formats.hdf5_file.Handle`), whether forked or spawned."""
