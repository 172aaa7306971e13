"""libjpeg-turbo 3's TurboJPEG library, where the machine has it."""

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache

# From turbojpeg.h.
STOP_ON_WARNING, SUBSAMPLING, WIDTH, HEIGHT, PRECISION, COLOUR_SPACE, LOSSLESS = 0, 4, 5, 6, 7, 8, 15
FIRST_CMYK_SPACE = 3
DECOMPRESS, _GRAY, _CMYK = 1, 6, 11

# Warnings after which libjpeg makes up the rest of the picture. Others, such as stray bytes, do no harm.
_LOSSES = ("premature end", "bad huffman code", "bad arithmetic code", "instead of rst")


@cache
def library() -> ctypes.CDLL | None:
    """Returns libjpeg-turbo, if it is there. $BENCHLIB_TURBOJPEG names its file, or is "none"."""
    names = ("libturbojpeg.so.0", "libturbojpeg.0.dylib")
    folders = (os.path.join(sys.prefix, "lib"), "", "/opt/libjpeg-turbo/lib64", "/opt/homebrew/lib")
    given = os.environ.get("BENCHLIB_TURBOJPEG")
    for path in [given] if given else [os.path.join(folder, name) for folder in folders for name in names]:
        with suppress(OSError, AttributeError):  # absent, or older than version 3
            found = ctypes.CDLL(path)
            found.tj3Init.restype, found.tj3GetErrorStr.restype = ctypes.c_void_p, ctypes.c_char_p
            return found
    return None


@contextmanager
def _decompressor(turbo: ctypes.CDLL) -> Iterator[ctypes.c_void_p]:
    handle = ctypes.c_void_p(turbo.tj3Init(DECOMPRESS))
    try:
        turbo.tj3Set(handle, STOP_ON_WARNING, 1)
        yield handle
    finally:
        turbo.tj3Destroy(handle)


def damage_in(data: bytes) -> str | None:
    """Returns what is wrong with a JPEG that Pillow decodes without a word, filling in what it lacks."""
    turbo, size = library(), ctypes.c_size_t(len(data))
    if turbo is None or not data.startswith(b"\xff\xd8"):
        return None
    with _decompressor(turbo) as handle:
        if turbo.tj3DecompressHeader(handle, data, size):
            return None
        turbo.tj3SetScalingFactor(handle, ctypes.c_int64(8 << 32 | 1))  # 1/8: only the bit stream matters
        width, height = (-(-turbo.tj3Get(handle, side) // 8) for side in (WIDTH, HEIGHT))
        if turbo.tj3Get(handle, LOSSLESS):  # which cannot be scaled
            return None
        pixels = ctypes.create_string_buffer(4 * width * height)
        kind = _CMYK if turbo.tj3Get(handle, COLOUR_SPACE) >= FIRST_CMYK_SPACE else _GRAY
        if not turbo.tj3Decompress8(handle, data, size, pixels, 0, kind):
            return None
        message = turbo.tj3GetErrorStr(handle).decode(errors="replace")
    return message if any(loss in message.lower() for loss in _LOSSES) else None
