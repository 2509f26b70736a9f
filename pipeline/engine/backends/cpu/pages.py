"""The `shared` layout's pages and attention. `kv/pages.py` is the plain version, and its oracle."""

import mlx.core as mx
import numpy as np
from numba import prange

from pipeline.engine.backends.cpu.layers import host, like
from pipeline.engine.backends.cpu.matmul import TILE, aligned, tile
from pipeline.engine.backends.cpu.simd import (
    LANES,
    THREADS,
    claim,
    exp,
    kernel,
    lane_max,
    lane_sum,
    load,
    maximum,
    splat,
    store,
)
from pipeline.engine.kv.attention import HIDDEN
from pipeline.engine.kv.buffer import Encoded, Places
from pipeline.engine.kv.page_plan import NO_WINDOW, PagePlan
from pipeline.engine.kv.paging import PAGE
from pipeline.engine.model.specs import AttentionSpec


class HostPages:
    """One layer's pages. Keys are stored transposed, so both products run along a vector."""

    def __init__(self, spec: AttentionSpec, limit: int) -> None:
        self.width = spec.value_size
        # The kernel commits memory only when a page is first written, so nothing has to grow.
        self.keys = aligned((limit, spec.kv_heads, spec.key_size, PAGE))
        self.values = aligned((limit, spec.kv_heads, PAGE, self.width + -self.width % LANES))

    def score_bytes(self, tokens: int) -> int:
        return 0

    def resize(self, pages: int) -> None:
        pass

    def pending(self) -> list[mx.array]:
        return []

    def write(self, places: Places, keys: mx.array, values: mx.array) -> None:
        pages, cells = (x.astype(np.int32, copy=False) for x in (places.rows, places.cells))
        _write(self.keys, self.values, pages, cells, host(keys), host(values))

    def attend(
        self, plan: PagePlan, queries: mx.array, scale: float, sinks: mx.array | None
    ) -> mx.array:
        tokens, heads, _ = queries.shape
        out = np.empty((tokens, heads, self.width), np.float32)
        floors = np.full(heads, HIDDEN, np.float32) if sinks is None else host(sinks)
        _attend(
            host(queries), np.float32(scale), floors, self.keys, self.values,
            plan.reads, plan.horizons, plan.window or NO_WINDOW, THREADS, out,
        )  # fmt: skip
        return like(queries, out)

    def export(self, places: Places) -> list[Encoded]:
        pages, cells = places.rows, places.cells
        pair = self.keys[pages, :, :, cells], self.values[pages, :, cells, : self.width]
        return [Encoded([mx.array(part)], None) for part in pair]

    def restore(self, places: Places, keys: Encoded, values: Encoded) -> None:
        self.write(places, keys.decode(), values.decode())


@kernel(parallel=True)
def _write(
    keys: np.ndarray, values: np.ndarray, pages: np.ndarray, cells: np.ndarray,
    new_keys: np.ndarray, new_values: np.ndarray,
) -> None:  # fmt: skip
    for token in prange(len(pages)):
        page, cell = pages[token], cells[token]
        for head in range(keys.shape[1]):
            for i in range(keys.shape[2]):
                keys[page, head, i, cell] = new_keys[token, head, i]
            for i in range(new_values.shape[2]):
                values[page, head, cell, i] = new_values[token, head, i]


@kernel(parallel=True)
def _attend(
    queries: np.ndarray, scale: float, floors: np.ndarray, keys: np.ndarray, values: np.ndarray,
    reads: np.ndarray, horizons: np.ndarray, window: int, threads: int, out: np.ndarray,
) -> None:  # fmt: skip
    counter = np.empty(1, np.int64)
    counter[0] = 0
    for _ in prange(threads):
        _attend_tasks(
            queries, scale, floors, keys, values, reads, horizons, window, threads, counter, out
        )


