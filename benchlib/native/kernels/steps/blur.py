"""The step that blurs with a Gaussian."""

import math

import numpy as np

from benchlib.native.kernels import layout
from benchlib.native.kernels.call import Call, Result, next_canvas
from benchlib.native.kernels.cropping import folded
from benchlib.native.kernels.layout import REFLECT
from benchlib.native.kernels.pixels import Canvas, after, floats_bytes, to_levels
from benchlib.native.kernels.simd import (
    copy,
    floats_at,
    inlined,
    kernel,
    levels16,
    load16,
    longs_at,
    plus,
    splat16,
    store,
    times,
    times_plus,
)

_SIGMAS = 4  # beyond so many, a Gaussian's weights change no level


@inlined
def _blur_bytes(width: int, size: int) -> int:
    return 2 * floats_bytes(3 * (width + size)) + 4 * floats_bytes(2 * size)


@kernel
def _gaussian(size: int, sigma: float, weights: int) -> int:
    """Writes the weights from the middle outwards, and returns how far they reach."""
    reach, total = min(size // 2, int(_SIGMAS * sigma)), -1.0
    for tap in range(reach + 1):
        floats_at(weights)[tap] = math.exp(-0.5 * (tap / sigma) ** 2)
        total += 2 * floats_at(weights)[tap]
    for tap in range(reach + 1):
        floats_at(weights)[tap] /= total
    return reach


@kernel
def _blur(source: Canvas, across_size: int, down_size: int, sigma: float, out: Canvas) -> None:
    """Blurs an image, which is reflected at its edges."""
    height, width, step, size = source.height, source.width, 3 * source.width, max(across_size, down_size)
    line_bytes, table_bytes = floats_bytes(3 * (width + size)), floats_bytes(2 * size)
    result, tables = after(out) + line_bytes, after(out) + 2 * line_bytes
    down, across, rows = (
        floats_at(tables),
        floats_at(tables + table_bytes),
        longs_at(tables + 2 * table_bytes),
    )
    down_reach, reach = (
        _gaussian(down_size, sigma, tables),
        _gaussian(across_size, sigma, tables + table_bytes),
    )
    line = after(out) + 12 * reach
    for y in range(height):
        for tap in range(2 * down_reach + 1):
            rows[tap] = source.address + step * folded(y + tap - down_reach, height, np.int64(REFLECT))
        for at in range(0, step, 16):
            total = times(levels16(rows[down_reach] + at), splat16(down[0]))
            for tap in range(1, down_reach + 1):
                pair = plus(levels16(rows[down_reach - tap] + at), levels16(rows[down_reach + tap] + at))
                total = times_plus(pair, splat16(down[tap]), total)
            store(line + 4 * at, total)
        for tap in range(1, reach + 1):
            for x in (-tap, width - 1 + tap):
                copy(line + 12 * x, line + 12 * folded(x, width, np.int64(REFLECT)), 12)
        for at in range(0, 4 * step, 64):
            total = times(load16(line + at), splat16(across[0]))
            for tap in range(1, reach + 1):
                pair = plus(load16(line + at - 12 * tap), load16(line + at + 12 * tap))
                total = times_plus(pair, splat16(across[tap]), total)
            store(result + at, total)
        to_levels(result, step, 0.5, out.address + y * step)


@kernel
def run(call: Call, width: float, height: float, sigma: float) -> Result:
    """Blurs with a filter of that width and height."""
    out = next_canvas(call.canvas, call.canvas.height, call.canvas.width)
    last = after(out) + _blur_bytes(out.width, int(max(width, height)))
    if last > call.end:
        return last, out
    _blur(call.canvas, int(width), int(height), sigma, out)
    return layout.DONE, out
