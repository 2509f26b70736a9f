"""Short measurements of this machine and model, from which the `auto` settings follow."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import mlx.core as mx

from pipeline.engine.kv.layout import Feed, KVHandle, Layout, SnapshotHandle
from pipeline.engine.schedule.costs import TILE_SIZES, Curve

_SLOW = 1.0  # seconds; a pass this long already wastes nothing on overheads
_FLAT = 1.08  # a doubling that gains less than this has saturated the device
_CURVE_ROWS = 16  # a full batch may not fit, and a product costs the same whose tokens they are
_MOST_ROWS = 512  # it takes this many to fill the tiles of a mixture of 128 experts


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


def _best(layout: Layout, lengths: dict[KVHandle, int], start: int, decodes: bool = False) -> float:
    """The best of up to four passes. What the KV holds before `start` makes no difference."""
    if not lengths:
        return math.inf

    def timed(attempt: int) -> float:
        feeds = []
        for row, (kv, length) in enumerate(lengths.items()):
            tokens = [(37 * row + i) % 97 for i in range(length)]
            feeds.append(Feed(kv, start + attempt * length, tokens, length if decodes else 1))
        return _seconds(layout, feeds)

    first = timed(0)
    repeats = 0 if first > 2 * _SLOW else 1 if first > _SLOW / 10 else 3
    return min([first, *map(timed, range(1, repeats + 1))])


def _fresh(layout: Layout, rows: int, tokens: int, decodes: bool) -> float:
    """A pass of so many tokens, spread evenly over the rows."""
    with _opened(layout, rows, 4 * -(-tokens // rows)) as kvs:
        lengths = {kv: (tokens + row) // rows for row, kv in enumerate(kvs)}
        return _best(layout, lengths, 0, decodes)


def _curve(seconds_for: Callable[[int], float], sizes: list[int], at_least: int = 64) -> Curve:
    """For each number of tokens, until more gain nothing."""
    points: Curve = []
    seconds_for(sizes[0])  # compiles kernels
    for size in sizes:
        seconds = seconds_for(size)
        if seconds == math.inf:
            break
        points.append((size, seconds))
        rates = [tokens / taken for tokens, taken in points]
        is_flat = size >= at_least and len(rates) > 2 and rates[-1] < _FLAT * rates[-3]
        if seconds > _SLOW or is_flat:
            break
    return points or [(1, 1.0)]


def decode_curve(layout: Layout, tiled: bool, most_logits: int) -> Curve:
    """If the device may be `tiled`, one token more than a tile shows whether it is."""

    def seconds_for(tokens: int) -> float:
        rows = min(tokens, _CURVE_ROWS)
        while (seconds := _fresh(layout, rows, tokens, decodes=True)) == math.inf:
            rows //= 2
            if tokens > rows * layout.max_feed:
                break
        return seconds

    largest = min(_MOST_ROWS, most_logits)
    sizes = [1 << power for power in range(largest.bit_length())]
    if not tiled:
        return _curve(seconds_for, sizes)
    points = _curve(seconds_for, sizes, at_least=2 * max(TILE_SIZES))
    reached = points[-1][0]
    return points + [(tile + 1, seconds_for(tile + 1)) for tile in TILE_SIZES if tile < reached]


def prefill_step(layout: Layout) -> int:
    """The smallest step that prefills about as fast as any."""
    chunk = min(64, layout.max_feed)
    points = _curve(
        lambda tokens: _fresh(layout, tokens // chunk, tokens, decodes=False),
        [chunk << power for power in range(1, 6)],
    )
    best = max(size / seconds for size, seconds in points)
    return max(256, next(size for size, seconds in points if size / seconds > 0.98 * best))


def batch_size(points: Curve) -> int:
    """Twice the size that nears the best rate, so that the batch stays there while it thins."""
    best = max(size / seconds for size, seconds in points)
    enough = next(size for size, seconds in points if size / seconds > 0.95 * best)
    return min(max(2 * enough, 32), _MOST_ROWS)


def typical_seconds(layout: Layout, rows: int, context: int) -> float:
    """A job whose rows share half their context, prefill 64 tokens each, and answer in 64."""
    half = context // 2
    chunk = min(layout.max_feed, 64, max(context // 8, 1))
    with _opened(layout, 1, half) as kvs:
        prefill = _best(layout, dict.fromkeys(kvs, chunk), half - 4 * chunk) * 64 / chunk
        snapshot = layout.snapshot(kvs[0], half) if kvs else None
    if not snapshot:
        return math.inf
    started = time.perf_counter()
    with _opened(layout, rows, context + 4, snapshot, half) as kvs:
        opening = time.perf_counter() - started
        return opening + rows * prefill + 64 * _best(layout, dict.fromkeys(kvs, 1), context)
