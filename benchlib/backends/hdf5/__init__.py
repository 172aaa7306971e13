"""The `hdf5` backend."""
