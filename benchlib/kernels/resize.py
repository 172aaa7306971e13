"""Crop, antialiased bilinear resize and flip in one pass, with Pillow's weights.

Source rows are resized across, four at a time, into a small ring. Each output row is mixed from the ring and
written at once, so that nothing but the source and the batch leaves the first-level cache.
"""

import numpy as np

from benchlib.kernels.draws import Axis, first_tap, span_of, taps_of
from benchlib.kernels.pixels import Picture, Target, floats_bytes, read_row, write_pixels
from benchlib.kernels.simd import (
    floats_at,
    inlined,
    ints_at,
    kernel,
    load4,
    load16,
    splat4,
    splat16,
    store,
    times,
    times_plus,
)


@kernel
def _plan(down: Axis, across: Axis, height: int, width: int) -> tuple[int, int, int, int]:
    """The rows in the ring, and the bytes of: the table for each axis, and one source row."""
    ring = 8
    while ring < taps_of(down) + 3:
        ring *= 2
    left, right = span_of(across, width)
    tables = floats_bytes(height * (1 + taps_of(down))), floats_bytes(width * (1 + taps_of(across)))
    return ring, tables[0], tables[1], floats_bytes(3 * (right - left))


@kernel
def resize_bytes(down: Axis, across: Axis, height: int, width: int) -> int:
    """The scratch memory that `resize` needs."""
    ring, down_bytes, across_bytes, source_bytes = _plan(down, across, height, width)
    return down_bytes + across_bytes + 4 * source_bytes + (ring + 2) * floats_bytes(3 * width)


@kernel
def _tabulate(axis: Axis, count: int, mirrored: bool, table: int) -> None:
    """For each output pixel: its first tap as int32, then the weights."""
    taps, scale = taps_of(axis), axis.length / axis.resized
    slope = 1 / max(1.0, scale)
    for position in range(count):
        entry = table + 4 * (1 + taps) * (count - 1 - position if mirrored else position)
        first, weights = first_tap(axis, position, taps), floats_at(entry + 4)
        ints_at(entry)[0] = first
        offset, total = first + 0.5 - axis.start - (position + axis.skip + 0.5) * scale, 0.0
        tap = 0
        while tap < taps:  # not a range: LLVM would set up vectors for these two or three turns
            weights[tap] = weight = max(0.0, 1 - abs(tap + offset) * slope)
            total += weight
            tap += 1
        for tap in range(taps):
            weights[tap] *= np.float32(1 / total)


@inlined
def _across_with(
    taps: int, table: int, width: int, source: int, step: int, dest: int, dest_step: int
) -> None:
    # A pixel is one vector. Its fourth lane is the next pixel's red, which the next store overwrites.
    for x in range(width):
        entry = table + 4 * (1 + taps) * x
        at, weights = source + 12 * ints_at(entry)[0], floats_at(entry + 4)
        weight = splat4(weights[0])
        a, b = times(load4(at), weight), times(load4(at + step), weight)
        c, d = times(load4(at + 2 * step), weight), times(load4(at + 3 * step), weight)
        for tap in range(1, taps):
            at, weight = at + 12, splat4(weights[tap])
            a, b = times_plus(load4(at), weight, a), times_plus(load4(at + step), weight, b)
            c, d = times_plus(load4(at + 2 * step), weight, c), times_plus(load4(at + 3 * step), weight, d)
        out = dest + 12 * x
        store(out, a)
        store(out + dest_step, b)
        store(out + 2 * dest_step, c)
        store(out + 3 * dest_step, d)


@kernel
def _across(taps: int, table: int, width: int, source: int, step: int, dest: int, dest_step: int) -> None:
    """Four rows. The usual numbers of taps get loops of their own, unrolled."""
    if taps == 2:
        _across_with(np.int64(2), table, width, source, step, dest, dest_step)
    elif taps == 3:
        _across_with(np.int64(3), table, width, source, step, dest, dest_step)
    else:
        _across_with(taps, table, width, source, step, dest, dest_step)


@inlined
def _down(taps: int, weights: int, first: int, ring: int, mask: int, step: int, size: int, line: int) -> None:
    """Mixes rows of the ring, two at a time, into `size` bytes of `line`."""
    for tap in range(0, taps, 2):
        other = min(tap + 1, taps - 1)
        upper, lower = ring + ((first + tap) & mask) * step, ring + ((first + other) & mask) * step
        above = splat16(floats_at(weights)[tap])
        below = splat16(floats_at(weights)[other] if other > tap else np.float32(0))
        if tap == 0:
            for at in range(0, size, 64):
                store(line + at, times_plus(load16(lower + at), below, times(load16(upper + at), above)))
        else:
            for at in range(0, size, 64):
                so_far = times_plus(load16(upper + at), above, load16(line + at))
                store(line + at, times_plus(load16(lower + at), below, so_far))


@kernel
def resize(
    picture: Picture, down: Axis, across: Axis, mirrored: bool, target: Target, width: int, scratch: int
) -> None:
    height, step = target.pixels // width, floats_bytes(3 * width)
    line, spare, ring = scratch, scratch + step, scratch + 2 * step
    if down.length == down.resized and across.length == across.resized and not mirrored:
        for y in range(height):
            read_row(picture, int(down.start) + down.skip + y, int(across.start) + across.skip, width, line)
            write_pixels(target, line, width, y * width, spare)
        return

    ring_rows, down_bytes, across_bytes, source_step = _plan(down, across, height, width)
    down_table = ring + ring_rows * step
    across_table = down_table + down_bytes
    rows = across_table + across_bytes
    _tabulate(down, height, height < 0, down_table)
    _tabulate(across, width, mirrored, across_table)
    (top, bottom), (left, right) = span_of(down, height), span_of(across, width)
    down_taps, across_taps, ready = taps_of(down), taps_of(across), top
    for y in range(height):
        entry = down_table + 4 * (1 + down_taps) * y
        first = ints_at(entry)[0]
        while ready < first + down_taps:
            for row in range(min(4, bottom - ready)):
                read_row(picture, ready + row, left, right - left, rows + row * source_step)
            dest = ring + ((ready - top) & (ring_rows - 1)) * step
            _across(across_taps, across_table, width, rows - 12 * left, source_step, dest, step)
            ready += 4
        _down(down_taps, entry + 4, first - top, ring, ring_rows - 1, step, 12 * width, line)
        write_pixels(target, line, width, y * width, spare)
