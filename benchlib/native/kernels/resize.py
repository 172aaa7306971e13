"""Crop, antialiased resize and flip in one pass, with Pillow's weights.

Source rows are resized across, four at a time, into a small ring. Each output row is mixed from the ring and
written at once, so that nothing but the source and the batch leaves the first-level cache.
"""

import math
from typing import Any

import numpy as np

from benchlib.native.kernels.draws import Axis, centre_of, first_tap, span_of, taps_of
from benchlib.native.kernels.layout import BICUBIC, BILINEAR, BLOCK, FLOAT32, LANCZOS, NEAREST
from benchlib.native.kernels.pixels import (
    Picture,
    Target,
    floats_bytes,
    terms_at,
    to_floats,
    write_pixels,
)
from benchlib.native.kernels.resize_rows import (
    MOST_SHRINK,
    WHOLE_WEIGHT,
    byte_table_bytes,
    bytes_across,
    floats_across,
    keep_within,
    tabulate_bytes,
)
from benchlib.native.kernels.simd import (
    HAS_AVX2,
    floats_at,
    inlined,
    ints_at,
    kernel,
    load16,
    rounded,
    splat16,
    store,
    stream,
    times,
    times_plus,
    unvectorised,
)


@inlined
def _by_bytes(across: Axis) -> bool:
    return HAS_AVX2 and across.length < MOST_SHRINK * across.resized


@kernel
def _plan(down: Axis, across: Axis) -> tuple[int, int, int, int]:
    """Returns the rows in the ring, and the bytes of each axis's table and of what the first pass needs."""
    ring, height, width = 8, down.count, across.count
    while ring < taps_of(down) + 3:
        ring *= 2
    left, right = span_of(across)
    tables = floats_bytes(height * (1 + taps_of(down))), floats_bytes(width * (1 + taps_of(across)))
    first_pass = (
        byte_table_bytes(taps_of(across), width)
        if _by_bytes(across)
        else 4 * floats_bytes(3 * (right - left))
    )
    return ring, tables[0], tables[1], first_pass


@kernel
def resize_bytes(down: Axis, across: Axis) -> int:
    """Returns the scratch memory that `resize` needs."""
    ring, down_bytes, across_bytes, first_pass = _plan(down, across)
    return down_bytes + across_bytes + first_pass + (ring + 2) * floats_bytes(3 * across.count)


@inlined
def _weight(filter: int, distance: float) -> float:
    if filter == LANCZOS:
        angle = math.pi * distance
        return (
            1.0 if distance < 1e-6 else 3 * math.sin(angle) * math.sin(angle / 3) / angle**2 * (distance < 3)
        )
    if filter != BICUBIC:
        return 1.0 if filter == NEAREST else max(0.0, 1 - distance)
    if distance < 1:
        return (1.5 * distance - 2.5) * distance * distance + 1
    return ((2.5 - 0.5 * distance) * distance - 4) * distance + 2 if distance < 2 else 0.0


@kernel
def _tabulate(axis: Axis, mirrored: bool, whole: float, table: int) -> None:
    """Writes each output pixel's first tap as int32, and then its weights, which add up to `whole`."""
    taps, scale, count = taps_of(axis), axis.length / axis.resized, axis.count
    slope = 1 / max(1.0, scale)
    lowest, highest = math.floor(axis.start), math.ceil(axis.start + axis.length) - taps
    for position in range(count):
        unvectorised()
        entry = table + 4 * (1 + taps) * (count - 1 - position if mirrored else position)
        centre = centre_of(axis, position)
        ints_at(entry)[0] = first = max(lowest, min(first_tap(axis, position), highest))
        weights, offset = floats_at(entry + 4), first + 0.5 - centre
        if taps == 2 and scale <= 1 and axis.filter == BILINEAR:
            second = min(1.0, max(0.0, -offset)) * whole
            weights[0], weights[1] = whole - second, second
            continue
        total = 0.0
        for tap in range(taps):
            unvectorised()
            total += _weight(axis.filter, abs(tap + offset) * slope)
        for tap in range(taps):
            unvectorised()
            weights[tap] = _weight(axis.filter, abs(tap + offset) * slope) * (whole / total)


@inlined
def _tap(taps: int, tap: int, weights: int, ring: Any) -> tuple[int, Any]:
    """Returns a row of the ring and its weight. Past the last tap, that row again with none."""
    rows, first, mask, step = ring
    weight = floats_at(weights)[tap] if tap < taps else np.float32(0)
    return rows + ((first + min(tap, taps - 1)) & mask) * step, splat16(weight)


