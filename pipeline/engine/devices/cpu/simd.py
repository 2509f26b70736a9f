"""Vector types for numba, so that kernels say exactly what stays in registers.

LLVM lowers one vector to two AVX-512 or AVX2 registers, or to four NEON ones. Memory is addressed
by a flat offset. numba has no 16-bit floats, so two integer types stand for them.
"""

import ctypes
import math
import operator
from collections.abc import Callable, Iterable
from functools import partial

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import models, overload, register_model

from pipeline.engine.devices.cpu.jit import FEATURES, Memory, call, instruction

LANES = 32 if "avx512bw" in FEATURES else 16
TILE = 6  # vectors that a kernel may hold: 12 of AVX2's 16 registers
BFLOAT16, FLOAT16 = np.uint16, np.int16
# Where each lane is stored. Processors interleave the first four of each eight, or the last four.
BFLOAT16_ORDER = [at + i for half in (0, 4) for at in range(half, LANES, 8) for i in range(4)]
LOG2_E = math.log2(math.e)

FLOATS = ir.VectorType(ir.FloatType(), LANES)
WORD = ir.IntType(32)
WORDS, BYTES = ir.VectorType(WORD, LANES), ir.VectorType(ir.IntType(8), 4 * LANES)
_HALVES = ir.VectorType(ir.HalfType(), LANES)
_LARGEST_HALF = 65504


class Vector(types.Type):
    def __init__(self, name: str, lanes: ir.VectorType) -> None:
        super().__init__(name)
        self.lanes = lanes


register_model(Vector)(lambda manager, kind: models.PrimitiveModel(manager, kind, kind.lanes))
Floats, Words = Vector("Floats", FLOATS), Vector("Words", WORDS)


def aligned(shape: tuple[int, ...], dtype: type = np.float32) -> np.ndarray:
    """An empty array that starts on a cache line."""
    raw = np.empty(math.prod(shape) * np.dtype(dtype).itemsize + 64, np.uint8)
    return np.ndarray(
        shape, dtype, raw, -ctypes.addressof(ctypes.c_char.from_buffer(raw.data)) % 64
    )


def constant(kind: ir.VectorType, value: float) -> ir.Value:
    return ir.Constant(kind, [value] * kind.count)


def shuffle(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, lanes: Iterable[int]) -> ir.Value:
    """Picks lanes, counting through `a` and then `b`."""
    picks = list(lanes)
    return builder.shuffle_vector(a, b, ir.VectorType(WORD, len(picks))(picks))


def joined(builder: ir.IRBuilder, parts: list[ir.Value]) -> ir.Value:
    while len(parts) > 1:
        pairs = zip(parts[::2], parts[1::2], strict=True)
        parts = [shuffle(builder, a, b, range(2 * a.type.count)) for a, b in pairs]
    return parts[0]


