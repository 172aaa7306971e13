"""The step that mirrors an image, or turns it upside down."""

from benchlib.native.kernels import layout
from benchlib.native.kernels.call import Call, Result, next_canvas
from benchlib.native.kernels.pixels import Canvas, after
from benchlib.native.kernels.simd import (
    copy,
    ints_at,
    kernel,
)


@kernel
def _flip(source: Canvas, mirrors: bool, out: Canvas) -> None:
    step = 3 * source.width
    for y in range(source.height):
        dest = out.address + y * step
        if mirrors:  # four bytes at a time; the next pixel overwrites the last of them
            for x in range(0, step, 3):
                ints_at(dest + x)[0] = ints_at(source.address + (y + 1) * step - 3 - x)[0]
        else:
            copy(dest, source.address + (source.height - 1 - y) * step, step)


@kernel
def run(call: Call, mirrors: float) -> Result:
    out = next_canvas(call.canvas, call.canvas.height, call.canvas.width)
    if after(out) > call.end:
        return after(out), out
    _flip(call.canvas, mirrors != 0, out)
    return layout.DONE, out
