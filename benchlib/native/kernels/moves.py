"""Crops, flips and affine warps. Each writes a new canvas, and works in the memory after that."""

import math
from typing import Any

import numpy as np

from benchlib.native.kernels.layout import BICUBIC, CONSTANT, EDGE, NEAREST, REFLECT
from benchlib.native.kernels.pixels import Canvas, after, canvas_bytes, floats_bytes, to_levels
from benchlib.native.kernels.simd import (
    bytes_at,
    copy,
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


@inlined
def folded(position: int, length: int, padding: int) -> int:
    """The pixel that padding of that kind repeats, or -1 for the fill."""
    if 0 <= position < length:
        return position
    if padding == CONSTANT:
        return -1
    if padding == EDGE or length == 1:
        return min(max(position, 0), length - 1)
    period = 2 * length - 2 if padding == REFLECT else 2 * length
    position %= period
    return position if position < length else period - position - (padding != REFLECT)


@kernel
def crop(source: Canvas, top: int, left: int, padding: int, fill: Any, out: Canvas) -> None:
    """The crop may reach beyond the source."""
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


@kernel
def flip(source: Canvas, mirrors: bool, out: Canvas) -> None:
    step = 3 * source.width
    for y in range(source.height):
        dest = out.address + y * step
        if mirrors:  # four bytes at a time; the next pixel overwrites the last of them
            for x in range(0, step, 3):
                ints_at(dest + x)[0] = ints_at(source.address + (y + 1) * step - 3 - x)[0]
        else:
            copy(dest, source.address + (source.height - 1 - y) * step, step)


@kernel
def inverse_matrix(centre: Any, degrees: float, shift: Any, scale: float, shear: Any) -> Any:
    """From a place in the result to one in the source, for the arguments of torchvision's `affine`."""
    turn, slant_x, slant_y = math.radians(degrees), math.tan(math.radians(shear[0])), math.radians(shear[1])
    a, c = math.cos(turn - slant_y) / math.cos(slant_y), math.sin(turn - slant_y) / math.cos(slant_y)
    b, d = -a * slant_x - math.sin(turn), math.cos(turn) - c * slant_x
    x, y = centre[0] + shift[0], centre[1] + shift[1]
    across = d / scale, -b / scale, centre[0] + (b * y - d * x) / scale
    return across, (-c / scale, a / scale, centre[1] + (c * x - a * y) / scale)


@inlined
def warp_bytes(height: int, width: int) -> int:
    return canvas_bytes(height + 2 * _BORDER, width + 2 * _BORDER) + 14 * floats_bytes(width)


@kernel
def _locate(source: Canvas, matrix: Any, y: int, less: float, step: int, offsets: int, parts: int) -> None:
    """For a row: each pixel's offset in rows of `step` bytes, or -1, and its fractions across and down."""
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
    """Pillow warps with a sharper cubic than it resizes with."""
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
def warp(source: Canvas, matrix: Any, filter: int, fill: Any, out: Canvas) -> None:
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
