"""Matrix products against weights that were packed once.

A BLAS repacks its weights at every call, which costs a third of a decode step, and reads them as
float32. Here bfloat16 weights are widened in registers, so small batches read half as much.
"""

import math

import numpy as np
from numba import prange

from pipeline.engine.backends.cpu.simd import (
    LANES,
    broadcast,
    claim,
    fma,
    kernel,
    load,
    prefetch,
    splat,
    store,
)

TILE = 6  # rows of the result held in registers: 12 of AVX2's 16
_BLOCK_BYTES = 256 * 1024  # of input, which stays in the second-level cache


def aligned(shape: tuple[int, ...], dtype: type = np.float32) -> np.ndarray:
    """An empty array that starts on a cache line."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.empty(size + 64, np.uint8)
    start = -raw.__array_interface__["data"][0] % 64
    return raw[start : start + size].view(dtype).reshape(shape)


def pack(weight: np.ndarray) -> np.ndarray:
    """Turn (outputs, inputs) into panels of (inputs, LANES). uint16 stands for bfloat16."""
    if spare := -len(weight) % LANES:
        weight = np.pad(weight, ((0, spare), (0, 0)))
    source: np.ndarray
    if weight.dtype == np.uint16:
        source = weight.reshape(-1, 2, LANES // 2, weight.shape[1]).transpose(0, 3, 2, 1)
    else:
        source = weight.reshape(-1, LANES, weight.shape[1]).swapaxes(1, 2)
    panels = aligned(source.shape, source.dtype.type)
    panels[...] = source
    return panels.reshape(len(panels), -1, LANES)


@kernel(forceinline=True, _nrt=False)
def tile(
    x: np.ndarray, at: int, stride: int, w: np.ndarray, start: int, step: int, depth: int,
    out: np.ndarray, to: int, width: int, rows: int, add: bool, ahead: int, pace: int,
) -> None:  # fmt: skip
    """Multiply up to TILE rows of `x` by LANES columns of `w`, adding to `out` if `add`.

    Each array comes with its first offset and the distance between its rows. Meanwhile `w` is
    fetched into cache from `ahead` on, `pace` elements at a time.
    """
    zero = splat(0)
    last = rows - 1
    a = load(out, to) if add else zero
    b = load(out, to + min(1, last) * width) if add else zero
    c = load(out, to + min(2, last) * width) if add else zero
    d = load(out, to + min(3, last) * width) if add else zero
    e = load(out, to + min(4, last) * width) if add else zero
    f = load(out, to + min(5, last) * width) if add else zero
    # Spare registers repeat the last row, so that two loops serve every height.
    xb, xc = at + min(1, last) * stride, at + min(2, last) * stride
    xd, xe, xf = at + min(3, last) * stride, at + min(4, last) * stride, at + last * stride
    if rows > 4:
        for k in range(depth):
            prefetch(w, ahead + k * pace)
            column = load(w, start + k * step)
            a = fma(broadcast(x, at + k), column, a)
            b = fma(broadcast(x, xb + k), column, b)
            c = fma(broadcast(x, xc + k), column, c)
            d = fma(broadcast(x, xd + k), column, d)
            e = fma(broadcast(x, xe + k), column, e)
            f = fma(broadcast(x, xf + k), column, f)
    else:
        for k in range(depth):
            prefetch(w, ahead + k * pace)
            column = load(w, start + k * step)
            a = fma(broadcast(x, at + k), column, a)
            b = fma(broadcast(x, xb + k), column, b)
            c = fma(broadcast(x, xc + k), column, c)
            d = fma(broadcast(x, xd + k), column, d)
    store(out, to, a)
    if rows > 1:
        store(out, to + width, b)
    if rows > 2:
        store(out, to + 2 * width, c)
    if rows > 3:
        store(out, to + 3 * width, d)
    if rows > 4:
        store(out, to + 4 * width, e)
    if rows > 5:
        store(out, to + 5 * width, f)


@kernel(parallel=True)
def multiply(x: np.ndarray, panels: np.ndarray, out: np.ndarray, threads: int) -> None:
    """out = x @ weight.T, for an `out` as wide as the panels."""
    counter = np.empty(1, np.int64)
    counter[0] = 0
    for _ in prange(threads):
        _multiply_panels(x, panels, out, threads, counter)


@kernel(_nrt=False)
def _multiply_panels(
    x: np.ndarray, panels: np.ndarray, out: np.ndarray, threads: int, counter: np.ndarray
) -> None:
    rows, depth = x.shape
    width, size = out.shape[1], depth * LANES
    block = max(_BLOCK_BYTES // (4 * depth * TILE), 8) * TILE
    while True:
        index, panel = divmod(claim(counter), len(panels))
        first, last = index * block, min(index * block + block, rows)
        if first >= rows:
            return
        # A panel's tiles share the fetching of a later one, so that memory is read evenly.
        pace = -(-LANES // -((first - last) // TILE))
        for row in range(first, last, TILE):
            to, height = row * width + panel * LANES, min(TILE, rows - row)
            for r in range(height):
                prefetch(out, to + r * width)
            ahead = (panel + threads) * size + (row - first) // TILE * pace * depth
            tile(
                x, row * depth, depth, panels, panel * size, LANES, depth,
                out, to, width, height, False, ahead, pace,
            )  # fmt: skip
