"""The step that resizes the whole image, or a random box of it."""

import numpy as np

from benchlib.native.kernels.call import Call, Result, next_canvas
from benchlib.native.kernels.draws import random_box, stretched, with_short_side
from benchlib.native.kernels.layout import DONE
from benchlib.native.kernels.pixels import Picture, after, as_target
from benchlib.native.kernels.resize import resize, resize_bytes
from benchlib.native.kernels.simd import kernel


@kernel
def run(
    call: Call,
    height: float,
    width: float,
    filter: float,
    scale_low: float,
    scale_high: float,
    ratio_low: float,
    ratio_high: float,
) -> Result:
    """Resizes a random box, or all for a ratio of 0. Without a `width`, `height` is the short side."""
    canvas, size = call.canvas, (int(height), int(width))
    top, left, rows, columns = 0, 0, canvas.height, canvas.width
    if ratio_high:
        scale, ratio = (scale_low, scale_high), (ratio_low, ratio_high)
        top, left, rows, columns = random_box(
            call.job, call.sample, call.first_draw, rows, columns, scale, ratio
        )
    elif not width:
        size = with_short_side(rows, columns, size[0])
    down, across = stretched(top, rows, size[0], int(filter)), stretched(left, columns, size[1], int(filter))
    out = next_canvas(canvas, size[0], size[1])
    last = after(out) + resize_bytes(down, across)
    if last > call.end:
        return last, out
    resize(
        Picture(canvas.address, 3 * canvas.width), down, across, np.bool_(False), as_target(out), after(out)
    )
    return DONE, out
