"""Instructions that take quantized codes out of their words, and give them their values."""

from llvmlite import ir

from pipeline.engine.devices.cpu.jit import call, instruction
from pipeline.engine.devices.cpu.simd import (
    BYTES,
    FLOATS,
    LANES,
    WORD,
    WORDS,
    Floats,
    Words,
    constant,
    spread,
)

E2M1_CENTRE = 12  # its largest value, in halves


def _each(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    return spread(builder, builder.trunc(value, WORD))


def _beyond(builder: ir.IRBuilder, a: ir.Value, floor: int) -> ir.Value:
    """max(a - floor, 0)"""
    name = f"llvm.usub.sat.v{a.type.count}{a.type.element}"
    return call(builder, name, a.type, a, constant(a.type, floor))


def _signed(builder: ir.IRBuilder, value: ir.Value, code: ir.Value, unsigned: ir.Value) -> ir.Value:
    return builder.select(builder.icmp_unsigned("==", code, unsigned), value, builder.neg(value))


@instruction(Words)
def field(builder: ir.IRBuilder, words: ir.Value, shift: ir.Value, mask: ir.Value) -> ir.Value:
    """words >> shift & mask"""
    return builder.and_(builder.lshr(words, _each(builder, shift)), _each(builder, mask))


@instruction(Words)
def funnel(builder: ir.IRBuilder, high: ir.Value, low: ir.Value, shift: ir.Value) -> ir.Value:
    """The 32 bits that start `shift` bits into `low`, and run on into `high`."""
    return call(builder, f"llvm.fshr.v{LANES}i32", WORDS, high, low, _each(builder, shift))


@instruction(Floats)
def as_floats(builder: ir.IRBuilder, codes: ir.Value) -> ir.Value:
    return builder.sitofp(codes, FLOATS)


@instruction(Floats)
def minifloats(builder: ir.IRBuilder, codes: ir.Value, bits: ir.Value) -> ir.Value:
    """E2M1 or E4M3 codes, as multiples of their least value."""
    one = constant(WORDS, 1)
    sign = builder.sub(_each(builder, bits), one)
    unsigned = builder.and_(codes, builder.sub(builder.shl(one, sign), one))
    mantissa = builder.lshr(sign, one)  # its bits
    exponent = _beyond(builder, builder.lshr(unsigned, mantissa), 1)
    value = builder.shl(builder.sub(unsigned, builder.shl(exponent, mantissa)), exponent)
    return builder.sitofp(_signed(builder, value, codes, unsigned), FLOATS)


@instruction(Words)
def e2m1_bytes(builder: ir.IRBuilder, words: ir.Value) -> ir.Value:
    """The same for a code in each byte, plus E2M1_CENTRE so that none is negative."""
    codes = builder.bitcast(words, BYTES)
    value = unsigned = builder.and_(codes, constant(BYTES, 7))
    for knee in 4, 6, 6:  # 0, 1, 2, 3, 4, 6, 8, 12
        value = builder.add(value, _beyond(builder, unsigned, knee))
    value = builder.add(_signed(builder, value, codes, unsigned), constant(BYTES, E2M1_CENTRE))
    return builder.bitcast(value, WORDS)
