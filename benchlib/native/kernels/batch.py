"""The one compiled call that fills part of a batch.

Scratch memory is handed out from its start as a sample goes through the steps. Each step first checks that
there is room, and otherwise returns the address up to which it needs it.
"""

from typing import Any

import numpy as np

from benchlib.data.extents import ENCODED, GRAY, PLANAR, RGB
from benchlib.native.kernels import png, views
from benchlib.native.kernels.jpeg import photo
from benchlib.native.kernels.jpeg.slots import checksum
from benchlib.native.kernels.layout import (
    AT,
    CODING,
    CUT_SHORT,
    DONE,
    FILTERED,
    HEIGHT,
    IN_FILE,
    IN_MEMORY,
    MEDIUM,
    NAMED,
    PLACE_COLUMNS,
    READING,
    SIZE,
    START,
    UNUSUAL,
    WIDTH,
)
from benchlib.native.kernels.pixels import Picture, aligned, interleave
from benchlib.native.kernels.reading import read_ahead, read_exactly, read_named
from benchlib.native.kernels.simd import copy, fence, int64, job_at, kernel, longs_at
from benchlib.native.kernels.views import Task

_LARGEST_FILE = 1 << 28  # a larger one is left to Pillow, which looks at its header first
_SLACK = 64  # bytes that vectors may read past the pixels


@kernel
def _from_pixels(task: Task, place: Any, scratch: int, end: int) -> int:
    job, height, width, coding = job_at(task.jobs), place[HEIGHT], place[WIDTH], place[CODING]
    if min(height, width) < 1 or place[SIZE] != height * width * (1 if coding == GRAY else 3):
        return CUT_SHORT
    # Only the rows that the crops need. Those in memory are copied too, since vectors read past their end.
    sides = views.at_full_size(height, width)
    top, _, bottom, _ = views.needed(task, sides)
    planes, row_step = 3 if coding == PLANAR else 1, 3 * width if coding == RGB else width
    plane_step, rgb_bytes = (bottom - top) * row_step, aligned(3 * width * (bottom - top))
    stored = scratch if coding == RGB else scratch + rgb_bytes
    free = stored + rgb_bytes
    if free + _SLACK > end:
        return free + _SLACK
    for plane in range(planes):
        at = place[AT] + (plane * height + top) * row_step
        if place[MEDIUM] == IN_MEMORY:
            copy(stored + plane * plane_step, at, plane_step)
        elif not read_exactly(job, job.file, at, plane_step, stored + plane * plane_step):
            return CUT_SHORT
    if coding != RGB:
        interleave(stored, plane_step if coding == PLANAR else 0, plane_step, scratch)
    picture = Picture(scratch - 3 * width * top, 3 * width)
    return views.draw(task, picture, sides, free, end)


@kernel
def _from_encoded(task: Task, thread: Any, place: Any, scratch: int, end: int) -> int:
    job, data, size, free = job_at(task.jobs), place[AT], place[SIZE], scratch
    if place[MEDIUM] != IN_MEMORY:
        if place[MEDIUM] >= NAMED:
            size = read_named(job, place, scratch, end - scratch)
        if not 0 < size <= _LARGEST_FILE:
            return UNUSUAL
        data, free = scratch, scratch + aligned(size)
        if free > end:
            return free
        if place[MEDIUM] == IN_FILE and not read_exactly(job, job.file, place[AT], size, scratch):
            return CUT_SHORT
    if job.stops_after == READING:
        return DONE
    return photo.draw(task, thread, data, size, free, end) if size < _LARGEST_FILE else UNUSUAL


def fill(
    jobs: int,
    places: int,
    samples: int,
    draws: int,
    count: int,
    cold: int,
    thread: int,
    dests: int,
    scratch: int,
    room: int,
    outcomes: int,
) -> int:
    """Draws `count` samples. `dests` has the address of consecutive images for each view.

    Returns how many outcomes are not DONE.
    """
    job, undone, end = job_at(jobs), 0, scratch + room
    for slot in range(1, count if cold else 0):
        read_ahead(job, longs_at(places + 8 * PLACE_COLUMNS * slot), scratch)
    for slot in range(count):
        place = longs_at(places + 8 * PLACE_COLUMNS * slot)
        sample = longs_at(samples)[slot]
        if place[MEDIUM] >= NAMED:  # by its name, which stays when other files come or go
            sample = int64(checksum(np.uint64(place[START]), place[AT], place[SIZE]) >> np.uint64(1))
        task = Task(jobs, sample, longs_at(draws)[slot], dests, slot)
        if place[CODING] == ENCODED:
            outcome = _from_encoded(task, longs_at(thread), place, scratch, end)
        elif place[CODING] >= FILTERED:
            outcome = png.draw(task, place, scratch, end)
        else:
            outcome = _from_pixels(task, place, scratch, end)
        longs_at(outcomes)[slot] = outcome - scratch if outcome > 0 else outcome
        undone += outcome != DONE
    fence()
    return undone
