"""Reads a JPEG's header. The bytes are untrusted, so each length is checked before it is used."""

from typing import NamedTuple

from benchlib.native.kernels.jpeg.orientation import (
    ABSENT,
    UNSURE,
    number_at,
    orientation_in_exif,
    starts_with,
    xmp_turns,
)
from benchlib.native.kernels.simd import bytes_at, inlined, int64, kernel, longs_at

_BASELINE, _EXTENDED, _HUFFMAN, _SCAN, _QUANTISATION, _RESTARTS = 0xC0, 0xC1, 0xC4, 0xDA, 0xDB, 0xDD
_APP0, _APP1, _APP14, _APP15, _COMMENT = 0xE0, 0xE1, 0xEE, 0xEF, 0xFE
_EXIF, _JFIF, _ADOBE = tuple(b"Exif\0\0"), tuple(b"JFIF\0"), tuple(b"Adobe")

# `read_header` leaves int64 addresses. First come three for each component: its tables of these kinds.
STEPS, DC_CODES, AC_CODES = range(3)
_DEFINED = 9  # then four of each kind, by their numbers
ADDRESSES_BYTES = 8 * (_DEFINED + 12)


class Header(NamedTuple):
    orientation: int  # or UNSURE
    scan: int  # where the pixels start. 0 if the header is none that we understand
    components: int  # 1 or 3. The rest holds only then: 0 is for a kind that needs libjpeg
    height: int
    width: int
    down: int  # luma blocks in a unit, which has one block of each other component
    across: int
    restart: int  # units between restart markers, or 0


@kernel
def _note_tables(at: int, end: int, is_huffman: bool, defined: int) -> bool:
    while at < end:
        kind, number, size = bytes_at(at)[0] >> 4, bytes_at(at)[0] & 15, 16 if is_huffman else 64
        if number > 3 or kind > (1 if is_huffman else 0) or at + 1 + size > end:
            return False
        for length in range(16 if is_huffman else 0):
            size += bytes_at(at)[1 + length]
        if size > 16 + 256 or at + 1 + size > end:
            return False
        longs_at(defined)[4 * (DC_CODES + kind if is_huffman else STEPS) + number] = at + 1
        at += 1 + size
    return True


@kernel
def _choose_tables(frame: int, scan: int, scan_size: int, addresses: int) -> bool:
    """Finds the tables of a scan that has all components in turn, and all their coefficients."""
    components, chosen, defined = bytes_at(frame)[5], longs_at(addresses), longs_at(addresses + 8 * _DEFINED)
    if scan_size != 4 + 2 * components or bytes_at(scan)[0] != components:
        return False
    for component in range(components):
        described, coded = bytes_at(frame + 6 + 3 * component), bytes_at(scan + 1 + 2 * component)
        numbers = int64(described[2]), int64(coded[1] >> 4), int64(coded[1] & 15)
        if described[0] != coded[0] or (component and described[1] != 0x11):
            return False
        for kind in range(3):
            if numbers[kind] > 3 or not defined[4 * kind + numbers[kind]]:
                return False
            chosen[3 * component + kind] = defined[4 * kind + numbers[kind]]
    return number_at(scan + 1 + 2 * components, 3, True) == 63 << 8


@inlined
def _is_ycbcr(frame: int, has_jfif: bool, adobe: int) -> bool:
    """Returns whether the colours are YCbCr, as libjpeg guesses it."""
    ids = bytes_at(frame + 6)
    named_rgb = ids[0] == ord("R") and ids[3] == ord("G") and ids[6] == ord("B")
    return has_jfif or (adobe == 1 if adobe >= 0 else not named_rgb)


@kernel
def read_header(jpeg: int, size: int, addresses: int) -> Header:
    data, defined, zero = bytes_at(jpeg), addresses + 8 * _DEFINED, int64(0)
    for table in range(12):
        longs_at(defined)[table] = 0
    at, frame, restart, adobe, has_jfif, plain = 2, 0, 0, -1, False, True
    orientation, has_exif, has_turning_xmp = ABSENT, False, False
    while size >= 4 and data[0] == 0xFF and data[1] == 0xD8 and at + 4 <= size and data[at] == 0xFF:
        marker, body, length = data[at + 1], jpeg + at + 4, number_at(jpeg + at + 2, 2, True) - 2
        if marker == 0xFF:
            at += 1
            continue
        if length < 0 or at + 4 + length > size:
            break
        at += 4 + length
        if marker == _SCAN:
            orientation = (UNSURE if has_turning_xmp else 1) if orientation == ABSENT else orientation
            if not (plain and frame and _choose_tables(frame, body, length, addresses)):
                return Header(orientation, at, zero, zero, zero, zero, zero, zero)
            height, width, count = (
                number_at(frame + 1, 2, True),
                number_at(frame + 3, 2, True),
                bytes_at(frame)[5],
            )
            across, down = int64(bytes_at(frame)[7] >> 4), int64(bytes_at(frame)[7] & 15)
            # libjpeg widens the colours of a very narrow picture in another way.
            plain = 1 <= min(down, across) <= max(down, across) <= 2 and height > 0 and width > 4
            plain = plain and (count == 1 or _is_ycbcr(frame, has_jfif, adobe))
            down, across = (down, across) if count == 3 else (1, 1)
            return Header(orientation, at, int64(count) * plain, height, width, down, across, restart)
        if marker in (_BASELINE, _EXTENDED):
            plain = plain and not frame and length in (9, 15) and bytes_at(body)[0] == 8
            plain, frame = plain and length == 6 + 3 * bytes_at(body)[5], body
        elif marker in (_HUFFMAN, _QUANTISATION):
            plain = plain and _note_tables(body, body + length, marker == _HUFFMAN, defined)
        elif marker == _RESTARTS and length == 2:
            restart = number_at(body, 2, True)
        elif marker == _APP1 and length >= 6 and starts_with(body, _EXIF):
            found = orientation_in_exif(body + 6, length - 6)
            agrees = found in (ABSENT, 1) and orientation in (ABSENT, 1)
            orientation, has_exif = (orientation if agrees else UNSURE) if has_exif else found, True
        elif marker == _APP1:
            has_turning_xmp |= xmp_turns(body, length)
        elif marker == _APP0:
            has_jfif |= length >= 14 and starts_with(body, _JFIF)
        elif marker == _APP14 and length >= 12 and starts_with(body, _ADOBE):
            adobe = bytes_at(body)[11]
        elif not (_APP0 <= marker <= _APP15 or marker == _COMMENT):
            plain = False
    return Header(zero + UNSURE, zero, zero, zero, zero, zero, zero, zero)
