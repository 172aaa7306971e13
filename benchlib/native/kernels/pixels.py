"""The two ends of every kernel: stored rows to RGB floats, and RGB floats to a batch's dtype and layout."""

from typing import Any, NamedTuple

import numpy as np

from benchlib.native.kernels.layout import BFLOAT16, BLOCK, FLOAT32, UINT8
from benchlib.native.kernels.simd import (
    bits_of,
    bytes_at,
    copy,
    every_third,
    floats_at,
    inlined,
    kernel,
    load16,
    rounded,
    shorts_at,
    splat16,
    store,
    stream,
    times,
    times_plus,
)

_TERMS_BYTES = 2 * BLOCK * 4


class Picture(NamedTuple):
    """8-bit RGB pixels. Only the part that the crop needs is there, so `origin` itself may not be."""

    origin: int  # the address of the top left pixel
    row_step: int


class Target(NamedTuple):
    """One image of a batch."""

    address: int
    pixels: int
    channels: int
    planar: int
    dtype: int
    streams: int  # whether to write past the cache
    terms: int


class Canvas(NamedTuple):
    """A whole image in scratch memory, as 8-bit RGB without gaps."""

    address: int
    height: int
    width: int


@inlined
def aligned(size: int) -> int:
    return (size + 63) // 64 * 64


@inlined
def canvas_bytes(height: int, width: int) -> int:
    """Returns the bytes of a canvas, with room for vectors to run past its end."""
    return aligned(3 * height * width + 64)


@inlined
def after(canvas: Canvas) -> int:
    """Returns where free memory starts, after a canvas."""
    return canvas.address + canvas_bytes(canvas.height, canvas.width)


@inlined
def target_of(job: Any, dest: int) -> Target:
    """Returns the image of the job's batch that lies at `dest`."""
    return Target(dest, job.height * job.width, job.channels, job.planar, job.dtype, job.streams, job.terms)


@inlined
def as_target(canvas: Canvas) -> Target:
    zero: Any = np.int64(0)  # Numba would compile each callee again for a literal
    return Target(canvas.address, canvas.height * canvas.width, zero + 3, zero, zero + UINT8, zero, zero)


@inlined
def cut_to_level(value: np.float32) -> np.uint8:
    """Returns a value as a level, without its fraction, as Pillow has it."""
    return np.uint8(min(max(np.int32(value), np.int32(0)), np.int32(255)))


@inlined
def item_bytes(dtype: int) -> int:
    return 4 if dtype == FLOAT32 else 1 if dtype == UINT8 else 2


@inlined
def floats_bytes(count: int) -> int:
    """Returns the bytes for `count` floats and a block more, which vectors may run into. A multiple of 64."""
    return (count + BLOCK + 15) // 16 * 64


@kernel
def to_floats(source: int, count: int, dest: int) -> None:
    levels, out = bytes_at(source), floats_at(dest)
    for i in range(count):
        out[i] = np.float32(np.int32(levels[i]))


@kernel
def to_levels(source: int, count: int, added: float, dest: int) -> None:
    values, out, more = floats_at(source), bytes_at(dest), np.float32(added)
    for i in range(count):
        out[i] = cut_to_level(values[i] + more)


@kernel
def interleave(planes: int, plane_step: int, count: int, dest: int) -> None:
    """Makes `count` RGB pixels of three planes, which for gray are 0 bytes apart."""
    red, green, blue = bytes_at(planes), bytes_at(planes + plane_step), bytes_at(planes + 2 * plane_step)
    out = bytes_at(dest)
    for i in range(count):
        out[3 * i], out[3 * i + 1], out[3 * i + 2] = red[i], green[i], blue[i]


@inlined
def _half_bits(value: np.float32) -> np.uint32:
    """Rounds to nearest even. LLVM's own conversion needs a library that Numba lacks on older CPUs."""
    bits = bits_of(value)
    size = np.uint32(bits & 0x7FFFFFFF)
    normal = np.uint32((size - 0x38000000 + 0xFFF + ((size >> 13) & 1)) >> 13)
    tiny = np.uint32(bits_of(abs(value) + np.float32(0.5)) - 0x3F000000)  # the sum's last bit is 2**-24
    half = np.uint32(0x7C00) if size >= 0x47800000 else tiny if size < 0x38800000 else normal
    return np.uint32(half | ((bits >> 16) & 0x8000))


@inlined
def _bfloat_bits(value: np.float32) -> np.uint32:
    bits = bits_of(value)
    return np.uint32(bits + 0x7FFF + ((bits >> 16) & 1)) >> 16


