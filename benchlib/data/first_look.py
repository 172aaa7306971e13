"""Checks a few samples as a source is opened, so that what is wrong with all of them is refused at once."""

from contextlib import suppress

import numpy as np

from benchlib.base.errors import BadImage, BenchlibError
from benchlib.data.image_files import ImageFiles
from benchlib.data.packing import Packing
from benchlib.data.precision import blurred, fits_float32, too_large
from benchlib.data.samples import Samples
from benchlib.order.spread import spread

_MAY_HAVE_16_BITS = (".png", ".tif", ".tiff", ".pgm", ".ppm", ".pnm")
_SAMPLES = 4


def check_bits(samples: Samples, bits: int | None) -> None:
    """Refuses `bits` where it has no effect. The decoder checks each image against it, and some now."""
    if bits and not (samples.are_pictures and samples.bits and (samples.are_originals or samples.encoded(0))):
        raise BenchlibError(f"bits= is for 16-bit image files, and {samples.path} has none. Leave it out.")
    if isinstance(samples, ImageFiles) and samples.are_pictures and not samples.is_remote:
        for index in spread(len(samples), _SAMPLES).tolist():
            if samples.name(index).lower().endswith(_MAY_HAVE_16_BITS):
                with suppress(BadImage):  # it is named, or skipped, in its turn
                    samples.image(index)


def check_floats(samples: Samples) -> None:
    """Refuses bands that float32 cannot hold."""
    if fits_float32(samples.dtype):
        return
    packing, extremes = Packing.of(samples.attributes, samples.dtype), []
    for index in spread(len(samples), _SAMPLES).tolist():
        with suppress(BadImage):
            values = packing.unpack(samples.array(index))
            if (finite := values[np.isfinite(values)]).size:
                extremes += [finite.min(), finite.max()]
    samples.close()
    if problem := too_large(np.array(extremes)) or blurred(np.array(extremes)):
        raise BenchlibError(f"{samples.path} has {problem}. Subtract their mean, or rescale them.")
