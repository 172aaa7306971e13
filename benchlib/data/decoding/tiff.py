"""The kinds of TIFF that Pillow opens without complaint, and then misreads."""

import io
from typing import Any

import numpy as np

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
    """Returns True for a TIFF that Pillow misreads.

    Pillow gets byte order, sign, planes or polarity wrong for some whole numbers that are not uint8.
    """
    tags = image.tag_v2
    if image.mode == "F" or tags.get(_PHOTOMETRIC) not in (_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB):
        return False
    return tags.get(_BITS, (1,))[0] > 8 or _SIGNED in tags.get(_SAMPLE_FORMAT, ())


def read_levels(data: bytes, image: Any) -> tuple[np.ndarray, int | None, bool]:
    """Returns the first page's values, their bits if those are under 16, and whether 0 is white."""
    import tifffile

    tags, levels = image.tag_v2, tifffile.imread(io.BytesIO(data), key=0)
    if levels.ndim == 3:
        levels = np.moveaxis(levels, 0, -1) if tags.get(_PLANAR) == _SEPARATE_PLANES else levels
        levels = levels[..., :3] if tags.get(_PHOTOMETRIC) == _RGB else levels[..., 0]
    bits = tags[_BITS][0]
    return levels, bits if bits < 16 else None, tags.get(_PHOTOMETRIC) == _WHITE_IS_ZERO
