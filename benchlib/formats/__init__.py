"""Writing and reading HDF5 and beton files, and the cache of conversions."""
