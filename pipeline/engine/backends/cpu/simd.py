"""A vector type for numba, so that kernels say exactly what stays in registers.

LLVM lowers one `Vector` to two AVX-512 or AVX2 registers, or to four NEON ones. Arrays are
addressed by a flat offset, and must be contiguous.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numba
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.extending import models, overload, register_model

# An intrinsic is given its arguments' types, and returns a signature and the code's generator.
_Intrinsic = tuple[Signature, Callable[..., object]]
_Decorator = Callable[..., Any]  # numba's, which change a function's signature

LANES = 32 if binding.get_host_cpu_features().get("avx512f") else 16

# OpenMP's threads spin between our many short kernels, and are the ones torch's BLAS uses.
numba.config.THREADING_LAYER_PRIORITY = ["omp", "tbb", "workqueue"]  # type: ignore[attr-defined]
THREADS: int = numba.config.NUMBA_NUM_THREADS  # type: ignore[attr-defined]

kernel: Callable[..., _Decorator] = partial(numba.njit, cache=True, nogil=True, error_model="numpy")
intrinsic: _Decorator = numba.extending.intrinsic

_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_INTS = ir.VectorType(ir.IntType(32), LANES)
_HALF = ir.VectorType(ir.IntType(32), LANES // 2)


class _VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__("Vector")


Vector = _VectorType()
register_model(_VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _FLOATS))


def _pointer(
    context: BaseContext,
    builder: ir.IRBuilder,
    signature: Signature,
    args: list[ir.Value],
    to: ir.Type,
) -> ir.Value:
    data = context.make_array(signature.args[0])(context, builder, args[0]).data
    return builder.bitcast(builder.gep(data, [args[1]]), to.as_pointer())


def _constant(kind: ir.VectorType, value: float) -> ir.Value:
    return ir.Constant(kind, [value] * kind.count)


def _call(builder: ir.IRBuilder, name: str, *args: ir.Value, result: ir.Type = _FLOATS) -> ir.Value:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.v{LANES}f32")
    return builder.call(function, args, fastmath=("reassoc", "nnan"))


@intrinsic
def load(_: object, array: types.Type, offset: types.Type) -> _Intrinsic:
    """Floats from a float32 array, or from a uint16 one that holds interleaved bfloat16."""

    def build(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: list[ir.Value]
    ) -> ir.Value:
        if array.dtype == types.float32:
            return builder.load(_pointer(context, builder, signature, args, _FLOATS), align=4)
        # A bfloat16 is the top half of a float32, so each word widens by a shift and a mask.
        words = builder.load(_pointer(context, builder, signature, args, _HALF), align=2)
        low = builder.shl(words, _constant(_HALF, 16))
        high = builder.and_(words, _constant(_HALF, -65536))
        both = builder.shuffle_vector(low, high, ir.Constant(_INTS, list(range(LANES))))
        return builder.bitcast(both, _FLOATS)

    return Vector(array, types.intp), build


@intrinsic
def store(_: object, array: types.Type, offset: types.Type, value: types.Type) -> _Intrinsic:
    def build(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: list[ir.Value]
    ) -> None:
        builder.store(args[2], _pointer(context, builder, signature, args, _FLOATS), align=4)

    return types.void(array, types.intp, Vector), build


@intrinsic
def prefetch(_: object, array: types.Type, offset: types.Type) -> _Intrinsic:
    """Start fetching a cache line. The offset may lie past the end."""

    def build(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: list[ir.Value]
    ) -> None:
        address = _pointer(context, builder, signature, args, ir.IntType(8))
        word = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [address.type, word, word, word])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [address, word(0), word(2), word(1)])

    return types.void(array, types.intp), build


@intrinsic
def claim(_: object, counter: types.Type) -> _Intrinsic:
    """The next task's number. Threads take tasks as they finish, since cores differ in speed."""

    def build(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: list[ir.Value]
    ) -> ir.Value:
        data = context.make_array(counter)(context, builder, args[0]).data
        return builder.atomic_rmw("add", data, ir.IntType(64)(1), "monotonic")

    return types.int64(counter), build


