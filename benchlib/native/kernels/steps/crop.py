"""The step that pads and crops."""

import numpy as np

from benchlib.native.kernels import layout
from benchlib.native.kernels.call import Call, Result, next_canvas
from benchlib.native.kernels.cropping import crop
from benchlib.native.kernels.pixels import after
from benchlib.native.kernels.simd import (
    inlined,
    kernel,
)


@inlined
def _start(length: int, before: int, behind: int, size: int, where: float, chance: float) -> int:
    """Returns where a crop starts along one side, which is padded `before` and `behind`."""
    spare = before + length + behind - size
    if where == layout.CENTRED:
        return (int(np.rint(spare / 2)) if spare >= 0 else -(-spare // 2)) - before
    return int(chance * (abs(spare) + 1)) + min(spare, 0) - before


@kernel
def run(
    call: Call,
    height: float,
    width: float,
    left: float,
    top: float,
    right: float,
    bottom: float,
    where: float,
    down: float,
    across: float,
    padding: float,
    red: float,
    green: float,
    blue: float,
) -> Result:
    """Pads the four sides, and crops. A size of 0 takes all. `down` and `across` are chances from 0 to 1."""
    canvas = call.canvas
    rows, columns = int(top + bottom) + canvas.height, int(left + right) + canvas.width
    out = next_canvas(canvas, int(height) if height else rows, int(width) if width else columns)
    if where == layout.ANYWHERE and (out.height > rows or out.width > columns):
        return layout.TOO_SMALL, out
    if after(out) > call.end:
        return after(out), out
    y = _start(canvas.height, int(top), int(bottom), out.height, where, down)
    x = _start(canvas.width, int(left), int(right), out.width, where, across)
    crop(canvas, y, x, int(padding), (int(red), int(green), int(blue)), out)
    return layout.DONE, out
