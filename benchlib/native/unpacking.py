"""PNG and WebP, sooner than Pillow and without the GIL. What Pillow might read otherwise gives None."""

import math
import struct
import zlib
from contextlib import suppress

import numpy as np

from benchlib.data.decoding.decode import webp_sides
from benchlib.data.limits import MOST_PIXELS

_PNG = b"\x89PNG\r\n\x1a\n\0\0\0\x0dIHDR"
_BYTES_PER_PIXEL = {0: 1, 4: 2, 2: 3, 6: 4}  # by PNG's colour type
_TEXTS, _MAY_TURN = (b"tEXt", b"zTXt", b"iTXt"), (b"exif", b"Raw profile type exif", b"XML:com.adobe.xmp")
_WEBP_ANIMATION, _WEBP_METADATA = 0x02, 0x0C


def png_rows(data: bytes, *, exif: bool) -> tuple[np.ndarray, int] | None:
    """Returns the filtered rows of a plain 8-bit PNG, and its bytes per pixel."""
    import imagecodecs

    if not data.startswith(_PNG):
        return None
    with suppress(struct.error, RuntimeError, ValueError):  # Pillow will say what is wrong
        width, height, bits, colour, *methods = struct.unpack_from(">2I5B", data, len(_PNG))
        if (
            bits != 8
            or colour not in _BYTES_PER_PIXEL
            or any(methods)
            or not 0 < width * height <= MOST_PIXELS
        ):
            return None
        at, kind, parts, view = 8, b"", [], memoryview(data)
        while kind != b"IEND":
            size, kind = struct.unpack_from(">I4s", data, at)
            body, (checksum,) = view[at + 8 : at + 8 + size], struct.unpack_from(">I", data, at + 8 + size)
            may_turn = kind == b"eXIf" or (kind in _TEXTS and data.startswith(_MAY_TURN, at + 8))
            if kind == b"IDAT":  # whose stream has a checksum of its own
                parts.append(body)
            elif kind == b"acTL" or (exif and may_turn) or zlib.crc32(body, zlib.crc32(kind)) != checksum:
                return None
            at += 12 + size
        rows = np.empty((height, 1 + _BYTES_PER_PIXEL[colour] * width), np.uint8)
        if len(imagecodecs.deflate_decode(b"".join(parts), out=rows.reshape(-1).data)) == rows.size:
            return rows, _BYTES_PER_PIXEL[colour]
    return None


def webp_pixels(data: bytes, *, exif: bool) -> np.ndarray | None:
    """Returns a WebP's pixels as (H, W, 3), or None for any other file."""
    import imagecodecs

    if (
        len(data) < 30
        or data[:4] != b"RIFF"
        or data[8:12] != b"WEBP"
        or math.prod(webp_sides(data)) > MOST_PIXELS
    ):
        return None
    if data[12:16] == b"VP8X" and data[20] & (_WEBP_ANIMATION | _WEBP_METADATA * exif):
        return None
    with suppress(RuntimeError, ValueError):
        return imagecodecs.webp_decode(data, hasalpha=False)
    return None
