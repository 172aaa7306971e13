"""Messages about samples that are arrays, where only 8-bit pictures will do."""

from benchlib.base.errors import Unavailable, counted
from benchlib.data.samples import Samples


def describe_values(samples: Samples) -> str:
    """Returns the start of a sentence that says what the source holds in place of pictures."""
    if samples.are_features:
        return f"{samples.path} holds rows of {samples.dtype.name} features"
    return f"{samples.path} holds {samples.dtype.name} values in {counted(samples.channels, 'band')}"


def no_pictures(samples: Samples, reader: str) -> Unavailable:
    """Returns the error for a `reader`, such as a backend, that takes only pictures."""
    return Unavailable(
        f"{describe_values(samples)}, and {reader} takes only 8-bit pictures. Use backend='native' or "
        "'hdf5', on raw HDF5 or on the source."
    )
