"""The step that erases random boxes, in the batch itself."""

import math
from typing import Any

import numpy as np

from benchlib.native.kernels.call import Call, Result
from benchlib.native.kernels.draws import mixed, uniform
from benchlib.native.kernels.layout import DONE, NO_NOISE, NOISE_PER_PIXEL, NORMAL_VALUES
from benchlib.native.kernels.pixels import write_normalised
from benchlib.native.kernels.simd import doubles_at, kernel

_NUMBERS_PER_BOX = 32


@kernel
def _box(job: Any, sample: int, first: int, scale: Any, ratio: Any) -> tuple[int, int, int, int]:
    """Returns a box's top, left, rows and columns. It is empty if ten attempts do not fit."""
    low, high = math.log(ratio[0]), math.log(ratio[1])
    for which in range(first + 3, first + 23, 2):
        area = job.height * job.width * (scale[0] + (scale[1] - scale[0]) * uniform(job, sample, which))
        aspect = math.exp(low + (high - low) * uniform(job, sample, which + 1))
        rows, columns = int(np.rint(math.sqrt(area * aspect))), int(np.rint(math.sqrt(area / aspect)))
        if rows < job.height and columns < job.width:
            top = int(uniform(job, sample, first) * (job.height - rows + 1))
            return top, int(uniform(job, sample, first + 1) * (job.width - columns + 1)), rows, columns
    return 0, 0, 0, 0


@kernel
def run(
    call: Call,
    boxes: float,
    scale_low: float,
    scale_high: float,
    ratio_low: float,
    ratio_high: float,
    noise: float,
    normal_values: float,
    red: float,
    green: float,
    blue: float,
) -> Result:
    """Fills boxes with a colour, or with noise from the `normal_values` at that place in the job's tables."""
    job, sample, target, colour = call.job, call.sample, call.target, (red, green, blue)
    normal = doubles_at(job.tables + 8 * int(normal_values))
    for number in range(int(boxes)):
        which = (call.first_draw << 32) + number * _NUMBERS_PER_BOX
        scale = scale_low / boxes, scale_high / boxes
        top, left, rows, columns = _box(job, sample, which, scale, (ratio_low, ratio_high))
        seed = np.uint64(uniform(job, sample, which + 2) * 2.0**53)
        for y in range(top, top + rows):
            for position in range(y * job.width + left, y * job.width + left + columns):
                bits = mixed(seed + np.uint64(position if noise == NOISE_PER_PIXEL else 0))
                for channel in range(target.channels):
                    drawn = np.int64(bits >> np.uint64(16 * channel)) & (NORMAL_VALUES - 1)
                    value = colour[channel] if noise == NO_NOISE else normal[drawn]
                    write_normalised(target, position, channel, np.float32(value))
    return DONE, call.canvas
