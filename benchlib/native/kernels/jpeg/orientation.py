"""How EXIF asks for a picture to be turned, and turning it."""

from typing import Any

from benchlib.native.kernels.pixels import Picture
from benchlib.native.kernels.simd import bytes_at, copy, inlined, kernel

ABSENT, UNSURE = 0, -1  # beside the orientations, 1 to 8
_XMP_TAG = tuple(b"tiff:Orientation")
_ORIENTATION, _SHORT = 0x0112, 3
_TILE = 32  # px, so that reading down the columns stays in the cache


@inlined
def starts_with(address: int, text: Any) -> bool:
    data, same = bytes_at(address), True
    for i in range(len(text)):
        same &= data[i] == text[i]
    return same


@inlined
def number_at(address: int, size: int, big_endian: bool) -> int:
    value = 0
    for i in range(size):
        value = value << 8 | bytes_at(address)[i if big_endian else size - 1 - i]
    return value


@kernel
def orientation_in_exif(tiff: int, size: int) -> int:
    if size < 8:
        return UNSURE
    big = bytes_at(tiff)[0] == ord("M")
    directory = number_at(tiff + 4, 4, big)
    if number_at(tiff, 4, True) != (0x4D4D002A if big else 0x49492A00) or directory + 2 > size:
        return UNSURE
    end, found, all_inside = directory + 2 + 12 * number_at(tiff + directory, 2, big), ABSENT, True
    if end > size:
        return UNSURE
    for entry in range(tiff + directory + 2, tiff + end, 12):
        kind, count = number_at(entry + 2, 2, big), number_at(entry + 4, 4, big)
        if number_at(entry, 2, big) == _ORIENTATION:
            value = number_at(entry + 8, 2, big)
            if kind != _SHORT or count != 1 or found not in (ABSENT, value) or not (all_inside or value == 1):
                return UNSURE
            found = value if 1 <= value <= 8 else 1
        # Pillow stops at an entry whose value lies outside.
        length = count * (
            8 if kind in (5, 10, 12, 16) else 4 if kind in (4, 9, 11, 13) else 2 if kind in (3, 8) else 1
        )
        all_inside &= length <= 4 or number_at(entry + 8, 4, big) + length <= size
    return found


@kernel
def xmp_turns(text: int, size: int) -> bool:
    data, tag = bytes_at(text), len(_XMP_TAG)
    for at in range(size - tag - 2):
        if data[at] == ord("t") and starts_with(text + at, _XMP_TAG):
            digit = data[at + tag + (1 if data[at + tag] == ord(">") else 2)]
            if ord("2") <= digit <= ord("9"):
                return True
    return False


@inlined
def moves_of(orientation: int) -> tuple[bool, bool, bool]:
    """Returns whether the sides are swapped, and whether then the rows, and the columns, run backwards."""
    return orientation >= 5, orientation in (3, 4, 7, 8), orientation in (2, 3, 6, 7)


@kernel
def as_stored(orientation: int, box: Any, height: int, width: int) -> tuple[int, int, int, int]:
    """Returns where a box of the upright picture lies in the stored one: top, left, bottom and right."""
    (top, left, bottom, right), (swaps, upends, mirrors) = box, moves_of(orientation)
    top, bottom = (height - bottom, height - top) if upends else (top, bottom)
    left, right = (width - right, width - left) if mirrors else (left, right)
    return (left, top, right, bottom) if swaps else (top, left, bottom, right)


@kernel
def upright(stored: Picture, orientation: int, box: Any, height: int, width: int, dest: int) -> Picture:
    """Copies that box of the upright picture. Each of its rows has a byte to spare."""
    (top, left, bottom, right), (swaps, upends, mirrors) = box, moves_of(orientation)
    down, across = (3, stored.row_step) if swaps else (stored.row_step, 3)
    origin = stored.origin + (height - 1) * down * upends + (width - 1) * across * mirrors
    down, across, step = -down if upends else down, -across if mirrors else across, 3 * (right - left) + 1
    turned = Picture(dest - top * step - 3 * left, step)
    for first in range(top, bottom, _TILE):
        for start in range(left, right, _TILE):
            for y in range(first, min(first + _TILE, bottom)):
                for x in range(start, min(start + _TILE, right)):
                    copy(turned.origin + y * step + 3 * x, origin + y * down + x * across, 4)
    return turned
