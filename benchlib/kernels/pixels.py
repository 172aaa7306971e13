"""The two ends of every kernel: stored rows to RGB floats, and RGB floats to a batch's dtype and layout."""

from typing import NamedTuple

import numpy as np

from benchlib.kernels.layout import BFLOAT16, BLOCK, FLOAT32, UINT8
from benchlib.kernels.simd import (
    bits_of,
    bytes_at,
    copy,
    floats_at,
    inlined,
    kernel,
    load16,
    rounded,
    shorts_at,
    store,
    stream,
    times_plus,
)

_TERMS_BYTES = 2 * BLOCK * 4


class Picture(NamedTuple):
    """8-bit pixels. Only the part that the crop needs is there, so `origin` itself may not be."""

    origin: int  # the address of the top left pixel
    row_step: int
    pixel_step: int
    channel_step: int  # 0 for gray


class Target(NamedTuple):
    """One image of a batch."""

    address: int
    pixels: int
    channels: int
    planar: int
    dtype: int
    streams: int  # whether to write past the cache
    terms: int


def normalisation_terms(mean: tuple[float, ...], std: tuple[float, ...]) -> np.ndarray:
    """A block of factors and one of offsets: for RGB in turn, then for each channel alone."""
    terms = np.array([1 / (255 * np.resize(std, 3)), -np.resize(mean, 3) / np.resize(std, 3)], np.float32)
    alone = [terms[:, [channel]].repeat(BLOCK, axis=1) for channel in range(3)]
    return np.array([np.tile(terms, BLOCK // 3), *alone])


@inlined
def item_bytes(dtype: int) -> int:
    return 4 if dtype == FLOAT32 else 1 if dtype == UINT8 else 2


@inlined
def floats_bytes(count: int) -> int:
    """Room for `count` floats and a block more, which vectors may run into. A multiple of 64."""
    return (count + BLOCK + 15) // 16 * 64


@kernel
def read_row(picture: Picture, y: int, left: int, count: int, dest: int) -> None:
    """`count` pixels as RGB floats."""
    source, out = bytes_at(picture.origin + y * picture.row_step + left * picture.pixel_step), floats_at(dest)
    if picture.pixel_step == 3:
        for i in range(3 * count):
            out[i] = np.float32(np.int32(source[i]))
    else:
        step = picture.channel_step
        for x in range(count):
            out[3 * x] = np.float32(np.int32(source[x]))
            out[3 * x + 1] = np.float32(np.int32(source[x + step]))
            out[3 * x + 2] = np.float32(np.int32(source[x + 2 * step]))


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
def _normalise(line: int, count: int, terms: int, dest: int, streams: bool) -> None:
    """Runs on to the end of a block. Levels are rounded first, so that every dtype shows one picture."""
    scales = load16(terms), load16(terms + 64), load16(terms + 128)
    shifts = load16(terms + 192), load16(terms + 256), load16(terms + 320)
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
                bits = bits_of(values[i])
                halves[i] = np.uint16(np.uint32(bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
        elif target.dtype != FLOAT32:
            for i in range(count):
                halves[i] = np.uint16(_half_bits(values[i]))
        elif target.streams and dest % 64 == 0 and count % 16 == 0:
            for at in range(0, 4 * count, 64):
                stream(dest + at, load16(line + at))
        else:
            copy(dest, line, 4 * count)


@kernel
def write_pixels(target: Target, line: int, count: int, position: int, spare: int) -> None:
    """`line` holds `count` RGB pixels, which go to `position` on. It and `spare` are overwritten."""
    if target.channels == 3 and not target.planar:
        _write_values(target, line, 3 * count, 3 * position, target.terms)
        return
    plane = floats_at(spare)
    for channel in range(target.channels):
        rgb = floats_at(line + 4 * channel)
        if target.channels == 3:
            for x in range(count):
                plane[x] = rgb[3 * x]
        else:
            for x in range(count):  # Pillow's luminance
                red, green, blue = rgb[3 * x], rgb[3 * x + 1], rgb[3 * x + 2]
                plane[x] = np.float32(0.299) * red + np.float32(0.587) * green + np.float32(0.114) * blue
        terms = target.terms + (1 + channel) * _TERMS_BYTES
        _write_values(target, spare, count, channel * target.pixels + position, terms)
