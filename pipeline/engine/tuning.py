"""Short measurements of this machine and model, from which the `auto` settings follow."""

import time
from typing import Any

import mlx.core as mx

from pipeline.engine.kv.layout import Feed

_SLOW = 1.0  # seconds; a pass this long already wastes nothing on overheads
_FLAT = 1.08  # a doubling that gains less than this has saturated the device


def _seconds(layout: Any, feeds: list[Feed]) -> float:
    started = time.perf_counter()
    logits = layout.forward(feeds)
    mx.eval(logits)
    return time.perf_counter() - started


def _passes(layout: Any, rows: int, tokens: int) -> float | None:
    """The best of a few passes over fresh rows, or None if they do not fit."""
    sequences = [layout.open(None, 0, 4 * tokens) for _ in range(rows)]
    try:
        if not all(sequences):
            return None
        feeds = [
            Feed(s, [(7 * i + j) % 97 for j in range(tokens)], 1) for i, s in enumerate(sequences)
        ]
        first = _seconds(layout, feeds)
        repeats = 0 if first > 2 * _SLOW else 1 if first > _SLOW / 10 else 3
        return min([first, *(_seconds(layout, feeds) for _ in range(repeats))])
    finally:
        for sequence in filter(None, sequences):
            layout.close(sequence)


def curve(layout: Any, sizes: list[tuple[int, int]]) -> list[tuple[int, float]]:
    """Seconds by tokens in a pass, for each (rows, tokens of each) until more gain nothing."""
    points: list[tuple[int, float]] = []
    _passes(layout, *sizes[0])  # compiles kernels
    for rows, tokens in sizes:
        if (seconds := _passes(layout, rows, tokens)) is None:
            break
        points.append((rows * tokens, seconds))
        rates = [size / taken for size, taken in points]
        if seconds > _SLOW or (
            points[-1][0] >= 64 and len(rates) > 2 and rates[-1] < _FLAT * rates[-3]
        ):
            break
    return points or [(1, 1.0)]


def decode_curve(layout: Any) -> list[tuple[int, float]]:
    return curve(layout, [(1 << power, 1) for power in range(9)])


def prefill_step(layout: Any) -> int:
    """The smallest step that prefills about as fast as any."""
    points = curve(layout, [(1 << power, min(64, layout.max_feed)) for power in range(1, 6)])
    best = max(size / seconds for size, seconds in points)
    return max(256, next(size for size, seconds in points if size / seconds > 0.98 * best))


def batch_size(points: list[tuple[int, float]]) -> int:
    """Twice the size that nears the best rate, so that the batch stays there while it thins."""
    best = max(size / seconds for size, seconds in points)
    enough = next(size for size, seconds in points if size / seconds > 0.95 * best)
    return min(max(2 * enough, 32), 256)


def typical_seconds(layout: Any, rows: int) -> float | None:
    """A small job: a common prefix, a suffix for each row, and 32 tokens of answer."""
    prefix, suffix, sequences = 192, 8, []
    first = layout.open(None, 0, prefix)
    if not first:
        return None
    chunk = min(layout.max_feed, 96)
    total = sum(_seconds(layout, [Feed(first, [1] * chunk, 1)]) for _ in range(prefix // chunk))
    snapshot = layout.snapshot(first)
    layout.close(first)
    if snapshot:
        started = time.perf_counter()
        sequences = [layout.open(snapshot, snapshot.length, prefix + 64) for _ in range(rows)]
        total += time.perf_counter() - started
    if not snapshot or not all(sequences):
        return None
    total += _seconds(layout, [Feed(s, [i % 97] * suffix, 1) for i, s in enumerate(sequences)])
    step = [Feed(s, [i % 97], 1) for i, s in enumerate(sequences)]
    return total + 32 * min(_seconds(layout, step) for _ in range(2))
