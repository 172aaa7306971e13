"""A sample's crop, flip, shift and angle. They are torchvision's distributions, drawn from (key, sample)."""

import math
from typing import Any, NamedTuple

import numpy as np

from benchlib.backends.native.kernels.simd import inlined, kernel

FLIP, ANGLE, RIGHT, DOWN, LEFT, TOP, _ATTEMPTS = range(7)  # which of a sample's random numbers


class Axis(NamedTuple):
    """Along one side: `length` source pixels from `start` are resized to `resized`, less the first `skip`."""

    start: float
    length: float
    resized: int
    skip: int


@inlined
def _mixed(value: np.uint64) -> np.uint64:
    """SplitMix64's output function."""
    value = (value ^ (value >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ (value >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return value ^ (value >> np.uint64(31))


@kernel
def _uniform(key: np.uint64, sample: int, which: int) -> float:
    step = np.uint64(0x9E3779B97F4A7C15)
    state = _mixed(key + np.uint64(sample) * step)
    return float(_mixed(state + np.uint64(which + 1) * step) >> np.uint64(11)) / 2.0**53


@inlined
def uniform(job: Any, sample: int, which: int) -> float:
    """From 0 up to 1."""
    return _uniform(job.key, sample, np.int64(which))


@kernel
def random_box(job: Any, sample: int, height: int, width: int) -> tuple[int, int, int, int]:
    """Top, left, rows and columns."""
    low, high = math.log(job.ratio_low), math.log(job.ratio_high)
    for which in range(_ATTEMPTS, _ATTEMPTS + 20, 2):
        area = (
            height * width * (job.scale_low + (job.scale_high - job.scale_low) * uniform(job, sample, which))
        )
        ratio = math.exp(low + (high - low) * uniform(job, sample, which + 1))
        wide, tall = np.rint(math.sqrt(area * ratio)), np.rint(math.sqrt(area / ratio))
        if 0 < wide <= width and 0 < tall <= height:
            rows, columns = int(tall), int(wide)
            top = int(uniform(job, sample, TOP) * (height - rows + 1))
            return top, int(uniform(job, sample, LEFT) * (width - columns + 1)), rows, columns
    rows, columns = height, width
    if width / height < job.ratio_low:
        rows = max(1, int(np.rint(width / job.ratio_low)))
    elif width / height > job.ratio_high:
        columns = max(1, int(np.rint(height * job.ratio_high)))
    return (height - rows) // 2, (width - columns) // 2, rows, columns


@kernel
def axes_of(job: Any, sample: int, height: int, width: int) -> tuple[Axis, Axis]:
    """Down, and across."""
    if job.crops_at_random:
        top, left, rows, columns = random_box(job, sample, height, width)
        return Axis(float(top), float(rows), job.height, 0), Axis(float(left), float(columns), job.width, 0)
    rows, columns = height, width
    if job.short_side:
        short = min(height, width)
        rows, columns = height * job.short_side // short, width * job.short_side // short
    top, left = int(np.rint((rows - job.height) / 2)), int(np.rint((columns - job.width) / 2))
    return Axis(0.0, float(height), rows, top), Axis(0.0, float(width), columns, left)


@inlined
def taps_of(axis: Axis) -> int:
    """How many source pixels each output pixel is mixed from."""
    within = math.ceil(axis.start + axis.length) - math.floor(axis.start)
    return min(within, math.ceil(2 * max(1.0, axis.length / axis.resized)))


@inlined
def centre_of(axis: Axis, position: int) -> float:
    """Where in the source the output pixel at `position` lies."""
    return axis.start + (position + axis.skip + 0.5) * (axis.length / axis.resized)


@inlined
def first_tap(axis: Axis, position: int) -> int:
    """The first source pixel that it is mixed from, unless that or the last lies outside the stretch."""
    return int(centre_of(axis, position) - max(1.0, axis.length / axis.resized) + 0.5)


@kernel
def span_of(axis: Axis, count: int) -> tuple[int, int]:
    """The range of source pixels that `count` output pixels need."""
    taps = taps_of(axis)
    lowest, highest = math.floor(axis.start), math.ceil(axis.start + axis.length) - taps
    first, last = first_tap(axis, np.int64(0)), first_tap(axis, count - 1)
    return max(lowest, min(first, highest)), max(lowest, min(last, highest)) + taps
