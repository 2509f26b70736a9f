"""Matrix products against weights that stay quantized.

A panel holds MLX's own words of codes, then each group's scale, and then its bias unless the codes
are floats. A task unpacks a few groups at a time, which stay in cache while all its rows use them.

`multiply_exactly` unpacks to float32. `multiply` rounds each group of a row's activations to
integers, by that group's own scale, so that no row depends on another.
"""

import numpy as np

from pipeline.engine.devices.cpu import dots
from pipeline.engine.devices.cpu.codes import (
    E2M1_CENTRE,
    as_floats,
    e2m1_bytes,
    field,
    funnel,
    minifloats,
)
from pipeline.engine.devices.cpu.jit import Pointer, inline, kernel, pointer, prefetch, routine
from pipeline.engine.devices.cpu.matmul import task, tile
from pipeline.engine.devices.cpu.simd import (
    LANES,
    TILE,
    Vector,
    absolute,
    as_words,
    fma,
    lane_max,
    lane_sum,
    load,
    load_words,
    maximum,
    rint,
    splat,
    stack_floats,
    store,
    word_registers,
    zero_words,
)
from pipeline.engine.devices.cpu.threads import claim, claim_range, parallel

_CHUNK = 768  # inputs that are unpacked at once: a multiple of every group size
_LONGEST_GROUP = 64  # of activations. More 4-bit products would overflow AVX2's shorts
_HEIGHT = 4  # rows whose sums fit in the registers, beside a word of codes
_LINE = 16  # words in a cache line
_GROUPS_A_TASK = 64


@kernel
def multiply_exactly(
    team: np.ndarray, x: np.ndarray, blocks: np.ndarray, panels: np.ndarray, out: np.ndarray,
    bits: int, group: int, affine: bool,
) -> None:  # fmt: skip
    parallel(team, _multiply_exactly, (team, x, blocks, panels, out, bits, group, affine))


@routine
def _multiply_exactly(
    _: int, team: np.ndarray, x: np.ndarray, blocks: np.ndarray, panels: np.ndarray,
    out: np.ndarray, bits: int, group: int, affine: bool,
) -> None:  # fmt: skip
    depth, width = x.shape[1], out.shape[1]
    weights = stack_floats(_CHUNK * LANES)
    while True:
        first, last, column, panel = task(claim(team), blocks, panels)
        if not last:
            return
        for start in range(0, depth, _CHUNK):
            count = min(_CHUNK, depth - start)
            _dequantize(panel, start, count, depth, bits, group, affine, weights)
            for row in range(first, last, TILE):
                inputs, to = pointer(x, row * depth + start), pointer(out, row * width + column)
                rows, add = min(TILE, last - row), start > 0
                tile(rows, inputs, depth, weights, LANES, count, to, width, add, to, 0)