def spread(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    kind = ir.VectorType(value.type, LANES)
    one = builder.insert_element(kind(None), value, WORD(0))
    return shuffle(builder, one, one, [0] * LANES)


def _math(builder: ir.IRBuilder, name: str, *args: ir.Value) -> ir.Value:
    result = ir.FloatType() if "reduce" in name else FLOATS
    return call(builder, f"llvm.{name}.v{LANES}f32", result, *args)


def _bounded(builder: ir.IRBuilder, a: ir.Value, low: float, high: float) -> ir.Value:
    """NaN stays NaN."""
    for order, limit in (">", constant(FLOATS, low)), ("<", constant(FLOATS, high)):
        a = builder.select(builder.fcmp_ordered(order, limit, a), limit, a)
    return a


def _registers(kind: Vector) -> Callable[[], np.ndarray]:
    @instruction(types.CPointer(kind))
    def allocate(builder: ir.IRBuilder) -> ir.Value:
        return cgutils.alloca_once(builder, kind.lanes, size=TILE)

    return allocate


# An array of TILE vectors. It never leaves the registers if only loops of fixed length index it.
float_registers, word_registers = _registers(Floats), _registers(Words)


@instruction(types.CPointer(types.float32))
def stack_floats(builder: ir.IRBuilder, count: ir.Value) -> ir.Value:
    """Room that lasts until the routine returns. It starts on a cache line."""
    room = builder.alloca(ir.FloatType(), count)
    room.align = 64
    return room


@instruction(types.CPointer(types.int32))
def as_words(builder: ir.IRBuilder, memory: Memory) -> ir.Value:
    return builder.bitcast(memory.start, WORD.as_pointer())


@instruction(Floats)
def load(builder: ir.IRBuilder, memory: Memory, offset: ir.Value) -> ir.Value:
    """From float32, FLOAT16, or BFLOAT16 in BFLOAT16_ORDER."""
    if memory.dtype == types.float32:
        return builder.load(memory.at(builder, offset, FLOATS), align=4)
    if memory.dtype == types.int16:
        return builder.fpext(builder.load(memory.at(builder, offset, _HALVES), align=2), FLOATS)
    # A bfloat16 is the top half of a float32, so it widens by taking a zero for its lower half.
    shorts = ir.VectorType(ir.IntType(16), LANES)
    stored = builder.load(memory.at(builder, offset, shorts), align=2)
    lanes = (pick for place in BFLOAT16_ORDER for pick in (place, LANES + place))
    return builder.bitcast(shuffle(builder, shorts(None), stored, lanes), FLOATS)


@instruction(types.void)
def store(builder: ir.IRBuilder, memory: Memory, offset: ir.Value, a: ir.Value) -> None:
    """Floats to float32 or FLOAT16, or words to 32-bit integers."""
    if memory.dtype == types.int16:
        a = builder.fptrunc(_bounded(builder, a, -_LARGEST_HALF, _LARGEST_HALF), _HALVES)
    builder.store(a, memory.at(builder, offset, a.type), align=2)


@instruction(Words)
def load_words(builder: ir.IRBuilder, memory: Memory, offset: ir.Value) -> ir.Value:
    return builder.load(memory.at(builder, offset, WORDS), align=4)


@instruction(Words)
def zero_words(builder: ir.IRBuilder) -> ir.Value:
    return WORDS(None)


@instruction(Floats)
def splat(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """One float in every lane."""
    return spread(builder, value)


@instruction(types.void)
def transpose(builder: ir.IRBuilder, source: Memory, stride: ir.Value, target: Memory) -> None:
    """Four columns of LANES rows of float32 become four vectors."""

    def row(index: int) -> ir.Value:
        offset = builder.mul(stride, stride.type(index))
        return builder.load(source.at(builder, offset, ir.VectorType(ir.FloatType(), 4)), align=4)

    def mixed(a: ir.Value, b: ir.Value, *picks: int) -> ir.Value:
        """Within each four lanes, which is what processors do fast. 4 to 7 are `b`'s."""
        lanes = (at + pick % 4 + pick // 4 * LANES for at in range(0, LANES, 4) for pick in picks)
        return shuffle(builder, a, b, lanes)

    a, b, c, d = (joined(builder, [row(i) for i in range(first, LANES, 4)]) for first in range(4))
    pairs = [(mixed(a, b, *p), mixed(c, d, *p)) for p in [(0, 4, 1, 5), (2, 6, 3, 7)]]
    columns = [mixed(*pair, *p) for pair in pairs for p in [(0, 1, 4, 5), (2, 3, 6, 7)]]
    for index, column in enumerate(columns):
        builder.store(column, target.at(builder, stride.type(index * LANES), FLOATS), align=4)


@instruction(Floats)
def fma(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
    return _math(builder, "fmuladd", a, b, c)


@instruction(Floats)
def maximum(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


@instruction(Floats)
def minimum(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered("<", a, b), a, b)


@instruction(Floats)
def absolute(builder: ir.IRBuilder, a: ir.Value) -> ir.Value:
    return _math(builder, "fabs", a)


@instruction(Floats)
def rint(builder: ir.IRBuilder, a: ir.Value) -> ir.Value:
    return _math(builder, "rint", a)


@instruction(types.float32)
def lane_max(builder: ir.IRBuilder, a: ir.Value) -> ir.Value:
    return _math(builder, "vector.reduce.fmax", a)


@instruction(types.float32)
def lane_sum(builder: ir.IRBuilder, a: ir.Value) -> ir.Value:
    return _math(builder, "vector.reduce.fadd", ir.FloatType()(-0.0), a)


@instruction(Floats)
def exp2(builder: ir.IRBuilder, a: ir.Value) -> ir.Value:
    """2**a to float32's precision, as 2**n times a polynomial in the rest. Zero below -126.5."""
    const, fma = partial(constant, FLOATS), partial(_math, builder, "fmuladd")
    x = _bounded(builder, a, -127, 127)
    # Adding this rounds to a whole number, and leaves n's biased exponent in the low bits.
    shifted = builder.fadd(x, shift := const(1.5 * 2**23 + 127))
    rest = builder.fsub(x, builder.fsub(shifted, shift))
    series = const(_EXP2_TERMS[0])
    for term in _EXP2_TERMS[1:]:
        series = fma(series, rest, const(term))
    power = builder.shl(builder.bitcast(shifted, WORDS), constant(WORDS, 23))
    return builder.fmul(series, builder.bitcast(power, FLOATS))


# The best fit on [-0.5, 0.5] that is exactly 1 at zero.
_EXP2_TERMS = (0.00132647274, 0.00967151297, 0.0555073375, 0.240222421, 0.693146978, 1.0)


def _arithmetic(symbol: Callable[..., object], name: str) -> None:
    @instruction(Floats)
    def apply(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
        return getattr(builder, name)(a, b)

    @overload(symbol, strict=False, jit_options={"forceinline": True})
    def _(a: types.Type, b: types.Type) -> object:
        return (lambda a, b: apply(a, b)) if a == b == Floats else None


_arithmetic(operator.add, "fadd")
_arithmetic(operator.sub, "fsub")
_arithmetic(operator.mul, "fmul")
_arithmetic(operator.truediv, "fdiv")
