"""Pad and crop, flip, and rotate in one pass: to the nearest pixel, and filling with black."""

import math
from typing import Any

import numpy as np

from benchlib.native.kernels.draws import ANGLE, DOWN, RIGHT, uniform
from benchlib.native.kernels.pixels import Target, floats_bytes, to_floats, write_pixels
from benchlib.native.kernels.simd import inlined, ints_at, kernel

_AT_ONCE = 1024  # pixels that go through the first-level cache together


@inlined
def shift_rotate_bytes(side: int) -> int:
    """Returns the scratch memory that `shift_and_rotate` needs."""
    return 4 * floats_bytes(3 * (_AT_ONCE + side))


@kernel
def shift_and_angle(job: Any, sample: int) -> tuple[int, int, float]:
    """Draws the shift to the right and down, and the degrees anticlockwise."""
    right = int(uniform(job, sample, RIGHT) * (2 * job.pad + 1)) - job.pad
    down = int(uniform(job, sample, DOWN) * (2 * job.pad + 1)) - job.pad
    return right, down, (2 * uniform(job, sample, ANGLE) - 1) * job.rotate


@inlined
def _within(value: Any, limit: Any) -> Any:
    return np.uint32(value) < np.uint32(limit)


@kernel
def shift_and_rotate(
    job: Any, sample: int, square: int, mirrored: bool, target: Target, scratch: int
) -> None:
    side, part = job.width, shift_rotate_bytes(job.width) // 4
    sources, gathered, line, spare = scratch, scratch + part, scratch + 2 * part, scratch + 3 * part
    right, down, degrees = shift_and_angle(job, sample)
    cos, sin, middle = math.cos(math.radians(degrees)), math.sin(math.radians(degrees)), side / 2
    # Fixed point, with 16 bits after it.
    u_step, v_step, edge = np.int32(np.rint(cos * 65536)), np.int32(np.rint(sin * 65536)), 0.5 - middle
    sign, base = (-1, side - 1 + right) if mirrored else (1, right)
    black = 3 * side * side
    ints_at(square + black)[0] = 0
    rows = max(1, _AT_ONCE // side)
    for top in range(0, side, rows):
        count = min(rows, side - top) * side
        for y in range(top, min(top + rows, side)):
            u_start = np.int32((middle + cos * edge - sin * (y + edge)) * 65536)
            v_start = np.int32((middle + sin * edge + cos * (y + edge)) * 65536)
            offsets = ints_at(sources + 4 * (y - top) * side)
            for x in range(side):
                u, v = np.int32(u_start + x * u_step) >> 16, np.int32(v_start + x * v_step) >> 16
                column, row = np.int32(base + sign * u), np.int32(v + down)
                inside = _within(u, side) & _within(v, side) & _within(column, side) & _within(row, side)
                offsets[x] = np.int32(3 * (row * side + column)) if inside else np.int32(black)
        offsets = ints_at(sources)
        for i in range(count):  # four bytes at a time; the next pixel overwrites the last of them
            ints_at(gathered + 3 * i)[0] = ints_at(square + offsets[i])[0]
        to_floats(gathered, 3 * count, line)
        write_pixels(target, line, count, top * side, spare)
