"""The decoder's vector arithmetic, in portable LLVM. It rounds as libjpeg does, for the same pixels."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

_BYTE, _SHORT, _INT, _LONG = map(ir.IntType, (8, 16, 32, 64))
SEARCHED_BYTES, CONVERTED_PIXELS = 32, 16


def _load(builder: Any, address: Any, item: Any, lanes: int, offset: int = 0) -> Any:
    pointer = builder.inttoptr(builder.add(address, _LONG(offset)), ir.VectorType(item, lanes).as_pointer())
    return builder.load(pointer, align=1)


def _store(builder: Any, address: Any, value: Any) -> None:
    builder.store(value, builder.inttoptr(address, value.type.as_pointer()), align=1)


def _picked(builder: Any, a: Any, b: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(a, b, ir.VectorType(_INT, len(lanes))(lanes))


class _Ints:
    """A vector of int32, with Python's operators."""

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder, self.value = builder, value

    def _with(self, operation: str, other: "_Ints | int") -> "_Ints":
        kind = self.value.type
        right = other.value if isinstance(other, _Ints) else kind([other] * kind.count)
        return _Ints(self.builder, getattr(self.builder, operation)(self.value, right))

    def __add__(self, other: "_Ints | int") -> "_Ints":
        return self._with("add", other)

    def __sub__(self, other: "_Ints | int") -> "_Ints":
        return self._with("sub", other)

    def __mul__(self, other: "_Ints | int") -> "_Ints":
        return self._with("mul", other)

    def __lshift__(self, bits: int) -> "_Ints":
        return self._with("shl", bits)

    def __rshift__(self, bits: int) -> "_Ints":
        return self._with("ashr", bits)

    def __or__(self, other: "_Ints") -> "_Ints":
        return self._with("or_", other)

    def as_level(self) -> "_Ints":
        value, kind = self.value, self.value.type
        for comparison, bound in ((">", kind(None)), ("<", kind([255] * kind.count))):
            value = self.builder.select(self.builder.icmp_signed(comparison, value, bound), value, bound)
        return _Ints(self.builder, value)


def _fixed(value: float, bits: int = 13) -> int:
    return round(value * (1 << bits))


def _inverse_cosines(x: list[_Ints], added: int, shift: int) -> list[_Ints]:
    """Returns the eight-point inverse DCT of Loeffler, Ligtenberg and Moschytz, in each lane."""
    turned = (x[2] + x[6]) * _fixed(0.541196100)
    wide, narrow = turned + x[2] * _fixed(0.765366865), turned - x[6] * _fixed(1.847759065)
    total, difference = (((x[0] + x[4]) << 13) + added, ((x[0] - x[4]) << 13) + added)
    even = total + wide, difference + narrow, difference - narrow, total - wide
    shared = (x[1] + x[3] + x[5] + x[7]) * _fixed(1.175875602)
    of_1_7, of_3_5 = (x[1] + x[7]) * _fixed(0.899976223), (x[3] + x[5]) * _fixed(2.562915447)
    of_3_7, of_1_5 = (
        shared - (x[3] + x[7]) * _fixed(1.961570560),
        shared - (x[1] + x[5]) * _fixed(0.390180644),
    )
    odd = (
        x[1] * _fixed(1.501321110) - of_1_7 + of_1_5,
        x[3] * _fixed(3.072711026) - of_3_5 + of_3_7,
        x[5] * _fixed(2.053119869) - of_3_5 + of_1_5,
        x[7] * _fixed(0.298631336) - of_1_7 + of_3_7,
    )
    pairs = list(zip(even, odd, strict=True))
    return [(a + b) >> shift for a, b in pairs] + [(a - b) >> shift for a, b in reversed(pairs)]


# The lanes that each step of a transposition takes from two vectors, and how far apart those vectors are.
_TRANSPOSING = (
    (1, [0, 8, 1, 9, 4, 12, 5, 13], [2, 10, 3, 11, 6, 14, 7, 15]),
    (2, [0, 1, 8, 9, 4, 5, 12, 13], [2, 3, 10, 11, 6, 7, 14, 15]),
    (4, [0, 1, 2, 3, 8, 9, 10, 11], [4, 5, 6, 7, 12, 13, 14, 15]),
)


