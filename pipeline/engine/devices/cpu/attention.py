"""The steps of attention, for a task of some queries against one KV head.

All of a query's scores are stored by position before any is weighed, and values are added in
order. So the result is the same, to the bit, however a sequence is cut into pages and passes.
Rounding the next layer's inputs would turn any last-bit difference into another text.
"""

from functools import cache

import numpy as np

from pipeline.engine.devices.cpu.jit import Pointer, inline, pointer, routine
from pipeline.engine.devices.cpu.matmul import tile
from pipeline.engine.devices.cpu.simd import (
    LANES,
    LOG2_E,
    exp2,
    lane_max,
    lane_sum,
    load,
    maximum,
    splat,
    store,
)
from pipeline.engine.kv.attention import HIDDEN

QUERIES = 48  # in a task. They share each key that it reads, and their scores stay in cache
UNSEEN = np.float32(-np.inf)


@cache
def no_sinks(heads: int) -> np.ndarray:
    return np.full(heads, HIDDEN, np.float32)


@routine
def score_room(length: int) -> int:
    """For one query's scores, with margins. Rows of an even size would fight for cache."""
    return (length // LANES + 4 | 1) * LANES


@routine
def copy(source: Pointer, factor: float, target: Pointer, count: int) -> None:
    for i in range(count):
        target[i] = source[i] * np.float32(factor)


@inline
def clear(memory: Pointer, start: int, end: int) -> None:
    for i in range(start, end):
        memory[i] = 0


@routine
def score(
    rows: int, q: Pointer, depth: int, keys: Pointer, cells: int, scores: Pointer, room: int,
    ahead: Pointer, pace: int,
) -> None:  # fmt: skip
    """Keys lie in panels of (depth, LANES). A panel's spare cells get scores too."""
    for cell in range(0, cells, LANES):
        panel, to = pointer(keys, cell * depth), pointer(scores, cell)
        tile(rows, q, depth, panel, LANES, depth, to, room, False, ahead, pace)
        ahead = pointer(ahead, depth * pace)


@routine
def softmax(scores: Pointer, low: int, high: int, sink: float) -> np.float32:
    """Turns a range of scores, in base 2, into weights. Returns what to divide them by."""
    store(scores, low - LANES, splat(UNSEEN))
    store(scores, high, splat(UNSEEN))
    highest = floor = splat(sink * LOG2_E)
    start = low // LANES * LANES  # so that a position is always summed in the same lane
    for cell in range(start, high, LANES):
        highest = maximum(highest, load(scores, cell))
    top, total = splat(lane_max(highest)), splat(0.0)
    for cell in range(start, high, LANES):
        weights = exp2(load(scores, cell) - top)
        store(scores, cell, weights)
        total = total + weights
    return lane_sum(total) + lane_max(exp2(floor - top))


@routine
def weigh(
    rows: int, weights: Pointer, room: int, values: Pointer, step: int, cells: int, sums: Pointer,
    width: int, ahead: Pointer, pace: int,
) -> None:  # fmt: skip
    for i in range(0, width, LANES):
        columns, to = pointer(values, i), pointer(sums, i)
        tile(rows, weights, room, columns, step, cells, to, width, True, ahead, pace)
        ahead = pointer(ahead, cells * pace)