def _spread(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    one = builder.insert_element(ir.Constant(_FLOATS, None), value, ir.IntType(32)(0))
    return builder.shuffle_vector(one, one, ir.Constant(_INTS, None))


@intrinsic
def splat(_: object, value: types.Type) -> _Intrinsic:
    return Vector(types.float32), lambda context, builder, sig, args: _spread(builder, args[0])


@intrinsic
def broadcast(_: object, array: types.Type, offset: types.Type) -> _Intrinsic:
    """One element in every lane."""

    def build(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: list[ir.Value]
    ) -> ir.Value:
        address = _pointer(context, builder, signature, args, ir.FloatType())
        return _spread(builder, builder.load(address))

    return Vector(array, types.intp), build


@intrinsic
def fma(_: object, a: types.Type, b: types.Type, c: types.Type) -> _Intrinsic:
    return Vector(a, b, c), lambda context, builder, sig, args: _call(builder, "fmuladd", *args)


@intrinsic
def maximum(_: object, a: types.Type, b: types.Type) -> _Intrinsic:
    def build(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: list[ir.Value]
    ) -> ir.Value:
        return builder.select(builder.fcmp_ordered(">", *args), *args)

    return Vector(a, b), build


@intrinsic
def lane_max(_: object, a: types.Type) -> _Intrinsic:
    def build(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: list[ir.Value]
    ) -> ir.Value:
        return _call(builder, "vector.reduce.fmax", args[0], result=ir.FloatType())

    return types.float32(a), build


@intrinsic
def lane_sum(_: object, a: types.Type) -> _Intrinsic:
    def build(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: list[ir.Value]
    ) -> ir.Value:
        zero = ir.FloatType()(0)
        return _call(builder, "vector.reduce.fadd", zero, args[0], result=ir.FloatType())

    return types.float32(a), build


@intrinsic
def exp(_: object, a: types.Type) -> _Intrinsic:
    """e**a to float32's precision, as 2**n times a Taylor series. Zero below -80."""

    def build(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: list[ir.Value]
    ) -> ir.Value:
        const, call = partial(_constant, _FLOATS), partial(_call, builder)
        x = builder.select(builder.fcmp_ordered("<", args[0], const(80)), args[0], const(80))
        n = call("rint", builder.fmul(x, const(1.4426950408889634)))
        # ln 2 in two parts, the first of which multiplies exactly.
        r = call("fmuladd", n, const(2.12194440e-4), call("fmuladd", n, const(-0.693359375), x))
        series = const(1 / 720)
        for term in (1 / 120, 1 / 24, 1 / 6, 1 / 2, 1, 1):
            series = call("fmuladd", series, r, const(term))
        exponent = builder.add(builder.fptosi(n, _INTS), _constant(_INTS, 127))
        power = builder.bitcast(builder.shl(exponent, _constant(_INTS, 23)), _FLOATS)
        normal = builder.fcmp_ordered(">", x, const(-80))
        return builder.select(normal, builder.fmul(series, power), const(0))

    return Vector(a), build


def _arithmetic(symbol: Callable[..., object], instruction: str) -> None:
    @intrinsic
    def apply(_: object, a: types.Type, b: types.Type) -> _Intrinsic:
        return Vector(a, b), lambda _, builder, sig, args: getattr(builder, instruction)(*args)

    @overload(symbol, strict=False)
    def _(a: types.Type, b: types.Type) -> object:
        return (lambda a, b: apply(a, b)) if a == b == Vector else None


_arithmetic(operator.add, "fadd")
_arithmetic(operator.sub, "fsub")
_arithmetic(operator.mul, "fmul")
_arithmetic(operator.truediv, "fdiv")
