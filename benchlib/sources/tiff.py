"""The kinds of TIFF that Pillow opens without complaint, and then misreads."""

import io
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps

_SUBFILE_TYPE, _BITS, _PHOTOMETRIC, _SAMPLES, _PLANAR, _SAMPLE_FORMAT = 254, 258, 262, 277, 284, 339
_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB = range(3)
_SIGNED, _SEPARATE_PLANES = 2, 2


def check_one_picture(image: Any) -> None:
    """Raises ValueError for a stack of pages or bands, of which Pillow would give the first alone."""
    bands = image.tag_v2.get(_SAMPLES, 1)
    if image.tag_v2.get(_PHOTOMETRIC) in (_WHITE_IS_ZERO, _BLACK_IS_ZERO) and bands > len(image.getbands()):
        raise ValueError(f"it has {bands} bands, which are not RGB")
    if image.is_animated:
        size = image.size
        image.seek(1)
        stacked = image.size == size and not image.tag_v2.get(_SUBFILE_TYPE)  # no thumbnail or mask
        image.seek(0)
        if stacked:
            raise ValueError(f"it has {image.n_frames} pages, such as bands or slices, and not one picture")


def needs_own_reader(image: Any) -> bool:
    """Pillow gets byte order, sign, planes or polarity wrong for some whole numbers that are not uint8."""
    tags = image.tag_v2
    if image.mode == "F":
        return False
    if tags.get(_PHOTOMETRIC) == _RGB:
        return tags.get(_BITS, (1,))[0] > 8 and tags.get(_PLANAR) == _SEPARATE_PLANES
    return tags.get(_BITS, (1,))[0] > 8 or _SIGNED in tags.get(_SAMPLE_FORMAT, ())


def read_levels(data: bytes, image: Any) -> Image.Image:
    """The first page as RGB, or as 32-bit gray on the scale of 16 bits.

    It is upright, as Pillow's TIFFs are.
    """
    import tifffile

    tags, levels = image.tag_v2, tifffile.imread(io.BytesIO(data), key=0)
    if tags.get(_PHOTOMETRIC) == _RGB:
        picture = Image.fromarray(np.moveaxis(levels[:3] >> 8, 0, -1).astype(np.uint8))
    else:
        levels, bits = levels.astype(np.int64), tags[_BITS][0]
        levels = levels * 65535 // (2**bits - 1) if bits < 16 else levels
        levels = 65535 - levels if tags.get(_PHOTOMETRIC) == _WHITE_IS_ZERO else levels
        picture = Image.fromarray(levels.clip(-(2**31), 2**31 - 1).astype(np.int32))
    picture.getexif()[ExifTags.Base.Orientation] = tags.get(ExifTags.Base.Orientation, 1)
    return ImageOps.exif_transpose(picture)