@routine
def _dequantize(
    panel: Pointer, start: int, count: int, depth: int, bits: int, group: int, affine: bool,
    weights: Pointer,
) -> None:  # fmt: skip
    for at in range(start, start + count, group):
        scale, bias = _scale_and_bias(panel, at // group, depth, bits, group, affine)
        for k in range(at, at + group):
            word = pointer(panel, (k * bits >> 5) * LANES)
            code = funnel(load_words(word, LANES), load_words(word, 0), k * bits)
            code = field(code, 0, (1 << bits) - 1)
            value = as_floats(code) if affine else minifloats(code, bits)
            store(weights, (k - start) * LANES, fma(value, scale, bias))


@kernel
def look_up(
    panels: np.ndarray, rows: np.ndarray, out: np.ndarray, bits: int, group: int, affine: bool
) -> None:
    """Some rows of the first matrix. Each is one lane of a panel."""
    depth, weights = out.shape[1], stack_floats(_CHUNK * LANES)
    for index in range(len(rows)):
        panel = pointer(panels, rows[index] // LANES * panels.shape[2] * LANES)
        for start in range(0, depth, _CHUNK):
            count = min(_CHUNK, depth - start)
            _dequantize(panel, start, count, depth, bits, group, affine, weights)
            for k in range(count):
                out[index, start + k] = weights[k * LANES + rows[index] % LANES]


@inline
def _scale_and_bias(
    panel: Pointer, index: int, depth: int, bits: int, group: int, affine: bool
) -> tuple[Vector, Vector]:
    at = (depth * bits // 32 + index) * LANES
    return load(panel, at), load(panel, at + depth // group * LANES) if affine else splat(0.0)


@kernel
def multiply(
    team: np.ndarray, x: np.ndarray, blocks: np.ndarray, panels: np.ndarray, out: np.ndarray,
    like: np.ndarray, group: int, affine: bool,
) -> None:  # fmt: skip
    """`like` has the type that activations are rounded to: bytes for 4 bits, shorts for 8."""
    rows, depth = x.shape
    size = min(group, _LONGEST_GROUP)
    # Codes count from their middle, which keeps the sums small.
    centre = (8 if like.itemsize == 1 else 128) if affine else E2M1_CENTRE
    rounded = np.empty(rows * depth, like.dtype)
    factors = np.empty(rows * depth // size * 3, np.float32)
    parallel(team, _round, (team, x, rounded, factors, size, centre))
    parallel(
        team, _multiply, (team, rounded, factors, depth, blocks, panels, out, group, centre, affine)
    )


@routine
def _round(
    _: int, team: np.ndarray, x: np.ndarray, rounded: np.ndarray, factors: np.ndarray,
    size: int, centre: int,
) -> None:  # fmt: skip
    """Each group gets three factors: its scale, its sum, and what its dot products start from."""
    largest = np.float32(dots.LARGEST_BYTE if rounded.itemsize == 1 else dots.LARGEST_SHORT)
    while True:
        first, last = claim_range(team, x.size // size, _GROUPS_A_TASK)
        if first >= last:
            return
        for index in range(first, last):
            values, highest = pointer(x, index * size), splat(1e-30)
            for at in range(0, size, LANES):
                highest = maximum(absolute(load(values, at)), highest)
            scale, sums, terms = lane_max(highest) / largest, splat(0.0), zero_words()
            inverse = splat(np.float32(1) / scale)
            for at in range(0, size, LANES):
                whole = rint(load(values, at) * inverse)
                dots.store_rounded(rounded, index * size + at, whole)
                sums, terms = sums + whole, dots.row_terms(terms, whole, centre, rounded)
            own = pointer(factors, 3 * index)
            own[0], own[1] = scale, scale * lane_sum(sums)
            as_words(own)[2] = dots.row_opening(terms, rounded)


@routine
def _multiply(
    _: int, team: np.ndarray, rounded: np.ndarray, factors: np.ndarray, depth: int,
    blocks: np.ndarray, panels: np.ndarray, out: np.ndarray, group: int, centre: int, affine: bool,
) -> None:  # fmt: skip
    bits, width, size = 4 * rounded.itemsize, out.shape[1], min(group, _LONGEST_GROUP)
    groups, words = depth // size, size * bits // 32
    unpacked = stack_floats(_CHUNK // size * (2 * words + 3) * LANES)
    first, last, column, panel = task(claim(team), blocks, panels)
    while last:
        following = task(claim(team), blocks, panels)
        ahead, tiles = following[3], -((first - last) // _HEIGHT)
        pace = -(-panels.shape[2] * LANES // _LINE // (groups * tiles))
        for start in range(0, groups, _CHUNK // size):
            count = min(_CHUNK // size, groups - start)
            _unpack(panel, start, count, depth, group, centre, affine, rounded, unpacked)
            row = first
            while row < last:
                x = pointer(rounded, row * depth + start * size)
                own = pointer(factors, 3 * (row * groups + start))
                given = (
                    x, depth, own, 3 * groups, unpacked, count, words, 32 // bits,
                    pointer(out, row * width + column), width, start > 0, ahead, pace,
                )  # fmt: skip
                row += _tile(_HEIGHT, *given) if last - row >= _HEIGHT else _tile(1, *given)
                ahead = pointer(ahead, count * pace * _LINE)
        first, last, column, panel = following


@inline
def _unpack(
    panel: Pointer, start: int, count: int, depth: int, group: int, centre: int, affine: bool,
    rounded: np.ndarray, to: Pointer,
) -> None:  # fmt: skip
    """For each group: its even and odd codes, its scale, its bias, and its part of the opening."""
    bits, size = 4 * rounded.itemsize, min(group, _LONGEST_GROUP)
    words, mask = size * bits // 32, 0x0F0F0F0F if bits == 4 else 0x00FF00FF
    for index in range(start, start + count):
        terms = zero_words()
        for word in range(index * words, (index + 1) * words):
            codes = load_words(panel, word * LANES)
            even, odd = field(codes, 0, mask), field(codes, bits, mask)
            if not affine:
                even, odd = e2m1_bytes(even), e2m1_bytes(odd)
            store(to, 0, even)
            store(to, LANES, odd)
            terms, to = dots.column_terms(terms, even, odd, rounded), pointer(to, 2 * LANES)
        scale, bias = _scale_and_bias(panel, index * size // group, depth, bits, group, affine)
        store(to, 0, scale)
        store(to, LANES, fma(scale, splat(np.float32(centre * affine)), bias))
        store(to, 2 * LANES, terms)
        to = pointer(to, 3 * LANES)


@inline
def _tile(
    height: int, x: Pointer, depth: int, factors: Pointer, stride: int, unpacked: Pointer,
    groups: int, words: int, step: int, out: Pointer, width: int, add: bool, ahead: Pointer,
    pace: int,
) -> int:  # fmt: skip
    """`height` rows against some unpacked groups. A word of codes takes `step` activations."""
    sums = word_registers()
    for r in range(0 if add else height):
        store(out, r * width, splat(0.0))
    for index in range(groups):
        for line in range(index * pace, (index + 1) * pace):
            prefetch(ahead, line * _LINE)
        ending, own = pointer(unpacked, 2 * words * LANES), pointer(factors, 3 * index)
        for r in range(height):
            sums[r] = dots.opening(as_words(own)[r * stride + 2], load_words(ending, 2 * LANES), x)
        for word in range(words):
            codes = pointer(unpacked, 2 * word * LANES)
            even, odd = load_words(codes, 0), load_words(codes, LANES)
            sums[0] = dots.dot(sums[0], even, odd, x, word * step)
            if height > 1:  # written out, since LLVM would not unroll this much for ARM
                sums[1] = dots.dot(sums[1], even, odd, x, word * step + depth)
                sums[2] = dots.dot(sums[2], even, odd, x, word * step + 2 * depth)
                sums[3] = dots.dot(sums[3], even, odd, x, word * step + 3 * depth)
        scale, bias = load(ending, 0), load(ending, LANES)
        for r in range(height):
            result = fma(splat(own[r * stride + 1]), bias, load(out, r * width))
            both = scale * splat(own[r * stride])
            store(out, r * width, fma(dots.total(sums[r], x), both, result))
        x, unpacked = pointer(x, words * step), pointer(ending, 3 * LANES)
    return height
