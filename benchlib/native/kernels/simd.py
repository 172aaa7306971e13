"""What Numba lacks: raw pointers, vectors of floats, and calls by address.

All but `mix_bytes` are portable LLVM, which picks the machine's instructions. None of them checks an address.
"""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from benchlib.native.kernels.layout import JOB
from benchlib.native.kernels.library import processor

HAS_AVX2 = "+avx2" in processor()[1].split(",")

_FLOAT, _BYTE, _INT, _LONG = ir.FloatType(), ir.IntType(8), ir.IntType(32), ir.IntType(64)

# These never raise or allocate, and only other kernels call them. Numba cannot type `:=` in them.
_INNER = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
kernel: Any = numba.njit(**_INNER)
inlined: Any = numba.njit(**_INNER, forceinline=True)
int64: Any = np.int64  # widens a byte, and keeps Numba from compiling a callee again for each literal


class Floats(types.Type):
    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        super().__init__(f"Floats({lanes})")


@register_model(Floats)
class _FloatsModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Floats) -> None:
        super().__init__(manager, kind, ir.VectorType(_FLOAT, kind.lanes))


def _pointer_to(item: Any) -> Any:
    @intrinsic
    def pointer(typing: Any, address: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return builder.inttoptr(args[0], context.get_value_type(signature.return_type))

        return types.CPointer(item)(types.int64), emit

    return pointer


bytes_at, shorts_at, ints_at, longs_at, floats_at, doubles_at = map(
    _pointer_to, (types.uint8, types.uint16, types.int32, types.int64, types.float32, types.float64)
)


@intrinsic
def word_at(typing: Any, address: Any) -> Any:
    """Loads eight bytes, from any address."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(builder.inttoptr(args[0], _LONG.as_pointer()), align=1)

    return types.uint64(types.int64), emit


@intrinsic
def job_at(typing: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(signature.return_type))

    return numba.from_dtype(JOB)(types.int64), emit


@intrinsic
def address_of(typing: Any, job: Any) -> Any:
    return types.int64(job), lambda context, builder, signature, args: builder.ptrtoint(args[0], _LONG)


def several_doubles(count: int) -> Any:
    """Returns a function that gives the `count` float64 at an address, as a tuple."""

    @intrinsic
    def load(typing: Any, address: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            start = builder.inttoptr(args[0], ir.DoubleType().as_pointer())
            values = [builder.load(builder.gep(start, [_LONG(number)])) for number in range(count)]
            return context.make_tuple(builder, signature.return_type, values)

        return types.BaseTuple.from_types([types.float64] * count)(types.int64), emit

    return load


def _vector_functions(lanes: int) -> tuple[Any, Any]:
    vector = ir.VectorType(_FLOAT, lanes)

    @intrinsic
    def load(typing: Any, address: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return builder.load(builder.inttoptr(args[0], vector.as_pointer()), align=1)

        return Floats(lanes)(types.int64), emit

    @intrinsic
    def splat(typing: Any, value: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            one = builder.insert_element(vector(ir.Undefined), args[0], _INT(0))
            return builder.shuffle_vector(one, one, ir.VectorType(_INT, lanes)(None))

        return Floats(lanes)(types.float32), emit

    return load, splat


(load4, splat4), (load16, splat16) = _vector_functions(4), _vector_functions(16)


def _llvm(builder: Any, name: str, *args: Any) -> Any:
    kind = args[0].type
    declared = ir.FunctionType(kind, [kind] * len(args))
    return builder.call(
        cgutils.get_or_insert_function(builder.module, declared, f"llvm.{name}.v{kind.count}f32"), args
    )


@intrinsic
def times(typing: Any, a: Any, b: Any) -> Any:
    return a(a, b), lambda context, builder, signature, args: builder.fmul(*args)


@intrinsic
def times_plus(typing: Any, a: Any, b: Any, c: Any) -> Any:
    return a(a, b, c), lambda context, builder, signature, args: _llvm(builder, "fmuladd", *args)


@intrinsic
def rounded(typing: Any, a: Any) -> Any:
    return a(a), lambda context, builder, signature, args: _llvm(builder, "rint", *args)


@intrinsic
def levels16(typing: Any, address: Any) -> Any:
    """Loads 16 bytes as floats."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        levels = builder.load(builder.inttoptr(args[0], ir.VectorType(_BYTE, 16).as_pointer()), align=1)
        return builder.sitofp(builder.zext(levels, ir.VectorType(_INT, 16)), ir.VectorType(_FLOAT, 16))

    return Floats(16)(types.int64), emit


@intrinsic
def four_pixels(typing: Any, vector: Any) -> Any:
    """Returns the RGB pixels in 16 floats, each with a fourth lane of no use."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lanes = [ir.VectorType(_INT, 4)(list(range(start, start + 4))) for start in (0, 3, 6, 9)]
        pixels = [builder.shuffle_vector(args[0], args[0], some) for some in lanes]
        return context.make_tuple(builder, signature.return_type, pixels)

    return types.UniTuple(Floats(4), 4)(vector), emit


@intrinsic
def store(typing: Any, address: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[1], builder.inttoptr(args[0], args[1].type.as_pointer()), align=1)

    return types.void(types.int64, vector), emit


@intrinsic
def stream(typing: Any, address: Any, vector: Any) -> Any:
    """Stores past the cache, to a multiple of 64. `fence` must follow before another thread reads."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        stored = builder.store(args[1], builder.inttoptr(args[0], args[1].type.as_pointer()), align=64)
        stored.set_metadata("nontemporal", builder.module.add_metadata([_INT(1)]))

    return types.void(types.int64, vector), emit


@intrinsic
def every_third(typing: Any, address: Any) -> Any:
    """Loads 16 floats, which are one channel of as many RGB pixels."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pixels = builder.load(builder.inttoptr(args[0], ir.VectorType(_FLOAT, 48).as_pointer()), align=1)
        return builder.shuffle_vector(pixels, pixels, ir.VectorType(_INT, 16)(list(range(0, 48, 3))))

    return Floats(16)(types.int64), emit


@intrinsic
def mix_bytes(typing: Any, low: Any, high: Any, picks: Any, weights: Any) -> Any:
    """Returns eight weighted sums of two bytes each. It needs AVX2, and otherwise gives nothing of use.

    Four come from the 16 bytes at `low`, and four from those at `high`. `picks` and `weights` are the
    addresses of 16 int16 each. A pick is 0x8000 plus an index.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        floats, shorts = ir.VectorType(_FLOAT, 8), ir.VectorType(ir.IntType(16), 16)
        if not HAS_AVX2:
            return floats(None)

        def load(address: Any, kind: Any) -> Any:
            return builder.load(builder.inttoptr(address, kind.as_pointer()), align=1)

        def avx2(name: str, returns: Any, a: Any, b: Any) -> Any:
            declared = ir.FunctionType(returns, [a.type, b.type])
            return builder.call(
                cgutils.get_or_insert_function(builder.module, declared, f"llvm.x86.avx2.{name}"), [a, b]
            )

        halves = [load(address, ir.VectorType(_BYTE, 16)) for address in args[:2]]
        both = builder.shuffle_vector(*halves, ir.VectorType(_INT, 32)(list(range(32))))
        picked = builder.bitcast(avx2("pshuf.b", both.type, both, load(args[2], both.type)), shorts)
        return builder.sitofp(avx2("pmadd.wd", ir.VectorType(_INT, 8), picked, load(args[3], shorts)), floats)

    return Floats(8)(*[types.int64] * 4), emit


@intrinsic
def plus(typing: Any, a: Any, b: Any) -> Any:
    return a(a, b), lambda context, builder, signature, args: builder.fadd(*args)


@intrinsic
def unvectorised(typing: Any) -> Any:
    """Marks a loop of a few turns, for which LLVM would set up vectors that take longer than the loop."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.asm(ir.FunctionType(ir.VoidType(), []), "", "", [], side_effect=True)

    return types.void(), emit


@intrinsic
def fence(typing: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.fence("seq_cst")

    return types.void(), emit


@intrinsic
def copy(typing: Any, dest: Any, source: Any, size: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        dest, source = (builder.inttoptr(address, _BYTE.as_pointer()) for address in args[:2])
        cgutils.raw_memcpy(builder, dest, source, args[2], 1)

    return types.void(types.int64, types.int64, types.int64), emit


@intrinsic
def bits_of(typing: Any, value: Any) -> Any:
    return types.uint32(types.float32), lambda context, builder, signature, args: builder.bitcast(
        args[0], _INT
    )


def _caller(returns: Any) -> Any:
    @intrinsic
    def call(typing: Any, function: Any, arguments: Any) -> Any:
        """On 64-bit Linux and macOS, integers, pointers and each half of a small struct go in a register."""

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            given = zip(cgutils.unpack_tuple(builder, args[1]), arguments, strict=True)
            values = [context.cast(builder, value, kind, types.int64) for value, kind in given]
            declared = ir.FunctionType(returns, [_LONG] * len(values))
            result = builder.call(builder.inttoptr(args[0], declared.as_pointer()), values)
            return result if returns is _LONG else builder.sext(result, _LONG)

        return types.int64(types.int64, arguments), emit

    return call


call_for_int, call_for_long = _caller(_INT), _caller(_LONG)
