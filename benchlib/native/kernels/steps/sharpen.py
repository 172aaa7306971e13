"""The step that sharpens, as Pillow does."""

import numpy as np

from benchlib.native.kernels import layout
from benchlib.native.kernels.call import Call, Result, next_canvas
from benchlib.native.kernels.pixels import Canvas, after, blended, floats_bytes
from benchlib.native.kernels.simd import (
    bytes_at,
    copy,
    kernel,
    shorts_at,
)


@kernel
def _sharpen(source: Canvas, factor: float, out: Canvas) -> None:
    """Moves an image away from Pillow's smoothing of it, which leaves the outermost pixels as they are."""
    step, sums = 3 * source.width, shorts_at(after(out))
    copy(out.address, source.address, step * source.height)
    for y in range(1, source.height - 1):
        at = source.address + y * step
        above, row, below, dest = (
            bytes_at(at - step),
            bytes_at(at),
            bytes_at(at + step),
            bytes_at(out.address + y * step),
        )
        for i in range(step):
            sums[i] = above[i] + row[i] + below[i]
        for i in range(3, step - 3):
            total = np.int32(sums[i - 3] + sums[i] + sums[i + 3] + np.uint16(4) * row[i])
            smooth = np.int32(np.float32(total) * np.float32(1 / 13) + np.float32(0.5))
            dest[i] = blended(np.float32(smooth), row[i], np.float32(factor))


@kernel
def run(call: Call, factor: float) -> Result:
    out = next_canvas(call.canvas, call.canvas.height, call.canvas.width)
    last = after(out) + floats_bytes(3 * out.width)
    if last > call.end:
        return last, out
    _sharpen(call.canvas, factor, out)
    return layout.DONE, out
