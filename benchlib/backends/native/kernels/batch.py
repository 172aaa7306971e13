"""The one compiled call that fills part of a batch.

Scratch memory is handed out from its start as a sample goes through the steps. Each step first checks that
there is room, and otherwise returns how much it takes.
"""

from typing import Any

from benchlib.backends.native.kernels import jpeg
from benchlib.backends.native.kernels.draws import FLIP, Axis, axes_of, span_of, uniform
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
    OTHER_SHAPE,
    PLACE_COLUMNS,
    READING,
    SIZE,
    UINT8,
    UNUSUAL,
    WIDTH,
)
from benchlib.backends.native.kernels.pixels import Picture, Target, interleave, item_bytes
from benchlib.backends.native.kernels.reading import read_ahead, read_exactly, read_named
from benchlib.backends.native.kernels.resize import resize, resize_bytes
from benchlib.backends.native.kernels.shift_rotate import shift_and_rotate, shift_rotate_bytes, square_bytes
from benchlib.backends.native.kernels.simd import call_for_int, copy, fence, inlined, job_at, kernel, longs_at
from benchlib.sources.extents import ENCODED, GRAY, PLANAR, RGB

_LARGEST_FILE = 1 << 28  # a larger one is left to Pillow, which looks at its header first


@inlined
def _aligned(size: int) -> int:
    return (size + 63) // 64 * 64


@kernel
def _drawing_bytes(job: Any, down: Axis, across: Axis) -> int:
    size = resize_bytes(down, across, job.height, job.width)
    return (
        square_bytes(job.width) + max(size, shift_rotate_bytes(job.width)) if job.pad or job.rotate else size
    )


@kernel
def _draw(job: Any, sample: int, picture: Picture, down: Axis, across: Axis, dest: int, scratch: int) -> None:
    if job.stops_after:
        return
    pixels, mirrored = job.height * job.width, uniform(job, sample, FLIP) < job.flip
    target = Target(dest, pixels, job.channels, job.planar, job.dtype, job.streams, job.terms)
    if not (job.pad or job.rotate):
        resize(picture, down, across, mirrored, target, job.width, scratch)
        return
    square, rest = scratch, scratch + square_bytes(job.width)
    whole = down.start == across.start == 0 and down.length == across.length == down.resized == job.width
    if whole and picture.row_step == 3 * job.width:
        copy(square, picture.origin, 3 * pixels)
    else:
        resize(picture, down, across, pixels < 0, Target(square, pixels, 3, 0, UINT8, 0, 0), job.width, rest)
    shift_and_rotate(job, sample, square, mirrored, target, rest)


@inlined
def _fits(job: Any, height: int, width: int) -> bool:
    return job.short_side != 0 or (height == job.height and width == job.width)


@kernel
def _from_pixels(job: Any, place: Any, sample: int, dest: int, scratch: int, room: int) -> int:
    height, width, coding = place[HEIGHT], place[WIDTH], place[CODING]
    if min(height, width) < 1 or place[SIZE] != height * width * (1 if coding == GRAY else 3):
        return CUT_SHORT
    if not _fits(job, height, width):
        return OTHER_SHAPE
    down, across = axes_of(job, sample, height, width)
    # Only the rows that the crop needs. Those in memory are copied too, since vectors read past their end.
    top, bottom = span_of(down, job.height)
    planes, row_step = 3 if coding == PLANAR else 1, 3 * width if coding == RGB else width
    plane_step, rgb_bytes = (bottom - top) * row_step, _aligned(3 * width * (bottom - top))
    stored, used = (scratch, rgb_bytes) if coding == RGB else (scratch + rgb_bytes, 2 * rgb_bytes)
    need = used + _drawing_bytes(job, down, across)
    if need > room:
        return need
    for plane in range(planes):
        at = place[AT] + (plane * height + top) * row_step
        if place[MEDIUM] == IN_MEMORY:
            copy(stored + plane * plane_step, at, plane_step)
        elif not read_exactly(job, job.file, at, plane_step, stored + plane * plane_step):
            return CUT_SHORT
    if coding != RGB:
        interleave(stored, plane_step if coding == PLANAR else 0, plane_step, scratch)
    _draw(job, sample, Picture(scratch - 3 * width * top, 3 * width), down, across, dest, scratch + used)
    return DONE


@kernel
def _from_encoded(job: Any, handle: int, place: Any, sample: int, dest: int, scratch: int, room: int) -> int:
    data, size, used = place[AT], place[SIZE], 0
    if place[MEDIUM] != IN_MEMORY:
        if place[MEDIUM] == NAMED:
            size = read_named(job, place[AT], place[SIZE], scratch, room)
        if not 0 < size <= _LARGEST_FILE:
            return UNUSUAL
        data, used = scratch, _aligned(size)
        if used > room:
            return used
        if place[MEDIUM] == IN_FILE and not read_exactly(job, job.file, place[AT], size, scratch):
            return CUT_SHORT
    if job.stops_after == READING:
        return DONE
    height, width = jpeg.read_header(job, handle, data, size)
    if not height:
        return UNUSUAL
    if not _fits(job, height, width):
        return OTHER_SHAPE
    down, across = axes_of(job, sample, height, width)
    factor, down, across = jpeg.reduced(down, across)
    region = jpeg.region_of(job, handle, down, across, width, factor)
    decoded = used + _aligned(3 * region[2] * region[3])
    need = decoded + _drawing_bytes(job, down, across)
    if need > room:
        return need
    sound, picture = jpeg.decode(job, handle, data, size, factor, region, scratch + used)
    if not sound:
        return UNUSUAL
    _draw(job, sample, picture, down, across, dest, scratch + decoded)
    return DONE


def fill(
    jobs: int,
    places: int,
    samples: int,
    count: int,
    cold: int,
    dest: int,
    scratch: int,
    room: int,
    outcomes: int,
) -> int:
    """Draws `count` samples into consecutive images at `dest`. Returns how many outcomes are not DONE."""
    job, undone = job_at(jobs), 0
    image_bytes = job.height * job.width * job.channels * item_bytes(job.dtype)
    for slot in range(1, count if cold else 0):
        read_ahead(job, longs_at(places + 8 * PLACE_COLUMNS * slot), scratch)
    for slot in range(count):
        place, sample = longs_at(places + 8 * PLACE_COLUMNS * slot), longs_at(samples)[slot]
        if place[CODING] == ENCODED:
            outcome, handle = UNUSUAL, jpeg.new_decoder(job)
            if handle:
                outcome = _from_encoded(job, handle, place, sample, dest + slot * image_bytes, scratch, room)
                call_for_int(job.tj3Destroy, (handle,))
        else:
            outcome = _from_pixels(job, place, sample, dest + slot * image_bytes, scratch, room)
        longs_at(outcomes)[slot] = outcome
        undone += outcome != DONE
    fence()
    return undone
