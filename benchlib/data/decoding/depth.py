"""Image files with more than 8 bits for each value, and how those are scaled to 8."""

from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from benchlib.base.errors import BenchlibError
from benchlib.data.decoding import tiff

AS_PILLOW = -1  # in place of a number of bits: an ImageFolder gives whatever Pillow makes of a file
_MOST_OF_14_BITS = (1 << 14) - 1  # cameras and microscopes store 10 to 14 bits in 16, and do not say so


class Levels(NamedTuple):
    values: np.ndarray  # (H, W) or (H, W, 3)
    bits: int | None = None  # that are in use, where the file says so
    white_is_zero: bool = False


def is_deep(image: Any) -> bool:
    """Returns True by a header alone. Pillow calls 16-bit colour RGB, and only its unpacking tells."""
    if image.format == "TIFF":
        return tiff.needs_own_reader(image)
    if image.format == "PPM" and image.mode == "RGB":
        return bool(image.tile[0].codec_name == "ppm" and image.tile[0].args[-1] == 65535)
    return image.mode.startswith("I") or (image.format == "PNG" and ";16" in str(image.tile[0].args))


def levels_of(data: bytes, image: Any) -> Levels:
    """Returns the stored values of an image that `is_deep`."""
    if image.format == "TIFF":
        return Levels(*tiff.read_levels(data, image))
    if image.mode.startswith("I"):
        is_scaled = image.format == "PPM" and image.tile[0].codec_name != "raw"  # by its stated maximum
        return Levels(np.asarray(image), 16 if is_scaled else None)
    if image.format == "PPM":
        shape = image.height, image.width, 3
        return Levels(np.frombuffer(data, ">u2", np.prod(shape), image.tile[0].offset).reshape(shape))
    import imagecodecs

    values = imagecodecs.png_decode(data)
    return Levels(values[..., 0] if values.shape[2] < 3 else values[..., :3])


def to_8_bits(levels: Levels, given_bits: int | None, name: str) -> Image.Image:
    """Returns the picture. Without `given_bits`, one that would come out nearly black is refused."""
    brightest, bits = int(levels.values.max()), levels.bits or given_bits
    if bits is None and 0 < brightest <= _MOST_OF_14_BITS:
        raise BenchlibError(
            f"{name} has 16 bits for each value, but none is over {brightest:,}, so it would come out nearly "
            "black. Say how many bits your images use, as in bits=12, or give bits=16 if it is just dark."
        )
    bits = bits or 16
    if brightest >> bits:
        raise BenchlibError(f"{name} has the value {brightest:,}, which is too large for bits={bits}.")
    if bits == 16 and levels.values.ndim == 3:
        pixels = (levels.values >> 8).astype(np.uint8)  # as Pillow does
    else:
        pixels = np.rint(levels.values * (255 / (2**bits - 1))).astype(np.uint8)
    return Image.fromarray(255 - pixels if levels.white_is_zero else pixels)
