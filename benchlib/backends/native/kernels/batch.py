"""The one compiled call that fills part of a batch.

Scratch memory is handed out from its start as a sample goes through the steps. Each step first checks that
there is room, and otherwise returns the address up to which it needs it.
"""

from typing import Any

import numpy as np

from benchlib.backends.native.kernels import jpeg, views
from benchlib.backends.native.kernels.draws import axes_of
from benchlib.backends.native.kernels.layout import (
    AT,
    CODING,
    CUT_SHORT,
    DONE,
    HEIGHT,
    IN_FILE,
    IN_MEMORY,
    MEDIUM,
    NAMED,
    PLACE_COLUMNS,
    READING,
    SIZE,
    UNUSUAL,
    WIDTH,
)
from benchlib.backends.native.kernels.pixels import Picture, aligned, interleave
from benchlib.backends.native.kernels.reading import read_ahead, read_exactly, read_named
from benchlib.backends.native.kernels.simd import call_for_int, copy, fence, job_at, kernel, longs_at
from benchlib.sources.extents import ENCODED, GRAY, PLANAR, RGB

_LARGEST_FILE = 1 << 28  # a larger one is left to Pillow, which looks at its header first
_SLACK = 64  # bytes that vectors may read past the pixels


@kernel
def _from_pixels(jobs: int, place: Any, sample: int, dests: int, slot: int, scratch: int, end: int) -> int:
    job, height, width, coding, whole = job_at(jobs), place[HEIGHT], place[WIDTH], place[CODING], np.int64(1)
    if min(height, width) < 1 or place[SIZE] != height * width * (1 if coding == GRAY else 3):
        return CUT_SHORT
    # Only the rows that the crops need. Those in memory are copied too, since vectors read past their end.
    top, _, bottom, _ = views.needed(jobs, sample, height, width, whole)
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
    return views.draw(jobs, sample, picture, (height, width, whole), dests, slot, free, end)


@kernel
def _from_encoded(
    jobs: int, handle: int, place: Any, sample: int, dests: int, slot: int, scratch: int, end: int
) -> int:
    job, data, size, free = job_at(jobs), place[AT], place[SIZE], scratch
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
    height, width = jpeg.read_header(job, handle, data, size)
    if not height:
        return UNUSUAL
    factor = 8
    for view in range(job.views):
        down, across = axes_of(views.view_of(jobs, view), sample, height, width)
        factor = min(factor, jpeg.reduction(down, across))
    region = jpeg.region_of(job, handle, views.needed(jobs, sample, height, width, factor), width, factor)
    rest = free + aligned(3 * region[2] * region[3])
    if rest + _SLACK > end:
        return rest + _SLACK
    sound, picture = jpeg.decode(job, handle, data, size, factor, region, free)
    if not sound:
        return UNUSUAL
    return views.draw(jobs, sample, picture, (height, width, factor), dests, slot, rest, end)


def fill(
    jobs: int,
    places: int,
    samples: int,
    count: int,
    cold: int,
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
        place, sample = longs_at(places + 8 * PLACE_COLUMNS * slot), longs_at(samples)[slot]
        if place[CODING] == ENCODED:
            outcome, handle = UNUSUAL, jpeg.new_decoder(job)
            if handle:
                outcome = _from_encoded(jobs, handle, place, sample, dests, slot, scratch, end)
                call_for_int(job.tj3Destroy, (handle,))
        else:
            outcome = _from_pixels(jobs, place, sample, dests, slot, scratch, end)
        longs_at(outcomes)[slot] = outcome - scratch if outcome > 0 else outcome
        undone += outcome != DONE
    fence()
    return undone
