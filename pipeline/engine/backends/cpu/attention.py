"""Attention over pages, and over plain arrays. A task is some tokens against one KV head.

All of a query's scores are stored by position before any is weighed, and values are added in
order. So the result is the same, to the bit, however a sequence is cut into pages and passes.
Rounding the next layer's inputs would turn any last-bit difference into another text.
"""

from functools import cache

import numpy as np

from pipeline.engine.backends.cpu.jit import Pointer, inline, kernel, pointer, routine
from pipeline.engine.backends.cpu.matmul import tile
from pipeline.engine.backends.cpu.simd import (
    LANES,
    LOG2_E,
    TILE,
    as_words,
    exp2,
    lane_max,
    lane_sum,
    load,
    maximum,
    splat,
    stack_floats,
    store,
    transpose,
)
from pipeline.engine.backends.cpu.threads import claim, parallel, size
from pipeline.engine.kv.attention import HIDDEN
from pipeline.engine.kv.paging import PAGE

_QUERIES = 48  # in a task. They share each key that it reads, and their scores stay in cache
_UNSEEN = np.float32(-np.inf)

_Strided = tuple[np.ndarray, tuple[int, int, int]]  # the first element, and three axes' strides


@cache
def no_sinks(heads: int) -> np.ndarray:
    return np.full(heads, HIDDEN, np.float32)