def _transposed(builder: Any, rows: list[_Ints]) -> list[_Ints]:
    values = [row.value for row in rows]
    for apart, low, high in _TRANSPOSING:
        for first in (n for n in range(8) if not n & apart):
            a, b = values[first], values[first + apart]
            values[first], values[first + apart] = _picked(builder, a, b, low), _picked(builder, a, b, high)
    return [_Ints(builder, values[n]) for n in (0, 2, 1, 3, 4, 6, 5, 7)]


@intrinsic
def block_to_levels(typing: Any, block: Any, steps: Any, dest: Any, row_step: Any) -> Any:
    """Turns 64 int16 coefficients and their int32 steps into 8 rows of 8 bytes.

    It zeroes the coefficients.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        ints, (block, steps, dest, row_step) = ir.VectorType(_INT, 8), args
        rows = [
            _Ints(builder, builder.sext(_load(builder, block, _SHORT, 8, 16 * n), ints))
            * _Ints(builder, _load(builder, steps, _INT, 8, 32 * n))
            for n in range(8)
        ]
        _store(builder, block, ir.VectorType(_SHORT, 64)(None))
        rows = _transposed(builder, _inverse_cosines(rows, 1 << 10, 11))
        x = [column.as_level() for column in _inverse_cosines(rows, (1 << 17) + (128 << 18), 18)]
        left, right = ((x[n] | x[n + 1] << 8 | x[n + 2] << 16 | x[n + 3] << 24).value for n in (0, 4))
        for row in range(8):
            at = builder.add(dest, builder.mul(row_step, _LONG(row)))
            both = _picked(builder, left, right, _TRANSPOSING[0][1:][row >> 1 & 1])
            longs = builder.bitcast(both, ir.VectorType(_LONG, 4))
            _store(builder, at, builder.extract_element(longs, _INT((row & 1) + (row >> 2) * 2)))

    return types.void(*[types.int64] * 4), emit


@intrinsic
def to_rgb(typing: Any, luma: Any, blue: Any, red: Any, dest: Any) -> Any:
    """Converts `CONVERTED_PIXELS` pixels to RGB, from a plane each. It writes 4 bytes past the last."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        for first in range(0, CONVERTED_PIXELS, 8):
            y, cb, cr = (
                _Ints(builder, builder.zext(_load(builder, at, _BYTE, 8, first), ir.VectorType(_INT, 8)))
                for at in args[:3]
            )
            cb, cr, half = cb - 128, cr - 128, 1 << 15
            r = y + ((cr * _fixed(1.402, 16) + half) >> 16)
            g = y + ((cb * -_fixed(0.34414, 16) - cr * _fixed(0.71414, 16) + half) >> 16)
            b = y + ((cb * _fixed(1.772, 16) + half) >> 16)
            words = (r.as_level() | g.as_level() << 8 | b.as_level() << 16).value
            levels = builder.bitcast(words, ir.VectorType(_BYTE, 32))
            for four in (0, 1):
                lanes = [16 * four + n for n in (0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14, 3, 7, 11, 15)]
                at = builder.add(args[3], _LONG(3 * first + 12 * four))
                _store(builder, at, _picked(builder, levels, levels, lanes))

    return types.void(*[types.int64] * 4), emit


@intrinsic
def copy_up_to_marker(typing: Any, dest: Any, source: Any) -> Any:
    """Copies `SEARCHED_BYTES`, and returns how many of them come before the first 0xFF."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        _store(builder, args[0], data := _load(builder, args[1], _BYTE, SEARCHED_BYTES))
        found = builder.icmp_unsigned("==", data, data.type([0xFF] * SEARCHED_BYTES))
        first = builder.cttz(builder.bitcast(found, ir.IntType(SEARCHED_BYTES)), ir.IntType(1)(0))
        return builder.zext(first, _LONG)

    return types.int64(types.int64, types.int64), emit


@intrinsic
def bits_from(typing: Any, data: Any, position: Any) -> Any:
    """Returns at least 57 bits from that bit of the data on, with the first one highest."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        at = builder.add(args[0], builder.lshr(args[1], _LONG(3)))
        word = builder.load(builder.inttoptr(at, _LONG.as_pointer()), align=1)
        return builder.shl(builder.bswap(word), builder.and_(args[1], _LONG(7)))

    return types.int64(types.int64, types.int64), emit


@intrinsic
def highest(typing: Any, bits: Any, count: Any) -> Any:
    """Returns the highest 1 to 63 bits, as a number."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.lshr(args[0], builder.and_(builder.neg(args[1]), _LONG(63)))

    return types.int64(types.int64, types.int64), emit
