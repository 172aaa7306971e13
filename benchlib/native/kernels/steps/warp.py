"""The step that rotates, shifts, scales and shears."""

import math
from typing import Any

import numpy as np

from benchlib.native.kernels import layout
from benchlib.native.kernels.call import Call, Result, next_canvas
from benchlib.native.kernels.cropping import crop
from benchlib.native.kernels.layout import BICUBIC, EDGE, NEAREST
from benchlib.native.kernels.pixels import (
    Canvas,
    after,
    canvas_bytes,
    floats_bytes,
    to_levels,
)
from benchlib.native.kernels.simd import (
    floats_at,
    four_pixels,
    inlined,
    ints_at,
    kernel,
    levels16,
    load4,
    splat4,
    splat16,
    store,
    times,
    times_plus,
)

_BORDER = 2  # pixels that a bicubic filter reads beyond the edge
_F = np.float32


@kernel
def _inverse_matrix(centre: Any, degrees: float, shift: Any, scale: float, shear: Any) -> Any:
    """Returns the matrix from a place in the result to one in the source, for torchvision's `affine`."""
    turn, slant_x, slant_y = math.radians(degrees), math.tan(math.radians(shear[0])), math.radians(shear[1])
    a, c = math.cos(turn - slant_y) / math.cos(slant_y), math.sin(turn - slant_y) / math.cos(slant_y)
    b, d = -a * slant_x - math.sin(turn), math.cos(turn) - c * slant_x
    x, y = centre[0] + shift[0], centre[1] + shift[1]
    across = d / scale, -b / scale, centre[0] + (b * y - d * x) / scale
    return across, (-c / scale, a / scale, centre[1] + (c * x - a * y) / scale)


@inlined
def _warp_bytes(height: int, width: int) -> int:
    return canvas_bytes(height + 2 * _BORDER, width + 2 * _BORDER) + 14 * floats_bytes(width)


@kernel
def _locate(source: Canvas, matrix: Any, y: int, less: float, step: int, offsets: int, parts: int) -> None:
    """Writes each pixel's offset in rows of `step` bytes, or -1, and its fractions across and down."""
    (a, b, c), (d, e, f), width, height = matrix[0], matrix[1], source.width, source.height
    at, right, down = ints_at(offsets), floats_at(parts), floats_at(parts + floats_bytes(width))
    u_start, v_start = a / 2 + b * (y + 0.5) + c, d / 2 + e * (y + 0.5) + f
    for x in range(width):
        u, v = u_start + a * np.int32(x), v_start + d * np.int32(x)
        inside = (u >= 0) & (u < width) & (v >= 0) & (v < height)
        column, row = np.floor(u - less), np.floor(v - less)
        at[x] = np.int32((row + 2 * less) * step + 3 * (column + 2 * less) if inside else -1.0)
        right[x], down[x] = u - less - column, v - less - row


@kernel
def _cubic_weights(fractions: int, count: int, weights: int) -> None:
    """Writes four weights for each fraction. Pillow warps with a sharper cubic than it resizes with."""
    parts, out = floats_at(fractions), floats_at(weights)
    for x in range(count):
        part, rest = parts[x], _F(1) - parts[x]
        out[4 * x], out[4 * x + 3] = -part * rest * rest, -part * part * rest
        out[4 * x + 1], out[4 * x + 2] = rest * (_F(1) + part * rest), part * (_F(1) + part * rest)


@inlined
def _cubic(corner: int, step: int, across: Any, down: Any) -> Any:
    rows = times(levels16(corner), splat16(down[0]))
    for row in range(1, 4):
        rows = times_plus(levels16(corner + row * step), splat16(down[row]), rows)
    a, b, c, d = four_pixels(rows)
    level = times_plus(b, splat4(across[1]), times(a, splat4(across[0])))
    return times_plus(d, splat4(across[3]), times_plus(c, splat4(across[2]), level))


@inlined
def _linear(corner: int, step: int, right: np.float32, down: np.float32) -> Any:
    rows = times_plus(levels16(corner + step), splat16(down), times(levels16(corner), splat16(_F(1) - down)))
    a, b, _, _ = four_pixels(rows)
    return times_plus(b, splat4(right), times(a, splat4(_F(1) - right)))


@kernel
def _warp(source: Canvas, matrix: Any, filter: int, fill: Any, out: Canvas) -> None:
    width, line_bytes = source.width, floats_bytes(source.width)
    framed = Canvas(after(out), source.height + 2 * _BORDER, width + 2 * _BORDER)
    offsets, step = after(framed), 3 * framed.width
    parts, weights, line = offsets + line_bytes, offsets + 3 * line_bytes, offsets + 11 * line_bytes
    if filter == NEAREST:
        packed = np.int32(fill[0] | fill[1] << 8 | fill[2] << 16)
        for y in range(source.height):
            _locate(source, matrix, y, 0.0, 3 * width, offsets, parts)
            for x in range(width):
                at = ints_at(offsets)[x]
                ints_at(out.address + 3 * (y * width + x))[0] = (
                    packed if at < 0 else ints_at(source.address + at)[0]
                )
        return
    crop(source, np.int64(-_BORDER), np.int64(-_BORDER), np.int64(EDGE), fill, framed)
    for channel in range(4):
        floats_at(line)[channel] = fill[channel % 3]
    outside, down_weights = load4(line), weights + 4 * line_bytes
    for y in range(source.height):
        _locate(source, matrix, y, 0.5, step, offsets, parts)
        if filter == BICUBIC:
            _cubic_weights(parts, width, weights)
            _cubic_weights(parts + line_bytes, width, down_weights)
        for x in range(width):
            corner = framed.address + ints_at(offsets)[x]
            if corner < framed.address:
                level = outside
            elif filter == BICUBIC:
                level = _cubic(corner, step, floats_at(weights + 16 * x), floats_at(down_weights + 16 * x))
            else:
                level = _linear(
                    corner + step + 3, step, floats_at(parts)[x], floats_at(parts + line_bytes)[x]
                )
            store(line + 12 * x, level)
        to_levels(line, 3 * width, 1e-3, out.address + 3 * y * width)  # so that 254.9999 is not cut to 254


@inlined
def _shift(pixels: float, rounding: float) -> float:
    return np.rint(pixels) if rounding == layout.NEAREST_PIXEL else np.trunc(pixels) if rounding else pixels


@kernel
def run(
    call: Call,
    clockwise: float,
    shift_x: float,
    shift_y: float,
    share_x: float,
    share_y: float,
    rounding: float,
    scale: float,
    shear_x: float,
    shear_y: float,
    centre: float,
    filter: float,
    red: float,
    green: float,
    blue: float,
) -> Result:
    """Warps as torchvision's `affine` does. It shifts by so many pixels and by so large a share of a side."""
    height, width = call.canvas.height, call.canvas.width
    out = next_canvas(call.canvas, height, width)
    if after(out) + _warp_bytes(height, width) > call.end:
        return after(out) + _warp_bytes(height, width), out
    shift = _shift(shift_x + share_x * width, rounding), _shift(shift_y + share_y * height, rounding)
    matrix = _inverse_matrix((centre * width, centre * height), clockwise, shift, scale, (shear_x, shear_y))
    _warp(call.canvas, matrix, int(filter), (int(red), int(green), int(blue)), out)
    return layout.DONE, out