@kernel
def attend_pages(
    team: np.ndarray, queries: np.ndarray, scale: float, sinks: np.ndarray, keys: np.ndarray,
    values: np.ndarray, reads: np.ndarray, horizons: np.ndarray, window: int, out: np.ndarray,
) -> None:  # fmt: skip
    """Queries are (tokens, heads, size). The rest is as `HostPages` and `PagePlan` have it."""
    group, length = queries.shape[1] // keys.shape[1], 0
    for horizon in horizons:
        length = max(length, horizon)
    span = max(min(_QUERIES // group, -(-len(queries) // (2 * size(team)))), 1)
    scores = np.empty((size(team), span * group, _room(length)), np.float32)
    parallel(
        team,
        _attend_pages,
        (team, queries, scale, sinks, keys, values, reads, horizons, window, scores, out),
    )


@routine
def _attend_pages(
    thread: int, team: np.ndarray, queries: np.ndarray, scale: float, sinks: np.ndarray,
    keys: np.ndarray, values: np.ndarray, reads: np.ndarray, horizons: np.ndarray, window: int,
    rooms: np.ndarray, out: np.ndarray,
) -> None:  # fmt: skip
    (tokens, heads, depth), (_, kv_heads, _, width) = queries.shape, values.shape
    group, (_, most, room) = heads // kv_heads, rooms.shape
    scores, limits = pointer(rooms, thread * most * room + LANES), as_words(stack_floats(most))
    q, sums, totals = stack_floats(most * depth), stack_floats(most * width), stack_floats(most)
    while True:
        index, head = divmod(claim(team), kv_heads)
        first = index * (most // group)
        last = min(first + most // group, tokens)
        if first >= last:
            return
        count = (last - first) * group
        for row in range(count):
            token, own = first + row // group, head * group + row % group
            query, limits[row] = pointer(queries, (token * heads + own) * depth), horizons[token]
            _copy(query, scale * LOG2_E, pointer(q, row * depth), depth)
        _clear(sums, 0, count * width)

        for weighing in range(2):  # first through the keys, and then through the values
            source, extent = (pointer(values, 0), width) if weighing else (pointer(keys, 0), depth)
            index = _next_read(reads, 0, first, last)
            while index < len(reads):
                read, index = pointer(reads, 5 * index), _next_read(reads, index + 1, first, last)
                following = pointer(reads, 5 * index) if index < len(reads) else read
                page = pointer(source, (read[0] * kv_heads + head) * PAGE * extent)
                ahead = pointer(source, (following[0] * kv_heads + head) * PAGE * extent)
                filled, position, end = read[1], read[2], (min(read[4], last) - first) * group
                for row in range((max(read[3], first) - first) * group, end, TILE):
                    rows, seen = min(TILE, end - row), 0
                    for r in range(row, row + rows):
                        if limits[r] - window < position + filled:
                            seen = max(seen, min(filled, limits[r] - position))
                    part = pointer(scores, row * room + position)
                    # A short page must fetch a long one at twice the pace.
                    pace = LANES if following[1] <= seen else 2 * LANES
                    if not weighing:
                        query = pointer(q, row * depth)
                        _score(rows, query, depth, page, seen, part, room, ahead, pace)
                        continue
                    for r in range(rows):
                        visible, weights = limits[row + r] - position, pointer(part, r * room)
                        _clear(weights, 0, min(visible - window, seen))
                        _clear(weights, max(visible, 0), seen)
                    to = pointer(sums, row * width)
                    _weigh(rows, part, room, page, width, seen, to, width, ahead, pace)
            for row in range(0 if weighing else count):
                low, sink = max(limits[row] - window, 0), sinks[head * group + row % group]
                totals[row] = _softmax(
                    pointer(scores, row * room), low, np.int64(limits[row]), sink
                )

        for row in range(count):
            at = ((first + row // group) * heads + head * group + row % group) * out.shape[2]
            _copy(pointer(sums, row * width), 1 / totals[row], pointer(out, at), out.shape[2])


@routine
def _next_read(reads: np.ndarray, index: int, first: int, last: int) -> int:
    """The first from `index` on that any of these tokens takes part in."""
    while index < len(reads) and not (reads[index, 3] < last and reads[index, 4] > first):
        index += 1
    return index


@kernel
def attend_arrays(
    team: np.ndarray, queries: np.ndarray, scale: float, sinks: np.ndarray, keys: _Strided,
    values: _Strided, visible: _Strided, bias: _Strided, kv_heads: int, length: int,
    out: np.ndarray,
) -> None:  # fmt: skip
    """Arrays are (rows, heads, tokens, size), and both masks (rows, heads, tokens, length)."""
    group = queries.shape[1] // kv_heads
    most = min(_QUERIES, queries.shape[2] * group)
    scores = np.empty((size(team), most, _room(length)), np.float32)
    parallel(
        team,
        _attend_arrays,
        (team, queries, scale, sinks, keys, values, visible, bias, kv_heads, length, scores, out),
    )


@routine
def _attend_arrays(
    thread: int, team: np.ndarray, queries: np.ndarray, scale: float, sinks: np.ndarray,
    keys: _Strided, values: _Strided, visible: _Strided, bias: _Strided, kv_heads: int,
    length: int, rooms: np.ndarray, out: np.ndarray,
) -> None:  # fmt: skip
    (batch, heads, tokens, depth), width = queries.shape, out.shape[3]
    group, (_, most, room) = heads // kv_heads, rooms.shape
    scores = pointer(rooms, thread * most * room + LANES)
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
            _copy(pointer(queries, at * depth), scale * LOG2_E, pointer(q, row * depth), depth)
            low, high = _extent(_row(visible, sequence, own, token), length, low, high)
        _clear(sums, 0, count * width)

        for cell in range(low, high, LANES):
            source, step = _row(keys, sequence, head, cell), key_step
            if cell + LANES > length:  # nothing may be read past the last key
                for r in range(length - cell):
                    _copy(pointer(source, r * step), 1.0, pointer(tail, r * depth), depth)
                source, step = tail, depth
            for i in range(0, depth, 4):
                transpose(pointer(source, i), step, pointer(panel, i * LANES))
            ahead = _row(keys, sequence, head, cell + 2 * LANES)
            for row in range(0, count, TILE):
                query, to = pointer(q, row * depth), pointer(scores, row * room + cell)
                seen = min(LANES, high - cell)
                _score(min(TILE, count - row), query, depth, panel, seen, to, room, ahead, pace)

        for row in range(count):
            token, own = (first + row) // group, head * group + (first + row) % group
            shown, added = _row(visible, sequence, own, token), _row(bias, sequence, own, token)
            own_scores = pointer(scores, row * room)
            for cell in range(low, high):
                score = own_scores[cell] + added[cell] * np.float32(LOG2_E)
                own_scores[cell] = score if shown[cell] else _UNSEEN
            totals[row] = _softmax(own_scores, low, high, sinks[own])

        for cell in range(low, high, PAGE):
            page, seen = _row(values, sequence, head, cell), min(PAGE, high - cell)
            ahead = _row(values, sequence, head, cell + PAGE)
            for row in range(0, count, TILE):
                rows, part = min(TILE, count - row), pointer(scores, row * room + cell)
                to = pointer(sums, row * width)
                _weigh(rows, part, room, page, value_step, seen, to, width, ahead, pace)

        for row in range(count):
            token, own = (first + row) // group, head * group + (first + row) % group
            at = ((sequence * heads + own) * tokens + token) * width
            _copy(pointer(sums, row * width), 1 / totals[row], pointer(out, at), width)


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


@routine
def _room(length: int) -> int:
    """For one query's scores, with margins. Rows of an even size would fight for cache."""
    return (length // LANES + 4 | 1) * LANES


@routine
def _copy(source: Pointer, factor: float, target: Pointer, count: int) -> None:
    for i in range(count):
        target[i] = source[i] * np.float32(factor)


@inline
def _clear(memory: Pointer, start: int, end: int) -> None:
    for i in range(start, end):
        memory[i] = 0


@routine
def _score(
    rows: int, q: Pointer, depth: int, keys: Pointer, cells: int, scores: Pointer, room: int,
    ahead: Pointer, pace: int,
) -> None:  # fmt: skip
    """Keys lie in panels of (depth, LANES). A panel's spare cells get scores too."""
    for cell in range(0, cells, LANES):
        panel, to = pointer(keys, cell * depth), pointer(scores, cell)
        tile(rows, q, depth, panel, LANES, depth, to, room, False, ahead, pace)
        ahead = pointer(ahead, depth * pace)


@routine
def _softmax(scores: Pointer, low: int, high: int, sink: float) -> np.float32:
    """Turns a range of scores, in base 2, into weights. Returns what to divide them by."""
    store(scores, low - LANES, splat(_UNSEEN))
    store(scores, high, splat(_UNSEEN))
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
def _weigh(
    rows: int, weights: Pointer, room: int, values: Pointer, step: int, cells: int, sums: Pointer,
    width: int, ahead: Pointer, pace: int,
) -> None:  # fmt: skip
    for i in range(0, width, LANES):
        columns, to = pointer(values, i), pointer(sums, i)
        tile(rows, weights, room, columns, step, cells, to, width, True, ahead, pace)
        ahead = pointer(ahead, cells * pace)
