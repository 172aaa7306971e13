"""From a sample's decoded pixels to each of its views in the batch."""

from typing import Any, NamedTuple

import numpy as np

from benchlib.native.kernels import interpreter
from benchlib.native.kernels.draws import FLIP, Axis, axes_of, span_of, uniform
from benchlib.native.kernels.layout import CROPPING, DONE, JOB, OTHER_SHAPE
from benchlib.native.kernels.pixels import (
    Canvas,
    Picture,
    after,
    as_target,
    canvas_bytes,
    item_bytes,
    target_of,
)
from benchlib.native.kernels.resize import resize, resize_bytes
from benchlib.native.kernels.shift_rotate import shift_and_rotate, shift_rotate_bytes
from benchlib.native.kernels.simd import copy, inlined, int64, job_at, kernel, longs_at

_JOB_BYTES = JOB.itemsize


class Task(NamedTuple):
    """One sample on its way into a batch."""

    jobs: int
    sample: int  # what the JPEG index knows it by
    draws: int  # what its random numbers follow from
    dests: int  # the address of each view's first image
    slot: int


class Sides(NamedTuple):
    """Of an upright picture that is decoded `factor` times smaller."""

    height: int
    width: int
    factor: int
    # Where a side is no multiple of `factor`, its last decoded pixel stands for some that are not there.
    # Turning the picture can bring those to the top or to the left.
    above: int
    before: int


@inlined
def view_of(jobs: int, view: int) -> Any:
    return job_at(jobs + view * _JOB_BYTES)


@inlined
def at_full_size(height: int, width: int) -> Sides:
    return Sides(height, width, int64(1), int64(0), int64(0))


@inlined
def _reduced(axis: Axis, factor: int, before: int) -> Axis:
    start, length = (axis.start + before) / factor, axis.length / factor
    return Axis(start, length, axis.resized, axis.skip, axis.count, axis.filter)


@kernel
def _axes(job: Any, sample: int, sides: Sides) -> tuple[Axis, Axis]:
    down, across = axes_of(job, sample, sides.height, sides.width)
    return _reduced(down, sides.factor, sides.above), _reduced(across, sides.factor, sides.before)


@kernel
def needed(task: Task, sides: Sides) -> tuple[int, int, int, int]:
    """Returns the top, left, bottom and right of what any view reads, in the decoded picture."""
    top, left, bottom, right = sides.height, sides.width, 0, 0
    for view in range(job_at(task.jobs).views):
        down, across = _axes(view_of(task.jobs, view), task.draws, sides)
        rows, columns = span_of(down), span_of(across)
        top, bottom = min(top, rows[0]), max(bottom, rows[1])
        left, right = min(left, columns[0]), max(right, columns[1])
    return top, left, bottom, right


@kernel
def _draw(
    job: Any, sample: int, picture: Picture, down: Axis, across: Axis, dest: int, scratch: int, end: int
) -> int:
    height, width, mirrored = down.count, across.count, uniform(job, sample, FLIP) < job.flip
    target = target_of(job, dest)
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
        return interpreter.run(job, sample, canvas, dest, end)
    shift_and_rotate(job, sample, canvas.address, mirrored, target, after(canvas))
    return DONE


@kernel
def draw(task: Task, picture: Picture, sides: Sides, scratch: int, end: int) -> int:
    """Makes each view of a picture. A positive outcome is the `end` that it needs."""
    if job_at(task.jobs).stops_after == CROPPING:
        job, found = job_at(task.jobs), longs_at(longs_at(task.dests)[0])
        found[0], found[1] = picture.origin + job.top * picture.row_step + 3 * job.left, picture.row_step
    for view in range(0 if job_at(task.jobs).stops_after else job_at(task.jobs).views):
        job = view_of(task.jobs, view)
        down, across = _axes(job, task.draws, sides)
        dest = longs_at(task.dests)[view] + task.slot * job.height * job.width * job.channels * item_bytes(
            job.dtype
        )
        outcome = _draw(job, task.draws, picture, down, across, dest, scratch, end)
        if outcome != DONE:
            return outcome
    return DONE
