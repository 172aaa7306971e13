"""The coded data of a baseline JPEG: made plain, and walked through from any unit on.

A *unit* is JPEG's MCU. A *cursor* is the number of the next unit, its position in bits, and the last DC of
each component.
"""

from typing import Any, NamedTuple

import numpy as np

from benchlib.native.kernels.jpeg import huffman
from benchlib.native.kernels.jpeg.huffman import FAILED, MOST_BLOCK_BYTES, TABLE_BYTES, ZIGZAG
from benchlib.native.kernels.jpeg.markers import AC_CODES, DC_CODES, STEPS, Header
from benchlib.native.kernels.jpeg.vectors import SEARCHED_BYTES, copy_up_to_marker
from benchlib.native.kernels.pixels import aligned
from benchlib.native.kernels.simd import (
    bytes_at,
    inlined,
    int64,
    ints_at,
    kernel,
    longs_at,
    shorts_at,
)

_FIRST_RESTART, _END = 0xD0, 0xD9
_PADDING = MOST_BLOCK_BYTES + 2 * SEARCHED_BYTES
_STEPS_BYTES = 4 * 64
_TABLES_BYTES = 3 * (_STEPS_BYTES + 2 * TABLE_BYTES)


class Scan(NamedTuple):
    data: int  # without markers and stuffed zeros
    size: int  # of that, or 0 if it cannot be used
    stored_end: int  # where it ends in the file
    restarts: int  # the address of int32: the byte at which each stretch between restart markers starts
    restart: int  # units in such a stretch
    tables: int  # the address of int64: those of each component's tables, as in `markers`
    components: int
    luma_blocks: int  # in a unit
    columns: int  # of units
    units: int


@inlined
def _layout(header: Header) -> tuple[int, int, int]:
    """Columns of units, all units, and the stretches that restart markers cut them into."""
    columns = -(-header.width // (8 * header.across))
    units = columns * -(-header.height // (8 * header.down))
    return columns, units, -(-units // header.restart) if header.restart else 1


@kernel
def scan_bytes(header: Header, size: int) -> int:
    """Returns the memory that `open_scan` needs for a file of that size."""
    return aligned(_TABLES_BYTES) + aligned(4 * _layout(header)[2]) + aligned(size + _PADDING)


@kernel
def _build_tables(components: int, addresses: int, dest: int) -> bool:
    """Builds a scan's tables.

    Each address of a table in the file becomes that of one that is ready for use.
    """
    tables = longs_at(addresses)
    for kind in range(3):
        last = 0
        for slot in range(kind, 3 * components, 3):
            stored = tables[slot]
            if stored == last:  # as the two colours' tables mostly are
                tables[slot] = tables[slot - 3]
                continue
            for place in range(64 if kind == STEPS else 0):
                ints_at(dest)[ZIGZAG[place]] = bytes_at(stored)[place]
            if kind != STEPS and not huffman.build_table(stored, kind == DC_CODES, dest):
                return False
            tables[slot], last = dest, stored
            dest += _STEPS_BYTES if kind == STEPS else TABLE_BYTES
    return True


@kernel
def _make_plain(start: int, end: int, dest: int, restarts: int, stretches: int) -> tuple[int, int]:
    """Copies a scan without its markers. Returns the bytes written and where it ends, or zeros if damaged."""
    at, out, stretch = start, dest, 1
    while at + 1 < end:
        if at + SEARCHED_BYTES + 2 <= end:
            count = copy_up_to_marker(out, at)
            at, out = at + count, out + count
            if count == SEARCHED_BYTES:
                continue
        first, second = bytes_at(at)[0], bytes_at(at)[1]
        if first != 0xFF or second == 0:
            bytes_at(out)[0] = first
            at, out = at + (2 if first == 0xFF else 1), out + 1
        elif second == _FIRST_RESTART + (stretch - 1 & 7) and stretch < stretches:
            ints_at(restarts)[stretch] = out - dest
            at, stretch = at + 2, stretch + 1
        elif second == _END and stretch == stretches:
            return out - dest, at
        elif second == 0xFF and at + 2 < end and bytes_at(at)[2]:  # it may pad a marker
            at += 1
        else:
            break
    return 0, 0


@kernel
def open_scan(header: Header, jpeg: int, size: int, addresses: int, scratch: int) -> Scan:
    columns, units, stretches = _layout(header)
    restarts = scratch + aligned(_TABLES_BYTES)
    data, count, end = restarts + aligned(4 * stretches), 0, 0
    if _build_tables(header.components, addresses, scratch):
        count, end = _make_plain(jpeg + header.scan, jpeg + size, data, restarts, stretches)
    for at in range(count, count + _PADDING):
        bytes_at(data)[at] = 0
    restart, luma_blocks = header.restart if header.restart else units, header.down * header.across
    if 4 * count < units * (luma_blocks + header.components - 1):  # each block takes two bits at least
        count = 0
    return Scan(
        data, count, end - jpeg, restarts, restart, addresses, header.components, luma_blocks, columns, units
    )


@inlined
def unit_bytes(scan: Scan) -> int:
    """Returns the bytes of one unit's coefficients."""
    return 128 * (scan.luma_blocks + scan.components - 1)


@inlined
def _walk(scan: Scan, cursor: Any, stop: int, dest: int, keeps: bool, by_runs: bool) -> Any:
    unit, position, luma, blue, red = cursor
    tables, limit, left = longs_at(scan.tables), 8 * scan.size, scan.restart - unit % scan.restart
    while unit < stop:
        for number in range(scan.luma_blocks + scan.components - 1):
            if not 0 <= position <= limit:
                return unit, FAILED, luma, blue, red
            component = max(0, number + 1 - scan.luma_blocks)
            dc_table, ac_table = tables[3 * component + DC_CODES], tables[3 * component + AC_CODES]
            position, dc = huffman.read_block(
                scan.data, position, dc_table, ac_table, dest if keeps else 0, by_runs
            )
            dc += luma if component == 0 else blue if component == 1 else red
            luma, blue, red = (
                dc if component == 0 else luma,
                dc if component == 1 else blue,
                dc if component == 2 else red,
            )
            if keeps:
                shorts_at(dest)[0] = np.uint16(dc)
                dest += 128
        unit, left = unit + 1, left - 1
        if left == 0 and unit < scan.units:
            start = 8 * int64(ints_at(scan.restarts)[unit // scan.restart])
            position, left = start if start - 8 < position <= start else FAILED, scan.restart
            luma = blue = red = 0
    return unit, position if position <= limit else FAILED, luma, blue, red


@kernel
def skip_to(scan: Scan, cursor: Any, stop: int) -> Any:
    """Returns the cursor at the unit `stop`. Its position is FAILED if the data is damaged."""
    return _walk(scan, cursor, stop, int64(0), np.bool_(False), np.bool_(False))


@kernel
def prepare_to_race(scan: Scan) -> None:
    tables = longs_at(scan.tables)
    for slot in range(AC_CODES, 3 * scan.components, 3):
        if slot < 3 or tables[slot] != tables[slot - 3]:
            huffman.build_runs(tables[slot])


@kernel
def race_to(scan: Scan, cursor: Any, stop: int) -> Any:
    """Works as `skip_to`, in about half the time once `prepare_to_race` has been called."""
    return _walk(scan, cursor, stop, int64(0), np.bool_(False), np.bool_(True))


@kernel
def read_to(scan: Scan, cursor: Any, stop: int, dest: int) -> Any:
    """Works as `skip_to`, and fills `dest` with coefficients. It must hold zeros, with a block to spare."""
    return _walk(scan, cursor, stop, dest, np.bool_(True), np.bool_(False))
