"""Copies a box of an image, with padding where it reaches beyond that."""

from typing import Any

import numpy as np

from benchlib.native.kernels.layout import CONSTANT, EDGE, REFLECT
from benchlib.native.kernels.pixels import Canvas
from benchlib.native.kernels.simd import bytes_at, copy, inlined, kernel


@kernel
def crop(source: Canvas, top: int, left: int, padding: int, fill: Any, out: Canvas) -> None:
    """Copies the box that has `out`'s size. It may reach beyond the source."""
    for y in range(out.height):
        row, dest = folded(top + y, source.height, padding), out.address + 3 * y * out.width
        start = min(max(-left, 0), out.width)
        stop = start if row < 0 else max(start, min(source.width - left, out.width))
        origin = source.address + 3 * row * source.width
        copy(dest + 3 * start, origin + 3 * (left + start), 3 * (stop - start))
        for outside in range(out.width - (stop - start)):
            x = outside if outside < start else outside + stop - start
            column = folded(left + x, source.width, padding)
            for channel in range(3):
                level = fill[channel] if min(row, column) < 0 else bytes_at(origin)[3 * column + channel]
                bytes_at(dest)[3 * x + channel] = np.uint8(level)


@inlined
def folded(position: int, length: int, padding: int) -> int:
    """Returns the pixel that padding of that kind repeats, or -1 for the fill."""
    if 0 <= position < length:
        return position
    if padding == CONSTANT:
        return -1
    if padding == EDGE or length == 1:
        return min(max(position, 0), length - 1)
    period = 2 * length - 2 if padding == REFLECT else 2 * length
    position %= period
    return position if position < length else period - position - (padding != REFLECT)
