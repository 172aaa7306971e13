"""Random erasing, in the batch itself."""

import math
from typing import Any

import numpy as np

from benchlib.native.kernels.draws import mixed, uniform
from benchlib.native.kernels.layout import NO_NOISE, NOISE_PER_PIXEL, NORMAL_VALUES
from benchlib.native.kernels.pixels import Target, write_normalised
from benchlib.native.kernels.simd import doubles_at, kernel

_NUMBERS_PER_BOX = 32


@kernel
def _box(job: Any, sample: int, first: int, given: Any) -> tuple[int, int, int, int]:
    """Top, left, rows and columns. It is empty if ten attempts do not fit."""
    low, high = math.log(given[3]), math.log(given[4])
    for which in range(first + 3, first + 23, 2):
        share = (given[1] + (given[2] - given[1]) * uniform(job, sample, which)) / given[0]
        area, ratio = (
            job.height * job.width * share,
            math.exp(low + (high - low) * uniform(job, sample, which + 1)),
        )
        rows, columns = int(np.rint(math.sqrt(area * ratio))), int(np.rint(math.sqrt(area / ratio)))
        if rows < job.height and columns < job.width:
            top = int(uniform(job, sample, first) * (job.height - rows + 1))
            return top, int(uniform(job, sample, first + 1) * (job.width - columns + 1)), rows, columns
    return 0, 0, 0, 0


@kernel
def erase(job: Any, sample: int, first: int, given: Any, target: Target) -> None:
    """`given`: the boxes, their scale and ratio, the noise, where its values are, and three fixed values."""
    noise, normal = int(given[5]), doubles_at(job.tables + 8 * int(given[6]))
    for number in range(int(given[0])):
        which = (first << 32) + number * _NUMBERS_PER_BOX
        top, left, rows, columns = _box(job, sample, which, given)
        seed = np.uint64(uniform(job, sample, which + 2) * 2.0**53)
        for y in range(top, top + rows):
            for position in range(y * job.width + left, y * job.width + left + columns):
                bits = mixed(seed + np.uint64(position if noise == NOISE_PER_PIXEL else 0))
                for channel in range(target.channels):
                    drawn = np.int64(bits >> np.uint64(16 * channel)) & (NORMAL_VALUES - 1)
                    value = given[7 + channel] if noise == NO_NOISE else normal[drawn]
                    write_normalised(target, position, channel, np.float32(value))
