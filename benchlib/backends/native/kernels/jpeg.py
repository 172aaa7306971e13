"""Decodes just the part of a JPEG that a crop needs, with libjpeg-turbo."""

from typing import Any

from benchlib.backends.native.kernels.draws import Axis
from benchlib.backends.native.kernels.layout import NEAREST
from benchlib.backends.native.kernels.pixels import Picture
from benchlib.backends.native.kernels.simd import bytes_at, call_for_int, call_for_long, inlined, kernel
from benchlib.sources import turbojpeg
from benchlib.sources.turbojpeg import (
    COLOUR_SPACE,
    DECOMPRESS,
    FIRST_CMYK_SPACE,
    LOSSLESS,
    PRECISION,
    STOP_ON_WARNING,
    SUBSAMPLING,
)

_WIDTH, _HEIGHT, _RGB = turbojpeg.WIDTH, turbojpeg.HEIGHT, 0
_EXIF, _XMP_TAG = tuple(b"Exif\0\0"), tuple(b"tiff:Orientation")
_ORIENTATION, _SHORT = 0x0112, 3
# A photo is scaled down while it is decoded only as far as leaves this much shrinking to the antialiasing.
_LEAST_SHRINK = 3


@inlined
def _starts_with(address: int, text: Any) -> bool:
    data, same = bytes_at(address), True
    for i in range(len(text)):
        same &= data[i] == text[i]
    return same


@inlined
def _number(address: int, size: int, big_endian: bool) -> int:
    value = 0
    for i in range(size):
        value = value << 8 | bytes_at(address)[i if big_endian else size - 1 - i]
    return value


@kernel
def _exif_is_upright(tiff: int, size: int) -> bool:
    if size < 8:
        return False
    big = bytes_at(tiff)[0] == ord("M")
    directory = _number(tiff + 4, 4, big)
    if directory + 2 > size:
        return False
    end = directory + 2 + 12 * _number(tiff + directory, 2, big)
    if end > size:
        return False
    for entry in range(tiff + directory + 2, tiff + end, 12):
        if _number(entry, 2, big) == _ORIENTATION:
            return _number(entry + 2, 2, big) == _SHORT and _number(entry + 8, 2, big) <= 1
    return True


@kernel
def _xmp_is_upright(text: int, size: int) -> bool:
    data, tag = bytes_at(text), len(_XMP_TAG)
    for at in range(size - tag - 2):
        if data[at] == ord("t") and _starts_with(text + at, _XMP_TAG):
            digit = data[at + tag + (1 if data[at + tag] == ord(">") else 2)]
            if ord("2") <= digit <= ord("9"):
                return False
    return True


@kernel
def is_upright(jpeg: int, size: int) -> bool:
    """Whether it is sure that neither EXIF nor XMP, which Pillow also heeds, asks to turn the picture."""
    data, at = bytes_at(jpeg), 2
    while at + 4 <= size and data[at] == 0xFF and data[at + 1] != 0xFF:
        if data[at + 1] == 0xDA:  # the pixels start
            return True
        length = _number(jpeg + at + 2, 2, True)
        if length < 2 or at + 2 + length > size:
            break
        if data[at + 1] == 0xE1:
            if length >= 8 and _starts_with(jpeg + at + 4, _EXIF):
                if not _exif_is_upright(jpeg + at + 10, length - 8):
                    break
            elif not _xmp_is_upright(jpeg + at + 4, length - 2):
                break
        at += 2 + length
    return False


@kernel
def new_decoder(job: Any) -> int:
    """A handle for one image, or 0. One that was used keeps its last image's tables and warnings."""
    handle = call_for_long(job.tj3Init, (DECOMPRESS,)) if job.tj3Init else 0
    if handle:
        call_for_int(job.tj3Set, (handle, STOP_ON_WARNING, 1))
    return handle


@kernel
def read_header(job: Any, handle: int, jpeg: int, size: int) -> tuple[int, int]:
    """Height and width, or zeros for anything but a whole, upright, 8-bit JPEG in colour or gray."""
    data = bytes_at(jpeg)
    # Decoding stops below the crop, so a file that was cut short has to be told by its end.
    if size < 4 or data[0] != 0xFF or data[1] != 0xD8:
        return 0, 0
    if data[size - 2] != 0xFF or data[size - 1] != 0xD9 or (job.exif and not is_upright(jpeg, size)):
        return 0, 0
    if call_for_int(job.tj3DecompressHeader, (handle, jpeg, size)):
        return 0, 0
    height, width = call_for_int(job.tj3Get, (handle, _HEIGHT)), call_for_int(job.tj3Get, (handle, _WIDTH))
    usual = (
        call_for_int(job.tj3Get, (handle, PRECISION)) == 8
        and 0 <= call_for_int(job.tj3Get, (handle, COLOUR_SPACE)) < FIRST_CMYK_SPACE
        and call_for_int(job.tj3Get, (handle, SUBSAMPLING)) >= 0
        and call_for_int(job.tj3Get, (handle, LOSSLESS)) == 0
    )
    return (
        (height, width) if usual and min(height, width) > 0 and height * width <= job.most_pixels else (0, 0)
    )


@kernel
def reduction(down: Axis, across: Axis) -> int:
    """By what factor to scale down while decoding."""
    shrink, factor = min(down.length / down.resized, across.length / across.resized), 1
    while factor < 8 and shrink >= 2 * factor * _LEAST_SHRINK and down.filter != NEAREST:
        factor *= 2
    return factor


@kernel
def region_of(job: Any, handle: int, needed: Any, width: int, factor: int) -> tuple[int, int, int, int]:
    """Top, left, rows and columns to decode, of a picture whose full width is `width`."""
    top, left, bottom, right = needed
    subsampling = call_for_int(job.tj3Get, (handle, SUBSAMPLING))
    block = (8 if subsampling in (0, 3, 4) else 16 if subsampling <= 2 else 32) // factor
    # With two pixels more on each side, colour is upsampled from its true neighbours.
    left, right = max(0, left - 2) // block * block, min(right + 2, (width + factor - 1) // factor)
    return top, left, bottom - top, right - left


@kernel
def decode(
    job: Any, handle: int, jpeg: int, size: int, factor: int, region: Any, dest: int
) -> tuple[bool, Picture]:
    """Follows `read_header`. It fails on any warning, so that nothing made up is delivered."""
    top, left, rows, columns = region
    failed = (
        call_for_int(job.tj3SetScalingFactor, (handle, factor << 32 | 1))
        or call_for_int(job.tj3SetCroppingRegion, (handle, top << 32 | left, rows << 32 | columns))
        or call_for_int(job.tj3Decompress8, (handle, jpeg, size, dest, 3 * columns, _RGB))
    )
    return failed == 0, Picture(dest - 3 * (top * columns + left), 3 * columns)
