"""The one compiled call that fills part of a batch.

Scratch memory is handed out from its start as a sample goes through the steps. Each step first checks that
there is room, and otherwise returns how much it takes.
"""

import hashlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba
import numpy as np

from benchlib.kernels import jpeg
from benchlib.kernels.draws import FLIP, Axis, axes_of, span_of, uniform
from benchlib.kernels.layout import (
    AT,
    CODING,
    CUT_SHORT,
    DONE,
    ENCODED,
    GRAY,
    HEIGHT,
    IN_FILE,
    IN_MEMORY,
    JOB,
    MEDIUM,
    NAMED,
    OTHER_SHAPE,
    PLANAR,
    READING,
    RGB,
    SIZE,
    UINT8,
    UNUSUAL,
    WIDTH,
)
from benchlib.kernels.pixels import Picture, Target, item_bytes
from benchlib.kernels.reading import read_ahead, read_exactly, read_named
from benchlib.kernels.resize import resize, resize_bytes
from benchlib.kernels.shake import shake, shake_bytes, square_bytes
from benchlib.kernels.simd import copy, fence, inlined, kernel

_LARGEST_FILE = 1 << 28  # a larger one is left to Pillow, which looks at its header first


@inlined
def _aligned(size: int) -> int:
    return (size + 63) // 64 * 64


@kernel
def _drawing_bytes(job: Any, down: Axis, across: Axis) -> int:
    size = resize_bytes(down, across, job.height, job.width)
    return square_bytes(job.width) + max(size, shake_bytes(job.width)) if job.pad or job.rotate else size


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
    if whole and picture.pixel_step == 3 and picture.row_step == 3 * job.width:
        copy(square, picture.origin, 3 * pixels)
    else:
        resize(picture, down, across, pixels < 0, Target(square, pixels, 3, 0, UINT8, 0, 0), job.width, rest)
    shake(job, sample, square, mirrored, target, rest)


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
    pixel_step, planes = 3 if coding == RGB else 1, 3 if coding == PLANAR else 1
    origin, row_step, plane_step, used = place[AT], pixel_step * width, height * width, 0
    top, bottom = span_of(down, job.height)
    if place[MEDIUM] == IN_FILE:  # only the rows that the crop needs
        origin, plane_step = scratch - top * row_step, (bottom - top) * row_step
        used = _aligned(planes * plane_step)
    need = used + _drawing_bytes(job, down, across)
    if need > room:
        return need
    for plane in range(planes if used else 0):
        offset = place[AT] + (plane * height + top) * row_step
        if not read_exactly(job, job.file, offset, plane_step, scratch + plane * plane_step):
            return CUT_SHORT
    channel_step = 1 if coding == RGB else plane_step if coding == PLANAR else 0
    _draw(
        job, sample, Picture(origin, row_step, pixel_step, channel_step), down, across, dest, scratch + used
    )
    return DONE


@kernel
def _from_encoded(job: Any, handle: int, place: Any, sample: int, dest: int, scratch: int, room: int) -> int:
    if not handle:
        return UNUSUAL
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


@cache
def compiled_fill() -> Callable[..., int]:
    """Compiles it, or loads it from Numba's cache."""
    # Numba would notice only a change to this file, but it also keys its cache on what a function encloses.
    sources = sorted(Path(__file__).parent.glob("*.py"))
    version = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()

    def fill(
        jobs: Any, handle: int, places: Any, samples: Any, dest: int, scratch: int, room: int, outcomes: Any
    ) -> int:
        """Draws `samples` into consecutive images at `dest`. Returns how many outcomes are not DONE."""
        job, undone = jobs[0], 0 if len(version) else 1
        image_bytes = job.height * job.width * job.channels * item_bytes(job.dtype)
        for slot in range(1, len(samples)):
            read_ahead(job, places[slot], scratch)
        for slot in range(len(samples)):
            place, image = places[slot], dest + slot * image_bytes
            if place[CODING] == ENCODED:
                outcomes[slot] = _from_encoded(job, handle, place, samples[slot], image, scratch, room)
            else:
                outcomes[slot] = _from_pixels(job, place, samples[slot], image, scratch, room)
            undone += outcomes[slot] != DONE
        fence()
        return undone

    whole, row = numba.int64, numba.int64[::1]
    arguments = (numba.from_dtype(JOB)[::1], whole, whole[:, ::1], row, whole, whole, whole, row)
    options: dict[str, Any] = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
    try:
        return numba.njit([arguments], cache=True, **options)(fill)
    except (RuntimeError, OSError):  # there is no folder that it may write to, or the disk is full
        return numba.njit([arguments], **options)(fill)


def new_scratch(size: int) -> np.ndarray:
    """Zeroed bytes that start at a multiple of 64."""
    block = np.zeros(size + 63, np.uint8)
    return block[-block.ctypes.data % 64 :][:size]