@inlined
def write_normalised(target: Target, position: int, channel: int, value: np.float32) -> None:
    """Writes one value, which need not be that of any level."""
    at = channel * target.pixels + position if target.planar else target.channels * position + channel
    if target.dtype == FLOAT32:
        floats_at(target.address)[at] = value
    elif target.dtype == UINT8:
        terms = floats_at(target.terms)
        level = np.float32((value - terms[BLOCK + channel]) / terms[channel] + 0.5)
        bytes_at(target.address)[at] = cut_to_level(level)
    else:
        bits = _bfloat_bits(value) if target.dtype == BFLOAT16 else _half_bits(value)
        shorts_at(target.address)[at] = np.uint16(bits)


@inlined
def terms_at(terms: int) -> tuple[Any, Any]:
    scales = load16(terms), load16(terms + 64), load16(terms + 128)
    return scales, (load16(terms + 192), load16(terms + 256), load16(terms + 320))


@inlined
def _normalise(line: int, count: int, terms: int, dest: int, streams: bool) -> None:
    """Runs on to the end of a block. Levels are rounded first, so that every dtype shows one picture."""
    scales, shifts = terms_at(terms)
    for at in range(0, 4 * count, 4 * BLOCK):
        a = times_plus(rounded(load16(line + at)), scales[0], shifts[0])
        b = times_plus(rounded(load16(line + at + 64)), scales[1], shifts[1])
        c = times_plus(rounded(load16(line + at + 128)), scales[2], shifts[2])
        if streams:
            stream(dest + at, a)
            stream(dest + at + 64, b)
            stream(dest + at + 128, c)
        else:
            store(dest + at, a)
            store(dest + at + 64, b)
            store(dest + at + 128, c)


@kernel
def _write_values(target: Target, line: int, count: int, position: int, terms: int) -> None:
    dest, values = target.address + position * item_bytes(target.dtype), floats_at(line)
    if target.dtype == UINT8:
        levels = bytes_at(dest)
        for i in range(count):
            levels[i] = np.uint8(np.int32(np.rint(values[i])))
    elif target.dtype == FLOAT32 and count % BLOCK == 0:
        _normalise(line, count, terms, dest, target.streams != 0 and dest % 64 == 0)
    else:
        _normalise(line, count, terms, line, False)
        halves = shorts_at(dest)
        if target.dtype == BFLOAT16:
            for i in range(count):
                halves[i] = np.uint16(_bfloat_bits(values[i]))
        elif target.dtype != FLOAT32:
            for i in range(count):
                halves[i] = np.uint16(_half_bits(values[i]))
        elif target.streams and dest % 64 == 0 and count % 16 == 0:
            for at in range(0, 4 * count, 64):
                stream(dest + at, load16(line + at))
        else:
            copy(dest, line, 4 * count)


@inlined
def _write_float_planes(target: Target, line: int, count: int, position: int) -> None:
    """Writes pixels as float32 planes, which is the usual case, in one pass."""
    for channel in range(3):
        terms, dest = (
            target.terms + (1 + channel) * _TERMS_BYTES,
            target.address + 4 * (channel * target.pixels + position),
        )
        scale, shift = load16(terms), load16(terms + 4 * BLOCK)
        streams = target.streams != 0 and dest % 64 == 0
        for at in range(0, 4 * count, 64):
            values = times_plus(rounded(every_third(line + 3 * at + 4 * channel)), scale, shift)
            if streams:
                stream(dest + at, values)
            else:
                store(dest + at, values)


@kernel
def write_pixels(target: Target, line: int, count: int, position: int, spare: int) -> None:
    """Writes the `count` RGB pixels in `line`, from `position` on. `line` and `spare` are overwritten."""
    if target.channels == 3 and not target.planar:
        _write_values(target, line, 3 * count, 3 * position, target.terms)
        return
    if target.channels == 3 and target.dtype == FLOAT32 and count % 16 == 0:
        _write_float_planes(target, line, count, position)
        return
    for channel in range(target.channels):
        for at in range(0, 4 * count, 64):
            values = every_third(line + 3 * at + 4 * channel)
            if target.channels == 1:  # Pillow's luminance
                values = times(values, splat16(np.float32(0.299)))
                values = times_plus(every_third(line + 3 * at + 4), splat16(np.float32(0.587)), values)
                values = times_plus(every_third(line + 3 * at + 8), splat16(np.float32(0.114)), values)
            store(spare + at, values)
        terms = target.terms + (1 + channel) * _TERMS_BYTES
        _write_values(target, spare, count, channel * target.pixels + position, terms)


@inlined
def blended(plain: np.float32, level: np.uint8, factor: np.float32) -> np.uint8:
    return cut_to_level(plain + factor * (np.float32(np.int32(level)) - plain))
