"""Huffman tables, and the coefficients of one block.

An *entry* says all about a symbol: the bits that it takes with its value, how far it moves in the block, and
a mask of its value's bits. It is 0 for a code that is none.
"""

import numpy as np

from benchlib.native.kernels.jpeg.vectors import bits_from, highest
from benchlib.native.kernels.simd import bytes_at, inlined, int64, ints_at, kernel, shorts_at

_QUICK_BITS = 12  # codes up to this length are looked up at once
# A table is int32: the entries by those bits; for each length, where its codes end among all 16-bit numbers
# and what to add to one to get its place; the entries by their place; and room for `build_runs`.
_ENDS = 1 << _QUICK_BITS
_ADDED, _ENTRIES = _ENDS + 17, _ENDS + 34
_RUNS = _ENTRIES + 256 + 14
TABLE_BYTES = 4 * (_RUNS + _ENDS)
_END_OF_BLOCK = 128  # as a move
MOST_BLOCK_BYTES = 256  # of the data, that one block can take

# The place in a block of each coefficient in turn. A move past the end leads to the next block's first.
_IN_TURN = sorted(range(64), key=lambda n: (n // 8 + n % 8, n // 8 if (n // 8 + n % 8) % 2 else n % 8))
ZIGZAG = np.array(_IN_TURN + [64] * _END_OF_BLOCK, np.uint8)
FAILED = 1 << 40  # as a position: beyond any data


@inlined
def _entry(symbol: int, length: int, is_dc: bool) -> int:
    size, zeros = (symbol, 0) if is_dc else (symbol & 15, symbol >> 4)
    move = zeros + 1 if size or zeros == 15 else _END_OF_BLOCK
    return ((1 << size) - 1) << 16 | move << 8 | length + size if size <= (11 if is_dc else 10) else 0


@kernel
def build_table(counts: int, is_dc: bool, dest: int) -> bool:
    """Builds a Huffman table from the 16 counts in a file, which its symbols follow."""
    table, code, place = ints_at(dest), 0, 0
    for length in range(1, 17):
        count = int64(bytes_at(counts)[length - 1])
        if code + count >= 1 << length:
            return False
        table[_ADDED + length] = place - code
        for _ in range(count):
            table[_ENTRIES + place] = entry = _entry(int64(bytes_at(counts)[16 + place]), length, is_dc)
            spread = 1 << _QUICK_BITS >> length
            quick = ints_at(dest + 4 * code * spread)
            for rest in range(spread):
                quick[rest] = entry
            code, place = code + 1, place + 1
        for rest in range(code if length == _QUICK_BITS else _ENDS, _ENDS):
            table[rest] = 0
        table[_ENDS + length], code = code << 16 - length, code << 1
    return True


@kernel
def build_runs(address: int) -> None:
    """Adds to a table, for each value of the quick bits, what all the symbols that start in them do.

    That is their bits, their moves, and their moves before the last one. It is 0 if not even one code fits.
    """
    table = ints_at(address)
    for window in range(_ENDS):
        bits = moves = before_last = 0
        while bits < _QUICK_BITS and moves < _END_OF_BLOCK:
            entry = int64(table[window << bits & _ENDS - 1])
            if not entry or 1 << bits + (entry & 63) > (entry >> 16) + 1 << _QUICK_BITS:  # its code is cut
                break
            bits, moves, before_last = bits + (entry & 63), moves + (entry >> 8 & 255), moves
        table[_RUNS + window] = before_last << 20 | moves << 8 | bits


@inlined
def _look_up(table: int, bits: int) -> int:
    entry = int64(ints_at(table)[highest(bits, _QUICK_BITS)])
    if entry:
        return entry
    code, length = highest(bits, 16), _QUICK_BITS
    if code < ints_at(table)[_ENDS + length]:
        return 0
    while length <= 16 and code >= ints_at(table)[_ENDS + length]:
        length += 1
    if length > 16:
        return 0
    return int64(ints_at(table)[_ENTRIES + (code >> 16 - length) + ints_at(table)[_ADDED + length]])


@inlined
def _value(bits: int, entry: int) -> int:
    mask = entry >> 16
    value = highest(bits, entry) & mask
    return value - mask if 2 * value < mask else value


@inlined
def read_block(
    data: int, position: int, dc_table: int, ac_table: int, block: int, by_runs: bool
) -> tuple[int, int]:
    """Returns the position after a block or FAILED, and its change of DC. `block` gets the rest, unless 0.

    With no block, `by_runs` passes several symbols at a time.
    """
    bits = bits_from(data, position)
    entry = _look_up(dc_table, bits)
    if not entry:
        return FAILED, 0
    change, place = _value(bits, entry), 0
    while place < 63:
        # From the position before the last symbol, so that this load need not wait for its look-up.
        bits = bits_from(data, position) << (entry & 63)
        position += entry & 63
        if by_runs:
            entry = int64(ints_at(ac_table)[_RUNS + highest(bits, _QUICK_BITS)])
            if entry and place + (entry >> 20) < 63:
                place += entry >> 8 & 4095
                continue
        entry = _look_up(ac_table, bits)
        if not entry:
            return FAILED, 0
        place += entry >> 8 & 255
        if block:
            shorts_at(block)[ZIGZAG[np.uint64(place)]] = np.uint16(_value(bits, entry))
    return FAILED if 63 < place < _END_OF_BLOCK else position + (entry & 63), change
