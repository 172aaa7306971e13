"""The step that writes an image into its batch."""

from benchlib.native.kernels.call import Call, Result
from benchlib.native.kernels.layout import DONE, OTHER_SHAPE
from benchlib.native.kernels.pixels import after, floats_bytes, to_floats, write_pixels
from benchlib.native.kernels.simd import kernel, longs_at

_AT_ONCE = 1024  # pixels that go through the first-level cache together


@kernel
def run(call: Call) -> Result:
    """Normalises the image into the target. For a job of any shape, it writes where the image lies."""
    job, canvas, target = call.job, call.canvas, call.target
    if not job.height:
        found = longs_at(target.address)
        found[0], found[1], found[2] = canvas
        return DONE, canvas
    if canvas.height != job.height or canvas.width != job.width:
        return OTHER_SHAPE, canvas
    line, line_bytes = after(canvas), floats_bytes(3 * _AT_ONCE)
    if line + 2 * line_bytes > call.end:
        return line + 2 * line_bytes, canvas
    for position in range(0, target.pixels, _AT_ONCE):
        count = min(_AT_ONCE, target.pixels - position)
        to_floats(canvas.address + 3 * position, 3 * count, line)
        write_pixels(target, line, count, position, line + line_bytes)
    return DONE, canvas
