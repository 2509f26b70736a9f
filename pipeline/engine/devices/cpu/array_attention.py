"""Attention over plain arrays, under any mask. Keys become panels as they are read."""

import numpy as np

from pipeline.engine.devices.cpu.attention import (
    QUERIES,
    UNSEEN,
    clear,
    copy,
    score,
    score_room,
    softmax,
    weigh,
)
from pipeline.engine.devices.cpu.jit import Pointer, inline, kernel, pointer, routine
from pipeline.engine.devices.cpu.simd import (
    LANES,
    LOG2_E,
    TILE,
    stack_floats,
    transpose,
)
from pipeline.engine.devices.cpu.threads import claim, parallel, size
from pipeline.engine.kv.page_table import PAGE

_Strided = tuple[np.ndarray, tuple[int, int, int]]  # the first element, and three axes' strides


@kernel
def attend_arrays(
    team: np.ndarray, queries: np.ndarray, scale: float, sinks: np.ndarray, keys: _Strided,
    values: _Strided, visible: _Strided, bias: _Strided, kv_heads: int, length: int,
    out: np.ndarray,
) -> None:  # fmt: skip
    """Arrays are (rows, heads, tokens, size), and both masks (rows, heads, tokens, length)."""
    group = queries.shape[1] // kv_heads
    most = min(QUERIES, queries.shape[2] * group)
    scores = np.empty((size(team), most, score_room(length)), np.float32)
    parallel(
        team,
        _attend_arrays,
        (team, queries, scale, sinks, keys, values, visible, bias, kv_heads, length, scores, out),
    )


@routine
def _attend_arrays(
    thread: int, team: np.ndarray, queries: np.ndarray, scale: float, sinks: np.ndarray,
    keys: _Strided, values: _Strided, visible: _Strided, bias: _Strided, kv_heads: int,
    length: int, scratches: np.ndarray, out: np.ndarray,
) -> None:  # fmt: skip
    (batch, heads, tokens, depth), width = queries.shape, out.shape[3]
    group, (_, most, room) = heads // kv_heads, scratches.shape
    scores = pointer(scratches, thread * most * room + LANES)
    q, sums, totals = stack_floats(most * depth), stack_floats(most * width), stack_floats(most)
    panel, tail = stack_floats(LANES * depth), stack_floats(LANES * depth)
    tasks, key_step, value_step = -(-tokens * group // most), keys[1][2], values[1][2]
    pace = np.int64(LANES)
    while True:
        index, first = divmod(claim(team), tasks)
        sequence, head = divmod(index, kv_heads)
        if sequence >= batch:
            return
        first, low, high = first * most, length, 0
        count = min(most, tokens * group - first)
        for row in range(count):
            token, own = (first + row) // group, head * group + (first + row) % group
            at = (sequence * heads + own) * tokens + token
            copy(pointer(queries, at * depth), scale * LOG2_E, pointer(q, row * depth), depth)
            low, high = _extent(_row(visible, sequence, own, token), length, low, high)
        clear(sums, 0, count * width)

        for cell in range(low, high, LANES):
            source, step = _row(keys, sequence, head, cell), key_step
            if cell + LANES > length:  # nothing may be read past the last key
                for r in range(length - cell):
                    copy(pointer(source, r * step), 1.0, pointer(tail, r * depth), depth)
                source, step = tail, depth
            for i in range(0, depth, 4):
                transpose(pointer(source, i), step, pointer(panel, i * LANES))
            ahead = _row(keys, sequence, head, cell + 2 * LANES)
            for row in range(0, count, TILE):
                query, to = pointer(q, row * depth), pointer(scores, row * room + cell)
                seen = min(LANES, high - cell)
                score(min(TILE, count - row), query, depth, panel, seen, to, room, ahead, pace)

        for row in range(count):
            token, own = (first + row) // group, head * group + (first + row) % group
            shown, added = _row(visible, sequence, own, token), _row(bias, sequence, own, token)
            own_scores = pointer(scores, row * room)
            for cell in range(low, high):
                biased = own_scores[cell] + added[cell] * np.float32(LOG2_E)
                own_scores[cell] = biased if shown[cell] else UNSEEN
            totals[row] = softmax(own_scores, low, high, sinks[own])

        for cell in range(low, high, PAGE):
            page, seen = _row(values, sequence, head, cell), min(PAGE, high - cell)
            ahead = _row(values, sequence, head, cell + PAGE)
            for row in range(0, count, TILE):
                rows, part = min(TILE, count - row), pointer(scores, row * room + cell)
                to = pointer(sums, row * width)
                weigh(rows, part, room, page, value_step, seen, to, width, ahead, pace)

        for row in range(count):
            token, own = (first + row) // group, head * group + (first + row) % group
            at = ((sequence * heads + own) * tokens + token) * width
            copy(pointer(sums, row * width), 1 / totals[row], pointer(out, at), width)


@inline
def _row(array: _Strided, a: int, b: int, c: int) -> Pointer:
    start, strides = array
    return pointer(start, a * strides[0] + b * strides[1] + c * strides[2])


@routine
def _extent(visible: Pointer, length: int, low: int, high: int) -> tuple[int, int]:
    """Widens a range to cover what one more query sees."""
    start, end = 0, length
    while start < low and not visible[start]:
        start += 1
    while end > high and not visible[end - 1]:
        end -= 1
    return start, end