@kernel()
def _attend_tasks(
    queries: np.ndarray, scale: float, floors: np.ndarray, keys: np.ndarray, values: np.ndarray,
    reads: np.ndarray, horizons: np.ndarray, window: int, threads: int, counter: np.ndarray,
    out: np.ndarray,
) -> None:  # fmt: skip
    tokens = len(queries)
    span = min(16, max(-(-tokens // (2 * threads)), 2))
    while True:
        index, head = divmod(claim(counter), keys.shape[1])
        if index * span >= tokens:
            return
        _attend_head(
            queries, scale, floors, keys, values, reads, horizons, window,
            head, index * span, min(index * span + span, tokens), out,
        )  # fmt: skip


@kernel()
def _attend_head(
    queries: np.ndarray, scale: float, floors: np.ndarray, keys: np.ndarray, values: np.ndarray,
    reads: np.ndarray, horizons: np.ndarray, window: int, head: int, first: int, last: int,
    out: np.ndarray,
) -> None:  # fmt: skip
    """Tokens `first` to `last` against one KV head, page by page, under a running softmax."""
    _, kv_heads, depth, _ = keys.shape
    group, width = queries.shape[1] // kv_heads, values.shape[3]
    count = (last - first) * group
    q = np.empty((count, depth), np.float32)
    sums = np.zeros((count, width), np.float32)
    tops, totals = np.empty(count, np.float32), np.ones(count, np.float32)
    limits, scores = np.empty(count, np.int64), np.empty((TILE, PAGE), np.float32)
    for row in range(count):
        token, query_head = first + row // group, head * group + row % group
        tops[row], limits[row] = floors[query_head], horizons[token]
        for i in range(depth):
            q[row, i] = queries[token, query_head, i] * scale

    for read in range(len(reads)):
        page, filled, position = reads[read, 0], reads[read, 1], reads[read, 2]
        begin = (max(reads[read, 3], first) - first) * group
        end = (min(reads[read, 4], last) - first) * group
        block = np.int64(page) * kv_heads + head
        following = np.int64(reads[min(read + 1, len(reads) - 1), 0]) * kv_heads + head
        for row in range(begin, end, TILE):
            rows, seen = min(TILE, end - row), 0
            for r in range(rows):
                if limits[row + r] - window < position + filled:
                    seen = max(seen, min(filled, limits[row + r] - position))
            if seen == 0:
                continue
            # Each product fetches what the next will read: these values, then the next keys.
            for cell in range(0, seen, LANES):
                tile(
                    q, row * depth, depth, keys, block * depth * PAGE + cell, PAGE, depth,
                    scores, cell, PAGE, rows, False, (block * PAGE + cell) * width, LANES,
                )  # fmt: skip
            for r in range(rows):
                visible = max(0, min(seen, limits[row + r] - position))
                for cell in range(min(limits[row + r] - window - position, visible)):
                    scores[r, cell] = -np.inf
                _weigh(scores, r, visible, seen, tops, totals, sums, row + r)
            for i in range(0, width, LANES):
                tile(
                    scores, 0, PAGE, values, block * PAGE * width + i, width, seen,
                    sums, row * width + i, width, rows, True, (following * depth + i) * PAGE, LANES,
                )  # fmt: skip

    for row in range(count):
        token, query_head = first + row // group, head * group + row % group
        for i in range(out.shape[2]):
            out[token, query_head, i] = sums[row, i] / totals[row]


@kernel(forceinline=True, _nrt=False)
def _weigh(
    scores: np.ndarray, r: int, visible: int, seen: int,
    tops: np.ndarray, totals: np.ndarray, sums: np.ndarray, row: int,
) -> None:  # fmt: skip
    """Turn one row of scores into weights, rescaling its sums so far if the top score rose."""
    for cell in range(visible, seen + -seen % LANES):
        scores[r, cell] = -np.inf
    highest = splat(tops[row])
    for cell in range(0, seen, LANES):
        highest = maximum(highest, load(scores, r * PAGE + cell))
    top = lane_max(highest)
    if top > tops[row]:
        factor = exp(splat(tops[row] - top))
        tops[row] = top
        totals[row] *= lane_max(factor)
        for i in range(row * sums.shape[1], (row + 1) * sums.shape[1], LANES):
            store(sums, i, load(sums, i) * factor)
    total = splat(0)
    for cell in range(0, seen, LANES):
        weights = exp(load(scores, r * PAGE + cell) - splat(top))
        store(scores, r * PAGE + cell, weights)
        total = total + weights
    totals[row] += lane_sum(total)
