"""The first pass of a resize: four source rows at a time, to the output's width."""

import numpy as np

from benchlib.native.kernels.pixels import floats_bytes
from benchlib.native.kernels.simd import (
    floats_at,
    inlined,
    ints_at,
    kernel,
    load4,
    mix_bytes,
    plus,
    splat4,
    store,
    times,
    times_plus,
    unvectorised,
)

WHOLE_WEIGHT = 1 << 14  # what the weights of `bytes_across` add up to
MOST_SHRINK = 3  # beyond it, the taps of two neighbouring pixels do not fit into 16 bytes


@inlined
def _floats_with(
    taps: int, table: int, width: int, source: int, step: int, dest: int, dest_step: int
) -> None:
    # A pixel is one vector. Its fourth lane is the next pixel's red, which the next store overwrites.
    for x in range(width):
        entry = table + 4 * (1 + taps) * x
        at, weights = source + 12 * ints_at(entry)[0], floats_at(entry + 4)
        weight = splat4(weights[0])
        a, b = times(load4(at), weight), times(load4(at + step), weight)
        c, d = times(load4(at + 2 * step), weight), times(load4(at + 3 * step), weight)
        for tap in range(1, taps):
            at, weight = at + 12, splat4(weights[tap])
            a, b = times_plus(load4(at), weight, a), times_plus(load4(at + step), weight, b)
            c, d = times_plus(load4(at + 2 * step), weight, c), times_plus(load4(at + 3 * step), weight, d)
        out = dest + 12 * x
        store(out, a)
        store(out + dest_step, b)
        store(out + 2 * dest_step, c)
        store(out + 3 * dest_step, d)


@kernel
def floats_across(
    taps: int, table: int, width: int, source: int, step: int, dest: int, dest_step: int
) -> None:
    """Resizes rows of floats across, on any processor and at any scale. Enlarging has an unrolled loop."""
    if taps == 2:
        _floats_with(np.int64(2), table, width, source, step, dest, dest_step)
    else:
        _floats_with(taps, table, width, source, step, dest, dest_step)


@inlined
def _group_bytes(taps: int) -> int:
    """Returns the table's bytes for eight outputs: two offsets, picks, and weights for each pair of taps."""
    return 64 + 32 * ((taps + 1) // 2)


@inlined
def byte_table_bytes(taps: int, width: int) -> int:
    return floats_bytes((3 * width + 7) // 8 * _group_bytes(taps) // 4)


@inlined
def _in_16_bits(weight: np.float32) -> np.int32:
    """Returns a weight rounded to 16 bits. A bicubic one may be below zero."""
    return np.int32(np.int32(weight * WHOLE_WEIGHT + 65536.5) & 0xFFFF)


@kernel
def tabulate_bytes(taps: int, table: int, width: int, dest: int) -> None:
    """Rewrites a table of taps per pixel as one for `bytes_across`."""
    entries, entry_step, last = ints_at(table), 1 + taps, 3 * width - 1
    for four in range((3 * width + 7) // 8 * 2):
        group, half = ints_at(dest + (four >> 1) * _group_bytes(taps)), four & 1
        left, right = np.uint32(min(4 * four, last)) // 3, np.uint32(min(4 * four + 3, last)) // 3
        group[half] = start = 3 * min(entries[left * entry_step], entries[right * entry_step])
        for lane in range(4):
            value, slot = min(4 * four + lane, last), 4 * half + lane
            x = np.int64(np.uint32(value) // 3)
            pick = 3 * entries[x * entry_step] + value - 3 * x - start
            weights = floats_at(table + 4 * (x * entry_step + 1))
            group[8 + slot] = np.int32(0x80008000 | (pick + 3) << 16 | pick)
            for tap in range(0, taps, 2):
                unvectorised()
                second = _in_16_bits(weights[tap + 1]) if tap + 1 < taps else np.int32(0)
                group[16 + 4 * tap + slot] = second << 16 | _in_16_bits(weights[tap])


@inlined
def _bytes_with(taps: int, table: int, width: int, rows: tuple[int, ...], dest: int, dest_step: int) -> None:
    for out in range(dest, dest + 12 * width, 32):
        low, high, picks, weights = ints_at(table)[0], ints_at(table)[1], table + 32, table + 64
        a = mix_bytes(rows[0] + low, rows[0] + high, picks, weights)
        b = mix_bytes(rows[1] + low, rows[1] + high, picks, weights)
        c = mix_bytes(rows[2] + low, rows[2] + high, picks, weights)
        d = mix_bytes(rows[3] + low, rows[3] + high, picks, weights)
        for _ in range(2, taps, 2):
            low, high, weights = low + 6, high + 6, weights + 32
            a = plus(a, mix_bytes(rows[0] + low, rows[0] + high, picks, weights))
            b = plus(b, mix_bytes(rows[1] + low, rows[1] + high, picks, weights))
            c = plus(c, mix_bytes(rows[2] + low, rows[2] + high, picks, weights))
            d = plus(d, mix_bytes(rows[3] + low, rows[3] + high, picks, weights))
        store(out, a)
        store(out + dest_step, b)
        store(out + 2 * dest_step, c)
        store(out + 3 * dest_step, d)
        table += _group_bytes(taps)


@kernel
def bytes_across(taps: int, table: int, width: int, rows: tuple[int, ...], dest: int, dest_step: int) -> None:
    """Resizes stored bytes across, with AVX2. It reads up to 32 bytes past its last pixel."""
    if taps <= 2:
        _bytes_with(np.int64(2), table, width, rows, dest, dest_step)
    elif taps <= 4:
        _bytes_with(np.int64(4), table, width, rows, dest, dest_step)
    elif taps <= 6:
        _bytes_with(np.int64(6), table, width, rows, dest, dest_step)
    else:
        _bytes_with(taps, table, width, rows, dest, dest_step)


@kernel
def keep_within(line: int, count: int, most: float) -> None:
    """Clips a line's values. A bicubic filter overshoots, and Pillow cuts that off after each pass."""
    values, low, high = floats_at(line), np.float32(0), np.float32(most)
    for i in range(count):
        value = values[i] if values[i] > low else low
        values[i] = value if value < high else high
