"""The integer dot products that this processor has.

Each lane of a vector is one output. A word of its codes is masked into the even ones and the odd
ones, as bytes or as shorts, and each of those meets a word of activations.

AVX2 has few multipliers and no instruction that also adds, so it takes two short cuts:

- Products of bytes are summed as two shorts, since widening each would take another
  multiplication. They may wrap around, because each ends within its range.
- Shorts use Winograd's inner product, which halves the multiplications:
  a * even + b * odd = (a + odd) * (b + even) - a * b - even * odd. The last two terms are summed
  once for a row and once for a column.
"""

import numpy as np
from llvmlite import ir
from numba import types

from pipeline.engine.devices.cpu.jit import FEATURES, Memory, call, instruction
from pipeline.engine.devices.cpu.simd import (
    BYTES,
    FLOATS,
    LANES,
    WORD,
    WORDS,
    Floats,
    Words,
    constant,
    joined,
    shuffle,
    spread,
)

if FEATURES & {"avx512vnni", "avxvnni"}:
    NAME = "VNNI"
else:
    NAME = "AVX2" if "avx2" in FEATURES else "SDOT" if "dotprod" in FEATURES else ""

# What activations are rounded to, by the weights' bits. Bytes would cost 8-bit weights more than
# their own rounding does. ARM has no product of shorts that beats its floats.
ACTIVATIONS: dict[int, type] = {4: np.int8} if NAME else {}
if NAME in ("VNNI", "AVX2"):
    ACTIVATIONS[8] = np.int16
LARGEST_BYTE, LARGEST_SHORT = 127, 32767 - 255  # a code may be added to a short

_SHORTS = ir.VectorType(ir.IntType(16), 2 * LANES)
_BITS = 128 if NAME == "SDOT" else 16 * LANES  # of a register
_MULTIPLY_BYTES, _MULTIPLY_SHORTS = (
    ("llvm.x86.avx512.pmaddubs.w.512", "llvm.x86.avx512.pmaddw.d.512")
    if _BITS == 512
    else ("llvm.x86.avx2.pmadd.ub.sw", "llvm.x86.avx2.pmadd.wd")
)
_DOT_BYTES = (
    "llvm.aarch64.neon.sdot.v4i32.v16i8" if NAME == "SDOT" else f"llvm.x86.avx512.vpdpbusd.{_BITS}"
)


def _in_shorts(x: Memory) -> bool:
    return NAME == "AVX2" and x.dtype == types.int8


def _winograd(x: Memory) -> bool:
    return NAME == "AVX2" and x.dtype == types.int16


def _native(builder: ir.IRBuilder, name: str, result: ir.VectorType, *args: ir.Value) -> ir.Value:
    """One of the processor's own instructions, on each register of some vectors."""
    count = 32 * LANES // _BITS

    def register(vector: ir.Value, index: int) -> ir.Value:
        size = vector.type.count // count
        return shuffle(builder, vector, vector, range(index * size, (index + 1) * size))

    kind = ir.VectorType(result.element, result.count // count)
    parts = [call(builder, name, kind, *(register(x, i) for x in args)) for i in range(count)]
    return joined(builder, parts)


def _multiply_shorts(builder: ir.IRBuilder, *pair: ir.Value) -> ir.Value:
    return _native(builder, _MULTIPLY_SHORTS, WORDS, *(builder.bitcast(x, _SHORTS) for x in pair))


def _add_shorts(builder: ir.IRBuilder, *pair: ir.Value) -> ir.Value:
    return builder.bitcast(builder.add(*(builder.bitcast(x, _SHORTS) for x in pair)), WORDS)


@instruction(Words)
def dot(
    builder: ir.IRBuilder, sums: ir.Value, even: ir.Value, odd: ir.Value, x: Memory, at: ir.Value
) -> ir.Value:
    """Adds the products of unsigned codes with two words of activations."""
    first = x.at(builder, at, WORD)
    a, b = (spread(builder, builder.load(builder.gep(first, [WORD(i)]))) for i in range(2))
    if _winograd(x):
        pair = _add_shorts(builder, a, odd), _add_shorts(builder, b, even)
        return builder.add(sums, _multiply_shorts(builder, *pair))
    for words in (even, a), (odd, b):
        as_bytes = [builder.bitcast(word, BYTES) for word in words]
        if x.dtype == types.int16:  # LLVM makes one VNNI instruction of these two
            sums = builder.add(sums, _multiply_shorts(builder, *words))
        elif _in_shorts(x):
            sums = _add_shorts(builder, sums, _native(builder, _MULTIPLY_BYTES, _SHORTS, *as_bytes))
        else:
            sums = _native(builder, _DOT_BYTES, WORDS, sums, *as_bytes)
    return sums


@instruction(Floats)
def total(builder: ir.IRBuilder, sums: ir.Value, x: Memory) -> ir.Value:
    """The value of what `dot` has summed."""
    if _in_shorts(x):
        sums = _multiply_shorts(builder, sums, constant(_SHORTS, 1))
    return builder.sitofp(sums, FLOATS)


@instruction(Words)
def opening(builder: ir.IRBuilder, row: ir.Value, column: ir.Value, x: Memory) -> ir.Value:
    """What a sum starts from, so that it ends as the product with codes less their centre."""
    sums = spread(builder, builder.trunc(row, WORD))
    return builder.sub(sums, column) if _winograd(x) else sums


@instruction(Words)
def column_terms(
    builder: ir.IRBuilder, terms: ir.Value, even: ir.Value, odd: ir.Value, x: Memory
) -> ir.Value:
    """Adds a word of codes to their part of the `opening`."""
    return builder.add(terms, _multiply_shorts(builder, even, odd)) if _winograd(x) else terms


@instruction(Words)
def row_terms(
    builder: ir.IRBuilder, terms: ir.Value, rounded: ir.Value, centre: ir.Value, x: Memory
) -> ir.Value:
    """Adds a vector of activations to their part of the `opening`."""
    whole = builder.fptosi(rounded, WORDS)
    factors = spread(builder, builder.trunc(centre, WORD))
    if _in_shorts(x):  # the last four of each eight are summed in the upper short
        factors = builder.shl(factors, WORDS([lane % 8 // 4 * 16 for lane in range(LANES)]))
    if _winograd(x):
        partners = (LANES if lane % 2 else lane + 1 for lane in range(LANES))
        factors = builder.add(factors, shuffle(builder, whole, WORDS(None), partners))
    return builder.add(terms, builder.mul(whole, factors))


@instruction(types.int32)
def row_opening(builder: ir.IRBuilder, terms: ir.Value, x: Memory) -> ir.Value:
    word = builder.neg(call(builder, f"llvm.vector.reduce.add.v{LANES}i32", WORD, terms))
    if _in_shorts(x):  # a negative lower short has borrowed from the upper
        word = builder.add(word, builder.shl(builder.and_(word, WORD(0x8000)), WORD(1)))
    return word


@instruction(types.void)
def store_rounded(builder: ir.IRBuilder, x: Memory, at: ir.Value, rounded: ir.Value) -> None:
    """In the order that `dot` reads: those that meet a word's even codes, and then the odd."""
    kind = ir.VectorType(ir.IntType(x.dtype.bitwidth), LANES)
    narrow, codes = builder.trunc(builder.fptosi(rounded, WORDS), kind), 64 // x.dtype.bitwidth
    order = sorted(range(LANES), key=lambda lane: (lane // codes, lane % 2))
    builder.store(shuffle(builder, narrow, narrow, order), x.at(builder, at, kind), align=1)
