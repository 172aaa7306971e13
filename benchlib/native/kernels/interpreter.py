"""Runs a job's program on one image. `layout` has its form, and `native.program` writes it."""

from typing import Any

import numpy as np

from benchlib.native.kernels import colours, filters, layout, moves
from benchlib.native.kernels.draws import (
    PER_INSTRUCTION,
    random_box,
    stretched,
    uniform,
    with_short_side,
)
from benchlib.native.kernels.erase import erase
from benchlib.native.kernels.layout import DONE
from benchlib.native.kernels.pixels import (
    Canvas,
    Picture,
    Target,
    after,
    as_target,
    floats_bytes,
    to_floats,
    write_pixels,
)
from benchlib.native.kernels.resize import resize, resize_bytes
from benchlib.native.kernels.simd import doubles_at, inlined, kernel, longs_at

_ARGUMENT_BYTES = 128
_AT_ONCE = 1024  # pixels that go through the first-level cache together

# The functions below return an outcome and the new canvas. They leave room for arguments after the old one.
Result = tuple[int, Canvas]


@inlined
def _next(canvas: Canvas, height: int, width: int) -> Canvas:
    return Canvas(after(canvas) + _ARGUMENT_BYTES, height, width)


@inlined
def _colour(given: Any, first: int) -> tuple[int, int, int]:
    return int(given[first]), int(given[first + 1]), int(given[first + 2])


@kernel
def _resized(job: Any, sample: int, first: int, canvas: Canvas, boxed: bool, given: Any, end: int) -> Result:
    height, width, filter = int(given[0]), int(given[1]), int(given[2])
    top, left, rows, columns = 0, 0, canvas.height, canvas.width
    if boxed:
        scale, ratio = (given[3], given[4]), (given[5], given[6])
        top, left, rows, columns = random_box(job, sample, first, rows, columns, scale, ratio)
    elif not width:
        height, width = with_short_side(rows, columns, height)
    down, across = stretched(top, rows, height, filter), stretched(left, columns, width, filter)
    out = _next(canvas, height, width)
    last = after(out) + resize_bytes(down, across)
    if last > end:
        return last, out
    resize(
        Picture(canvas.address, 3 * canvas.width), down, across, np.bool_(False), as_target(out), after(out)
    )
    return DONE, out


@inlined
def _crop_start(length: int, before: int, behind: int, size: int, where: int, chance: float) -> int:
    spare = before + length + behind - size
    if where == layout.CENTRED:
        return (int(np.rint(spare / 2)) if spare >= 0 else -(-spare // 2)) - before
    return int(chance * (abs(spare) + 1)) + min(spare, 0) - before


@kernel
def _cropped(canvas: Canvas, given: Any, end: int) -> Result:
    left, top, right, bottom = int(given[2]), int(given[3]), int(given[4]), int(given[5])
    where = int(given[6])
    rows, columns = top + canvas.height + bottom, left + canvas.width + right
    out = _next(canvas, int(given[0]) if given[0] else rows, int(given[1]) if given[1] else columns)
    if where == layout.ANYWHERE and (out.height > rows or out.width > columns):
        return layout.TOO_SMALL, out
    if after(out) > end:
        return after(out), out
    top = _crop_start(canvas.height, top, bottom, out.height, where, given[7])
    left = _crop_start(canvas.width, left, right, out.width, where, given[8])
    moves.crop(canvas, top, left, int(given[9]), _colour(given, np.int64(10)), out)
    return DONE, out


@inlined
def _shift(pixels: float, rounding: float) -> float:
    return np.rint(pixels) if rounding == layout.NEAREST_PIXEL else np.trunc(pixels) if rounding else pixels


@kernel
def _redrawn(canvas: Canvas, operation: int, given: Any, end: int) -> Result:
    """For what keeps the size, and cannot work in place."""
    height, width = canvas.height, canvas.width
    out, size = _next(canvas, height, width), int(max(given[0], given[1])) if operation == layout.BLUR else 0
    work = moves.warp_bytes(height, width) if operation == layout.WARP else filters.blur_bytes(width, size)
    if after(out) + work > end:
        return after(out) + work, out
    if operation == layout.WARP:
        shift = _shift(given[1] + given[3] * width, given[5]), _shift(given[2] + given[4] * height, given[5])
        centre = given[9] * width, given[9] * height
        matrix = moves.inverse_matrix(centre, given[0], shift, given[6], (given[7], given[8]))
        moves.warp(canvas, matrix, int(given[10]), _colour(given, np.int64(11)), out)
    elif operation == layout.BLUR:
        filters.blur(canvas, int(given[0]), int(given[1]), given[2], out)
    elif operation == layout.SHARPNESS:
        filters.sharpen(canvas, given[0], out)
    else:
        moves.flip(canvas, operation == layout.MIRROR, out)
    return DONE, out


@kernel
def _finish(job: Any, canvas: Canvas, target: Target) -> int:
    if not job.height:
        found = longs_at(target.address)
        found[0], found[1], found[2] = canvas
        return DONE
    if canvas.height != job.height or canvas.width != job.width:
        return layout.OTHER_SHAPE
    line = after(canvas)
    for position in range(0, target.pixels, _AT_ONCE):
        count = min(_AT_ONCE, target.pixels - position)
        to_floats(canvas.address + 3 * position, 3 * count, line)
        write_pixels(target, line, count, position, line + floats_bytes(3 * _AT_ONCE))
    return DONE


@kernel
def run(job: Any, sample: int, canvas: Canvas, target: Target, end: int) -> int:
    program, tables, at, outcome = doubles_at(job.program), doubles_at(job.tables), 0, np.int64(DONE)
    while outcome == DONE and program[at] != layout.STOP:
        last = after(canvas) + max(colours.WORK_BYTES, 2 * floats_bytes(3 * _AT_ONCE))
        if last > end:
            return last
        operation, count, given = int(program[at]), int(program[at + 1]), doubles_at(after(canvas))
        first = (2 * at + 1) * PER_INSTRUCTION  # of its random numbers. Those of its arguments come next
        for number in range(count):
            entry = at + 2 + 3 * number
            low, high, choices = program[entry], program[entry + 1], program[entry + 2]
            chance = uniform(job, sample, first + PER_INSTRUCTION + number) if low != high or choices else 0.0
            given[number] = (
                tables[int(low) + int(chance * choices)] if choices else low + (high - low) * chance
            )
        at += 2 + 3 * count
        if operation == layout.SKIP_UNLESS:
            at += 0 if given[0] < given[1] else int(given[2])
        elif operation == layout.FINISH:
            outcome = _finish(job, canvas, target)
        elif operation == layout.ERASE:
            erase(job, sample, first, given, target)
        elif operation == layout.RESIZE or operation == layout.RESIZED_CROP:
            outcome, canvas = _resized(job, sample, first, canvas, operation != layout.RESIZE, given, end)
        elif operation == layout.CROP:
            outcome, canvas = _cropped(canvas, given, end)
        elif layout.BRIGHTNESS <= operation <= layout.EQUALIZE:
            colours.change(canvas, operation, given[0])
        else:
            outcome, canvas = _redrawn(canvas, operation, given, end)
    return int(outcome)
