"""Attention over pages, which several sequences may share."""

import numpy as np

from pipeline.engine.devices.cpu.attention import (
    QUERIES,
    clear,
    copy,
    score,
    score_room,
    softmax,
    weigh,
)
from pipeline.engine.devices.cpu.jit import Pointer, kernel, pointer, routine
from pipeline.engine.devices.cpu.simd import (
    LANES,
    LOG2_E,
    TILE,
    as_words,
    load,
    stack_floats,
    store,
)
from pipeline.engine.devices.cpu.threads import claim, parallel, size
from pipeline.engine.kv.page_table import PAGE


@kernel
def attend_pages(
    team: np.ndarray, queries: np.ndarray, scale: float, sinks: np.ndarray, keys: np.ndarray,
    values: np.ndarray, reads: np.ndarray, context_lengths: np.ndarray, window: int,
    out: np.ndarray,
) -> None:  # fmt: skip
    """Queries are (tokens, heads, size). The rest is as `HostPages` and `PagePlan` have it."""
    group, length = queries.shape[1] // keys.shape[1], 0
    for horizon in context_lengths:
        length = max(length, horizon)
    span = max(min(QUERIES // group, -(-len(queries) // (2 * size(team)))), 1)
    scores = np.empty((size(team), span * group, score_room(length)), np.float32)
    parallel(
        team,
        _attend_pages,
        (team, queries, scale, sinks, keys, values, reads, context_lengths, window, scores, out),
    )


@routine
def _attend_pages(
    thread: int, team: np.ndarray, queries: np.ndarray, scale: float, sinks: np.ndarray,
    keys: np.ndarray, values: np.ndarray, reads: np.ndarray, context_lengths: np.ndarray,
    window: int, scratches: np.ndarray, out: np.ndarray,
) -> None:  # fmt: skip
    (tokens, heads, depth), (_, kv_heads, _, width) = queries.shape, values.shape
    group, (_, most, room) = heads // kv_heads, scratches.shape
    scores, limits = pointer(scratches, thread * most * room + LANES), as_words(stack_floats(most))
    q, sums, totals = stack_floats(most * depth), stack_floats(most * width), stack_floats(most)
    wide = stack_floats(PAGE * max(depth, width))
    while True:
        index, head = divmod(claim(team), kv_heads)
        first = index * (most // group)
        last = min(first + most // group, tokens)
        if first >= last:
            return
        count = (last - first) * group
        for row in range(count):
            token, own = first + row // group, head * group + row % group
            query, limits[row] = (
                pointer(queries, (token * heads + own) * depth),
                context_lengths[token],
            )
            copy(query, scale * LOG2_E, pointer(q, row * depth), depth)
        clear(sums, 0, count * width)

        for weighing in range(2):  # first through the keys, and then through the values
            source, extent = (pointer(values, 0), width) if weighing else (pointer(keys, 0), depth)
            index = _next_read(reads, 0, first, last)
            while index < len(reads):
                read, index = pointer(reads, 5 * index), _next_read(reads, index + 1, first, last)
                following = pointer(reads, 5 * index) if index < len(reads) else read
                page = pointer(source, (read[0] * kv_heads + head) * PAGE * extent)
                ahead = pointer(source, (following[0] * kv_heads + head) * PAGE * extent)
                begin, end = (
                    (max(read[3], first) - first) * group,
                    (min(read[4], last) - first) * group,
                )
                filled, position = 0, np.int64(read[2])
                for row in range(begin, end):
                    filled = max(filled, min(read[1], limits[row] - position))
                # A short page must fetch a long one at twice the pace.
                pace = LANES if following[1] <= filled else 2 * LANES
                given = (
                    weighing, begin, end, filled, position, limits, window,
                    sums if weighing else q, extent, scores, room, ahead, pace,
                )  # fmt: skip
                if end - begin > TILE:  # widening is slow, so many queries share it
                    for at in range(0, (filled + -filled % LANES) * extent, LANES):
                        store(wide, at, load(page, at))
                    _meet(wide, *given)
                else:
                    _meet(page, *given)
            for row in range(0 if weighing else count):
                low, sink = max(limits[row] - window, 0), sinks[head * group + row % group]
                totals[row] = softmax(pointer(scores, row * room), low, np.int64(limits[row]), sink)

        for row in range(count):
            at = ((first + row // group) * heads + head * group + row % group) * out.shape[2]
            copy(pointer(sums, row * width), 1 / totals[row], pointer(out, at), out.shape[2])


@routine
def _meet(
    page: Pointer, weighing: int, begin: int, end: int, filled: int, position: int,
    limits: Pointer, window: int, vectors: Pointer, extent: int, scores: Pointer, room: int,
    ahead: Pointer, pace: int,
) -> None:  # fmt: skip
    """Scores a page of keys with these rows of `vectors`, or adds its weighed values to them."""
    for row in range(begin, end, TILE):
        rows, seen = min(TILE, end - row), 0
        for r in range(row, row + rows):
            if limits[r] - window < position + filled:
                seen = max(seen, min(filled, limits[r] - position))
        part, own = pointer(scores, row * room + position), pointer(vectors, row * extent)
        if not weighing:
            score(rows, own, extent, page, seen, part, room, ahead, pace)
            continue
        for r in range(rows):
            visible, weights = limits[row + r] - position, pointer(part, r * room)
            clear(weights, 0, min(visible - window, seen))
            clear(weights, max(visible, 0), seen)
        weigh(rows, part, room, page, extent, seen, own, extent, ahead, pace)


@routine
def _next_read(reads: np.ndarray, index: int, first: int, last: int) -> int:
    """The first from `index` on that any of these tokens takes part in."""
    while index < len(reads) and not (reads[index, 3] < last and reads[index, 4] > first):
        index += 1
    return index
