"""From a sample's decoded pixels to each of its views in the batch."""

from typing import Any

import numpy as np

from benchlib.backends.native.kernels import interpreter
from benchlib.backends.native.kernels.draws import FLIP, Axis, axes_of, span_of, uniform
from benchlib.backends.native.kernels.layout import DONE, JOB, OTHER_SHAPE
from benchlib.backends.native.kernels.pixels import (
    Canvas,
    Picture,
    Target,
    after,
    as_target,
    canvas_bytes,
    item_bytes,
)
from benchlib.backends.native.kernels.resize import resize, resize_bytes
from benchlib.backends.native.kernels.shift_rotate import shift_and_rotate, shift_rotate_bytes
from benchlib.backends.native.kernels.simd import copy, inlined, job_at, kernel, longs_at

_JOB_BYTES = JOB.itemsize


@inlined
def view_of(jobs: int, view: int) -> Any:
    return job_at(jobs + view * _JOB_BYTES)


@inlined
def _reduced(axis: Axis, factor: int) -> Axis:
    return Axis(axis.start / factor, axis.length / factor, axis.resized, axis.skip, axis.count, axis.filter)


@kernel
def _axes(job: Any, sample: int, height: int, width: int, factor: int) -> tuple[Axis, Axis]:
    """In a picture that was decoded at `factor` times less than its `height` and `width`."""
    down, across = axes_of(job, sample, height, width)
    return _reduced(down, factor), _reduced(across, factor)


@kernel
def needed(jobs: int, sample: int, height: int, width: int, factor: int) -> tuple[int, int, int, int]:
    """Top, left, bottom and right of what any view reads."""
    top, left, bottom, right = height, width, 0, 0
    for view in range(job_at(jobs).views):
        down, across = _axes(view_of(jobs, view), sample, height, width, factor)
        rows, columns = span_of(down), span_of(across)
        top, bottom = min(top, rows[0]), max(bottom, rows[1])
        left, right = min(left, columns[0]), max(right, columns[1])
    return top, left, bottom, right


@kernel
def _draw(
    job: Any, sample: int, picture: Picture, down: Axis, across: Axis, dest: int, scratch: int, end: int
) -> int:
    height, width, mirrored = down.count, across.count, uniform(job, sample, FLIP) < job.flip
    target = Target(dest, job.height * job.width, job.channels, job.planar, job.dtype, job.streams, job.terms)
    canvas, shifts = Canvas(scratch, height, width), job.pad != 0 or job.rotate != 0
    work = max(resize_bytes(down, across), shift_rotate_bytes(width) if shifts else 0)
    last = scratch + work + (canvas_bytes(height, width) if shifts or job.program else 0)
    if last > end:
        return last
    if not job.program and (height != job.height or width != job.width):
        return OTHER_SHAPE
    if not (shifts or job.program):
        resize(picture, down, across, mirrored, target, scratch)
        return DONE
    whole = down.start == across.start == 0 and down.length == down.resized == height
    whole = whole and across.length == across.resized == width and picture.row_step == 3 * width
    if whole and (shifts or not mirrored):
        copy(canvas.address, picture.origin, 3 * height * width)
    else:
        resize(picture, down, across, np.bool_(mirrored and not shifts), as_target(canvas), after(canvas))
    if job.program:
        return interpreter.run(job, sample, canvas, target, end)
    shift_and_rotate(job, sample, canvas.address, mirrored, target, after(canvas))
    return DONE


@kernel
def draw(
    jobs: int, sample: int, picture: Picture, sides: Any, dests: int, slot: int, scratch: int, end: int
) -> int:
    """`sides` are the height, width and factor of `needed`. A positive outcome is the `end` that it needs."""
    for view in range(0 if job_at(jobs).stops_after else job_at(jobs).views):
        job = view_of(jobs, view)
        down, across = _axes(job, sample, sides[0], sides[1], sides[2])
        dest = longs_at(dests)[view] + slot * job.height * job.width * job.channels * item_bytes(job.dtype)
        outcome = _draw(job, sample, picture, down, across, dest, scratch, end)
        if outcome != DONE:
            return outcome
    return DONE
