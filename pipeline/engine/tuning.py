"""Short measurements of this machine and model, from which the `auto` settings follow."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

import mlx.core as mx

from pipeline.engine.kv.layout import Feed, KVHandle, Layout, SnapshotHandle
from pipeline.engine.schedule.costs import TILE, Curve

_SLOW = 1.0  # seconds; a pass this long already wastes nothing on overheads
_FLAT = 1.08  # a doubling that gains less than this has saturated the device


def _seconds(layout: Layout, feeds: list[Feed]) -> float:
    started = time.perf_counter()
    mx.eval(layout.forward(feeds))
    return time.perf_counter() - started


@contextmanager
def _opened(
    layout: Layout, rows: int, capacity: int, prefix: SnapshotHandle | None = None, length: int = 0
) -> Iterator[list[KVHandle]]:
    """The KV of some rows, or of none if they do not all fit."""
    kvs = [layout.open(prefix, length, capacity) for _ in range(rows)]
    try:
        yield kvs if all(kv and layout.reserve(kv, length, capacity) for kv in kvs) else []
    finally:
        for kv in filter(None, kvs):
            layout.close(kv)


def _best(layout: Layout, kvs: list[KVHandle], start: int, tokens: int) -> float:
    """The best of up to four passes. What the KV holds before `start` makes no difference."""
    if not kvs:
        return math.inf

    def timed(attempt: int) -> float:
        rows = ([(7 * row + i) % 97 for i in range(tokens)] for row in range(len(kvs)))
        at = start + attempt * tokens
        return _seconds(layout, [Feed(kv, at, row, 1) for kv, row in zip(kvs, rows, strict=True)])

    first = timed(0)
    repeats = 0 if first > 2 * _SLOW else 1 if first > _SLOW / 10 else 3
    return min([first, *map(timed, range(1, repeats + 1))])


def _fresh(layout: Layout, rows: int, tokens: int) -> float:
    with _opened(layout, rows, 4 * tokens) as kvs:
        return _best(layout, kvs, 0, tokens)


def _curve(layout: Layout, sizes: list[tuple[int, int]]) -> Curve:
    """For each (rows, tokens of each), until more gain nothing."""
    points: Curve = []
    _fresh(layout, *sizes[0])  # compiles kernels
    for rows, tokens in sizes:
        if (seconds := _fresh(layout, rows, tokens)) == math.inf:
            break
        points.append((rows * tokens, seconds))
        rates = [size / taken for size, taken in points]
        if seconds > _SLOW or (
            points[-1][0] >= 64 and len(rates) > 2 and rates[-1] < _FLAT * rates[-3]
        ):
            break
    return points or [(1, 1.0)]


def decode_curve(layout: Layout, tiled: bool) -> Curve:
    """If the device may be `tiled`, one token more than a tile shows whether it is."""
    points = _curve(layout, [(1 << power, 1) for power in range(9)])
    if tiled and points[-1][0] > TILE:
        points.append((TILE + 1, _fresh(layout, TILE + 1, 1)))
    return points


def prefill_step(layout: Layout) -> int:
    """The smallest step that prefills about as fast as any."""
    points = _curve(layout, [(1 << power, min(64, layout.max_feed)) for power in range(1, 6)])
    best = max(size / seconds for size, seconds in points)
    return max(256, next(size for size, seconds in points if size / seconds > 0.98 * best))


def batch_size(points: Curve) -> int:
    """Twice the size that nears the best rate, so that the batch stays there while it thins."""
    best = max(size / seconds for size, seconds in points)
    enough = next(size for size, seconds in points if size / seconds > 0.95 * best)
    return min(max(2 * enough, 32), 256)


def typical_seconds(layout: Layout, rows: int, context: int) -> float:
    """A job whose rows share half their context, prefill 64 tokens each, and answer in 64."""
    half, chunk = context // 2, min(layout.max_feed, 64, max(context // 8, 1))
    with _opened(layout, 1, half) as kvs:
        prefill = _best(layout, kvs, half - 4 * chunk, chunk) * 64 / chunk
        snapshot = layout.snapshot(kvs[0], half) if kvs else None
    if not snapshot:
        return math.inf
    started = time.perf_counter()
    with _opened(layout, rows, context + 4, snapshot, half) as kvs:
        opening = time.perf_counter() - started
        return opening + rows * prefill + 64 * _best(layout, kvs, context, 1)