@inlined
def _down(taps: int, weights: int, ring: Any, size: int, line: int) -> None:
    """Mixes rows of the ring, two at a time, into `size` bytes of `line`."""
    for tap in range(0, taps, 2):
        (upper, above), (lower, below) = _tap(taps, tap, weights, ring), _tap(taps, tap + 1, weights, ring)
        if tap == 0:
            for at in range(0, size, 64):
                store(line + at, times_plus(load16(lower + at), below, times(load16(upper + at), above)))
        else:
            for at in range(0, size, 64):
                so_far = times_plus(load16(upper + at), above, load16(line + at))
                store(line + at, times_plus(load16(lower + at), below, so_far))


@inlined
def _level(taps: int, rows: Any, at: int) -> Any:
    (a, of_a), (b, of_b), (c, of_c) = rows
    level = times_plus(load16(b + at), of_b, times(load16(a + at), of_a))
    return rounded(times_plus(load16(c + at), of_c, level) if taps == 3 else level)


@inlined
def _down_and_out(taps: int, weights: int, ring: Any, size: int, terms: int, dest: int) -> None:
    """Mixes at most three rows and streams float32 to the batch, which is the usual case, in one loop.

    Loads wait behind streamed stores that share the last bits of their address, so it makes few of them.
    """
    first, second, third = np.int64(0), np.int64(1), np.int64(2)
    rows = (
        _tap(taps, first, weights, ring),
        _tap(taps, second, weights, ring),
        _tap(taps, third, weights, ring),
    )
    scales, shifts = terms_at(terms)
    for at in range(0, size, 4 * BLOCK):
        a, b, c = _level(taps, rows, at), _level(taps, rows, at + 64), _level(taps, rows, at + 128)
        stream(dest + at, times_plus(a, scales[0], shifts[0]))
        stream(dest + at + 64, times_plus(b, scales[1], shifts[1]))
        stream(dest + at + 128, times_plus(c, scales[2], shifts[2]))


@kernel
def resize(picture: Picture, down: Axis, across: Axis, mirrored: bool, target: Target, scratch: int) -> None:
    height, width, (origin, row_step) = down.count, across.count, picture
    step, overshoots = floats_bytes(3 * width), down.filter in (BICUBIC, LANCZOS)
    line, spare, ring = scratch, scratch + step, scratch + 2 * step
    (top, bottom), (left, right) = span_of(down), span_of(across)
    if down.length == down.resized and across.length == across.resized and not mirrored:
        corner = origin + (int(down.start) + down.skip) * row_step + 3 * (int(across.start) + across.skip)
        for y in range(height):
            to_floats(corner + y * row_step, 3 * width, line)
            write_pixels(target, line, width, y * width, spare)
        return

    ring_rows, down_bytes, across_bytes, first_pass_bytes = _plan(down, across)
    down_table = ring + ring_rows * step
    across_table = down_table + down_bytes
    first_pass, by_bytes = across_table + across_bytes, _by_bytes(across)
    down_taps, across_taps, ready = taps_of(down), taps_of(across), top
    _tabulate(down, np.bool_(False), 1 / WHOLE_WEIGHT if by_bytes else 1.0, down_table)
    _tabulate(across, mirrored, 1.0, across_table)
    if by_bytes:
        tabulate_bytes(across_taps, across_table, width, first_pass)
    usual = down_taps <= 3 and target.dtype == FLOAT32 and target.channels == 3 and not target.planar
    usual = usual and target.streams != 0 and 3 * width % BLOCK == 0 and target.address % 64 == 0
    usual = usual and not overshoots
    for y in range(height):
        entry = down_table + 4 * (1 + down_taps) * y
        first = ints_at(entry)[0]
        while ready < first + down_taps:
            at, last = origin + ready * row_step, origin + (bottom - 1) * row_step
            rows = at, min(at + row_step, last), min(at + 2 * row_step, last), min(at + 3 * row_step, last)
            dest = ring + ((ready - top) & (ring_rows - 1)) * step
            if by_bytes:
                bytes_across(across_taps, first_pass, width, rows, dest, step)
            else:
                source_step = first_pass_bytes // 4
                for row in range(4):
                    to_floats(rows[row] + 3 * left, 3 * (right - left), first_pass + row * source_step)
                floats_across(
                    across_taps, across_table, width, first_pass - 12 * left, source_step, dest, step
                )
            if overshoots:
                keep_within(dest, step, 255.0 * (WHOLE_WEIGHT if by_bytes else 1))
            ready += 4
        place = ring, first - top, ring_rows - 1, step
        if usual:
            _down_and_out(
                down_taps, entry + 4, place, 12 * width, target.terms, target.address + 12 * width * y
            )
        else:
            _down(down_taps, entry + 4, place, 12 * width, line)
            if overshoots:
                keep_within(line, 3 * width, 255.0)
            write_pixels(target, line, width, y * width, spare)
