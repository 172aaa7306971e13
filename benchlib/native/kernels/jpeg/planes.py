"""Rows of one component: scaled down, or widened as libjpeg's "fancy upsampling" does it."""

import numpy as np

from benchlib.native.kernels.simd import bytes_at, inlined, int64, kernel, shorts_at


@inlined
def _averaged(sums: int, across: int, count: int, shift: int, dest: int) -> None:
    values, out = shorts_at(sums), bytes_at(dest)
    for x in range(count):
        total = np.uint16(0)
        for part in range(across):
            total = np.uint16(total + values[across * x + part])
        # Halves go up and down in turn, so that the picture gets no brighter.
        out[x] = np.uint8(np.uint16(total + ((1 << shift) - (x & 1) >> 1)) >> np.uint16(shift))


@kernel
def scale_down(source: int, step: int, down: int, across: int, count: int, sums: int, dest: int) -> None:
    """Writes one row of `count` means, each of `down` by `across` levels. Both are 1, 2, 4 or 8."""
    values, shift = shorts_at(sums), 0
    while 1 << shift < down * across:
        shift += 1
    for x in range(count * across):
        values[x] = bytes_at(source)[x]
    for row in range(1, down):
        levels = bytes_at(source + row * step)
        for x in range(count * across):
            values[x] += levels[x]
    if across == 2:
        _averaged(sums, int64(2), count, shift, dest)
    elif across == 4:
        _averaged(sums, int64(4), count, shift, dest)
    else:
        _averaged(sums, across, count, shift, dest)


@kernel
def widen(
    near: int, far: int, count: int, down: int, across: int, is_lower: int, sums: int, dest: int
) -> None:
    """Writes one full row from `count` levels of the two that it lies between. Ends repeat the last level."""
    nearer, farther, values, out = bytes_at(near), bytes_at(far), shorts_at(sums + 2), bytes_at(dest)
    if across == 1:
        for x in range(count):
            out[x] = np.uint8(np.uint16(3 * nearer[x] + farther[x] + 1 + is_lower) >> 2)
        return
    for x in range(count):
        values[x] = np.uint16(3 * nearer[x] + farther[x])
    before, after = shorts_at(sums), shorts_at(sums + 4)
    before[0], values[count] = values[0], values[count - 1]
    to_left, to_right = (8, 7) if down == 2 else (4, 8)
    for x in range(count):
        out[2 * x] = np.uint8(np.uint16(3 * values[x] + before[x] + to_left) >> 4)
        out[2 * x + 1] = np.uint8(np.uint16(3 * values[x] + after[x] + to_right) >> 4)
