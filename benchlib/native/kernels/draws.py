"""A sample's random numbers, which follow from (key, sample), and the crop that they choose."""

import math
from typing import Any, NamedTuple

import numpy as np

from benchlib.native.kernels.layout import (
    BICUBIC,
    BILINEAR,
    EITHER,
    GIVEN_BOX,
    GIVEN_WINDOW,
    LANCZOS,
    NEAREST,
    RANDOM_BOX,
    SHORT_SIDE,
    STRETCHED,
)
from benchlib.native.kernels.simd import inlined, kernel

FLIP, ANGLE, RIGHT, DOWN, LEFT, TOP, _ATTEMPTS = range(7)  # which of a sample's random numbers
_FILTER = 26


class Axis(NamedTuple):
    """Along one side: `length` source pixels from `start` are resized to `resized`.

    Of those, `count` are wanted after the first `skip`.
    """

    start: float
    length: float
    resized: int
    skip: int
    count: int  # type: ignore[assignment]
    filter: int


@inlined
def mixed(value: np.uint64) -> np.uint64:
    """Returns SplitMix64's output function of a value."""
    value = (value ^ (value >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ (value >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return value ^ (value >> np.uint64(31))


@kernel
def _uniform(key: np.uint64, sample: int, which: int) -> float:
    step = np.uint64(0x9E3779B97F4A7C15)
    state = mixed(key + np.uint64(sample) * step)
    return float(mixed(state + np.uint64(which + 1) * step) >> np.uint64(11)) / 2.0**53


@inlined
def uniform(job: Any, sample: int, which: int) -> float:
    """Draws a number from 0 up to 1."""
    return _uniform(job.key, sample, np.int64(which))


@kernel
def random_box(
    job: Any, sample: int, first: int, height: int, width: int, scale: Any, ratio: Any
) -> tuple[int, int, int, int]:
    """Draws a crop's top, left, rows and columns, as torchvision does.

    It uses the numbers from `first` on.
    """
    low, high = math.log(ratio[0]), math.log(ratio[1])
    for which in range(first + _ATTEMPTS, first + _ATTEMPTS + 20, 2):
        area = height * width * (scale[0] + (scale[1] - scale[0]) * uniform(job, sample, which))
        aspect = math.exp(low + (high - low) * uniform(job, sample, which + 1))
        wide, tall = np.rint(math.sqrt(area * aspect)), np.rint(math.sqrt(area / aspect))
        if 0 < wide <= width and 0 < tall <= height:
            rows, columns = int(tall), int(wide)
            top = int(uniform(job, sample, first + TOP) * (height - rows + 1))
            return top, int(uniform(job, sample, first + LEFT) * (width - columns + 1)), rows, columns
    rows, columns = height, width
    if width / height < ratio[0]:
        rows = max(1, int(np.rint(width / ratio[0])))
    elif width / height > ratio[1]:
        columns = max(1, int(np.rint(height * ratio[1])))
    return (height - rows) // 2, (width - columns) // 2, rows, columns


@inlined
def stretched(start: int, length: int, resized: int, filter: int) -> Axis:
    skip: Any = np.int64(0)
    return Axis(float(start), float(length), resized, skip, resized, filter)


@inlined
def with_short_side(height: int, width: int, side: int) -> tuple[int, int]:
    return height * side // min(height, width), width * side // min(height, width)


@inlined
def _centred(length: int, resized: int, count: int, filter: int) -> Axis:
    count = count if count else resized
    return Axis(0.0, float(length), resized, int(np.rint((resized - count) / 2)), count, filter)


@kernel
def axes_of(job: Any, sample: int, height: int, width: int) -> tuple[Axis, Axis]:
    """Returns the axes down and across, for the job's first step."""
    filter = job.interpolation
    if filter == EITHER:
        filter = BICUBIC if uniform(job, sample, _FILTER) < 0.5 else BILINEAR
    if job.opening == RANDOM_BOX:
        scale, ratio = (job.scale_low, job.scale_high), (job.ratio_low, job.ratio_high)
        top, left, rows, columns = random_box(job, sample, np.int64(0), height, width, scale, ratio)
        return stretched(top, rows, job.rows, filter), stretched(left, columns, job.columns, filter)
    if job.opening == GIVEN_BOX:
        return stretched(job.top, job.rows, job.rows, filter), stretched(
            job.left, job.columns, job.columns, filter
        )
    if job.opening == GIVEN_WINDOW:
        return (
            Axis(float(job.top), float(job.box_rows), job.resized_rows, job.rows_skipped, job.rows, filter),
            Axis(
                float(job.left),
                float(job.box_columns),
                job.resized_columns,
                job.columns_skipped,
                job.columns,
                filter,
            ),
        )
    rows, columns = (job.rows, job.columns) if job.opening == STRETCHED else (height, width)
    if job.opening == SHORT_SIDE:
        rows, columns = with_short_side(height, width, job.short_side)
    return _centred(height, rows, job.rows, filter), _centred(width, columns, job.columns, filter)


@inlined
def _reach(axis: Axis) -> float:
    """Returns how far from its centre the filter takes source pixels."""
    if axis.filter == NEAREST:
        return 0.5
    return max(1.0, axis.length / axis.resized) * (
        3 if axis.filter == LANCZOS else 2 if axis.filter == BICUBIC else 1
    )


@inlined
def taps_of(axis: Axis) -> int:
    """Returns how many source pixels each output pixel is mixed from."""
    within = math.ceil(axis.start + axis.length) - math.floor(axis.start)
    return min(within, math.ceil(2 * _reach(axis)))


@inlined
def centre_of(axis: Axis, position: int) -> float:
    """Returns where in the source the output pixel at `position` lies."""
    return axis.start + (position + axis.skip + 0.5) * (axis.length / axis.resized)


@kernel
def _nearest(axis: Axis, position: int) -> int:
    """Returns the nearest source pixel.

    Pillow adds up its steps, and the rounding of that decides a centre that lies between two pixels.
    """
    centre, step = centre_of(axis, position), axis.length / axis.resized
    if abs(centre - np.rint(centre)) > 1e-6:
        return int(centre)
    centre = step / 2
    for _ in range(position + axis.skip):
        centre += step
    return int(axis.start) + int(centre)


@inlined
def first_tap(axis: Axis, position: int) -> int:
    """Returns the first source pixel that an output is mixed from, unless its taps leave the stretch."""
    if axis.filter == NEAREST:
        return _nearest(axis, position)
    return int(centre_of(axis, position) - _reach(axis) + 0.5)


@kernel
def span_of(axis: Axis) -> tuple[int, int]:
    """Returns the range of source pixels that the wanted ones need."""
    taps = taps_of(axis)
    lowest, highest = math.floor(axis.start), math.ceil(axis.start + axis.length) - taps
    first, last = first_tap(axis, np.int64(0)), first_tap(axis, axis.count - 1)
    return max(lowest, min(first, highest)), max(lowest, min(last, highest)) + taps
