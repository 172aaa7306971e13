"""Progressive and other JPEGs that are not baseline, with libjpeg-turbo 3 where the machine has it."""

from typing import Any

from benchlib.data.decoding import turbojpeg
from benchlib.data.decoding.turbojpeg import (
    COLOUR_SPACE,
    DECOMPRESS,
    FIRST_CMYK_SPACE,
    LOSSLESS,
    PRECISION,
    STOP_ON_WARNING,
    SUBSAMPLING,
)
from benchlib.native.kernels.pixels import Picture
from benchlib.native.kernels.simd import bytes_at, call_for_int, call_for_long, kernel

_WIDTH, _HEIGHT, _RGB = turbojpeg.WIDTH, turbojpeg.HEIGHT, 0


@kernel
def new_decoder(job: Any) -> int:
    """Returns a handle for one image, or 0. One that was used keeps its last image's tables and warnings."""
    handle = call_for_long(job.tj3Init, (DECOMPRESS,)) if job.tj3Init else 0
    if handle:
        call_for_int(job.tj3Set, (handle, STOP_ON_WARNING, 1))
    return handle


@kernel
def _has_its_end(jpeg: int, scan: int, size: int) -> bool:
    """Returns whether a JPEG has its end marker.

    Decoding stops below the crop, so a file that was cut short has to be told by its end marker.
    """
    data, at = bytes_at(jpeg), size - 2
    while at >= scan and (data[at] != 0xFF or data[at + 1] != 0xD9):
        at -= 1
    return at >= scan


@kernel
def read_sides(job: Any, handle: int, jpeg: int, scan: int, size: int) -> tuple[int, int]:
    """Returns the height and width, or zeros for anything but a whole 8-bit JPEG in colour or gray."""
    if not _has_its_end(jpeg, scan, size) or call_for_int(job.tj3DecompressHeader, (handle, jpeg, size)):
        return 0, 0
    height, width = call_for_int(job.tj3Get, (handle, _HEIGHT)), call_for_int(job.tj3Get, (handle, _WIDTH))
    usual = (
        call_for_int(job.tj3Get, (handle, PRECISION)) == 8
        and 0 <= call_for_int(job.tj3Get, (handle, COLOUR_SPACE)) < FIRST_CMYK_SPACE
        and call_for_int(job.tj3Get, (handle, SUBSAMPLING)) >= 0
        and call_for_int(job.tj3Get, (handle, LOSSLESS)) == 0
    )
    return (height, width) if usual and min(height, width) > 0 else (0, 0)


@kernel
def region_of(job: Any, handle: int, needed: Any, width: int, factor: int) -> tuple[int, int, int, int]:
    """Returns the top, left, rows and columns to decode, of a picture whose full width is `width`."""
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
    """Follows `read_sides`. It fails on any warning, so that nothing made up is delivered."""
    top, left, rows, columns = region
    failed = (
        call_for_int(job.tj3SetScalingFactor, (handle, factor << 32 | 1))
        or call_for_int(job.tj3SetCroppingRegion, (handle, top << 32 | left, rows << 32 | columns))
        or call_for_int(job.tj3Decompress8, (handle, jpeg, size, dest, 3 * columns, _RGB))
    )
    return failed == 0, Picture(dest - 3 * (top * columns + left), 3 * columns)
