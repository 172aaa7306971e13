"""Signs that a source was read otherwise than its owner meant."""

import warnings
from contextlib import suppress

import numpy as np

from benchlib.sources.decode import has_16_bits
from benchlib.sources.image_files import ImageFiles
from benchlib.sources.samples import spread

_MAY_HAVE_16_BITS = (".png", ".tif", ".tiff", ".pgm", ".ppm", ".pnm")
_FILES_LOOKED_AT = 64
_DARK = 64  # of 255, which is the most that 14 bits of 16 reach


def check_brightness(files: ImageFiles) -> None:
    """Cameras and microscopes store 10 to 14 bits in 16, and nothing in the file says so."""
    for index in spread(len(files), _FILES_LOOKED_AT).tolist():
        name = files.name(index)
        with suppress(Exception):  # a bad file is named when it is loaded
            if not (name.lower().endswith(_MAY_HAVE_16_BITS) and has_16_bits(files.file(index))):
                continue
            if not 0 < (brightest := np.asarray(files.image(index)).max()) <= _DARK:
                continue
            break
    else:
        return
    warnings.warn(
        f"{name} comes out nearly black, at most {brightest} of 255, because 16-bit images are scaled from "
        "0 to 65,535. If your images use only some of those bits, stretch them to that range or to 8 bits.",
        stacklevel=2,
    )
