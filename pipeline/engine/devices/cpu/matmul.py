"""Matrix products against weights that were packed once.

A BLAS repacks its weights at every call, which costs a third of a decode step, and reads them as
float32. Here 16-bit weights are widened in registers, so small batches read half as much.

The work is cut into tasks: a block of rows against one panel of LANES outputs. Each output is
summed in one order, so a row's result does not depend on the others.
"""

from functools import lru_cache

import numpy as np

from pipeline.engine.devices.cpu.jit import Pointer, inline, kernel, pointer, prefetch, routine
from pipeline.engine.devices.cpu.simd import (
    BFLOAT16,
    BFLOAT16_ORDER,
    LANES,
    TILE,
    aligned,
    float_registers,
    fma,
    load,
    splat,
    store,
)
from pipeline.engine.devices.cpu.threads import claim, parallel

_BLOCK_BYTES = 256 * 1024  # of input, which stays in the second-level cache


def pack(*parts: np.ndarray) -> np.ndarray:
    """Turn (experts, outputs, inputs) into (experts, panels, inputs, LANES), end to end."""
    experts, outputs, _ = parts[0].shape
    depths = np.cumsum([0, *(part.shape[2] for part in parts)])
    panels = aligned((experts, -(-outputs // LANES), depths[-1], LANES), parts[0].dtype.type)
    for part, start, end in zip(parts, depths, depths[1:], strict=False):
        if spare := -outputs % LANES:
            part = np.pad(part, ((0, 0), (0, spare), (0, 0)))
        # This puts bfloat16's lanes in BFLOAT16_ORDER, and leaves the others' as they are.
        lanes = (2, LANES // 8, 4) if panels.dtype == BFLOAT16 else (1, 1, LANES)
        source = part.reshape(experts, -1, *lanes, end - start).transpose(0, 1, 5, 3, 2, 4)
        panels.reshape(*panels.shape[:3], *source.shape[3:])[:, :, start:end] = source
    return panels


def unpack(panels: np.ndarray, outputs: np.ndarray) -> np.ndarray:
    """Some rows of the first matrix that `pack` was given."""
    panel, lane = np.divmod(outputs, LANES)
    if panels.dtype == BFLOAT16:
        lane = np.take(BFLOAT16_ORDER, lane)
    return panels[0, panel, :, lane]


@lru_cache(maxsize=64)  # every layer of a pass asks for the same
def blocks(counts: tuple[int, ...], row_bytes: int) -> np.ndarray:
    """Rows of: first row, end row, expert. `counts` is how many rows each expert has, in order."""
    height = max(_BLOCK_BYTES // (row_bytes * TILE), 8) * TILE
    found, start = [], 0
    for expert, count in enumerate(counts):
        end = start + count
        found += [(first, min(first + height, end), expert) for first in range(start, end, height)]
        start = end
    return np.array(found, np.int64).reshape(-1, 3)


@inline
def task(number: int, blocks: np.ndarray, panels: np.ndarray) -> tuple[int, int, int, Pointer]:
    """Its first row, its end row, its first output and its panel. Past the last, no rows."""
    _, count, depth, _ = panels.shape
    index, panel = divmod(number, count)
    if index >= len(blocks):
        return 0, 0, 0, pointer(panels, 0)
    block = pointer(blocks, 3 * index)
    weights = pointer(panels, (block[2] * count + panel) * depth * LANES)
    return block[0], block[1], panel * LANES, weights


@inline
def tile(
    rows: int, x: Pointer, stride: int, w: Pointer, step: int, depth: int,
    out: Pointer, width: int, add: bool, ahead: Pointer, pace: int,
) -> None:  # fmt: skip
    """Multiply up to TILE rows of `x` by LANES columns of `w`, adding to `out` if `add`.

    Each matrix comes with the distance between its rows. Meanwhile `ahead` is fetched into cache,
    `pace` elements at a time.
    """
    if rows > TILE // 2:
        _tile(TILE, rows, x, stride, w, step, depth, out, width, add, ahead, pace)
    else:
        _tile(3, rows, x, stride, w, step, depth, out, width, add, ahead, pace)


@inline
def _tile(
    height: int, rows: int, x: Pointer, stride: int, w: Pointer, step: int, depth: int,
    out: Pointer, width: int, add: bool, ahead: Pointer, pace: int,
) -> None:  # fmt: skip
    # numba compiles this once for each height. Spare registers repeat the last row.
    sums = float_registers()
    for r in range(height):
        sums[r] = load(out, min(r, rows - 1) * width) if add else splat(0.0)
    for k in range(depth):
        prefetch(ahead, k * pace)
        column = load(w, k * step)
        for r in range(height):
            sums[r] = fma(splat(x[min(r, rows - 1) * stride + k]), column, sums[r])
    for r in range(height):
        store(out, min(r, rows - 1) * width, sums[r])


@kernel
def multiply(
    team: np.ndarray, x: np.ndarray, blocks: np.ndarray, panels: np.ndarray, out: np.ndarray
) -> None:
    """out = x @ weight.T, for an `out` as wide as the panels."""
    parallel(team, _multiply, (team, x, blocks, panels, out))


@routine
def _multiply(
    _: int, team: np.ndarray, x: np.ndarray, blocks: np.ndarray, panels: np.ndarray, out: np.ndarray
) -> None:
    depth, width = x.shape[1], out.shape[1]
    first, last, column, panel = task(claim(team), blocks, panels)
    while last:
        # A panel's tiles share the fetching of the next, so that memory is read evenly.
        following = task(claim(team), blocks, panels)
        pace = -(-LANES // -((first - last) // TILE))
        for row in range(first, last, TILE):
            rows, to = min(TILE, last - row), pointer(out, row * width + column)
            for r in range(rows):
                prefetch(to, r * width)
            ahead = pointer(following[3], (row - first) // TILE * pace * depth)
            inputs = pointer(x, row * depth)
            tile(rows, inputs, depth, panel, LANES, depth, to, width, False, ahead, pace)
        first, last, column, panel = following
