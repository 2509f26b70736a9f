"""Attention in MLX's own operations, over keys and values that lie side by side."""

import mlx.core as mx

from pipeline.engine.hardware import on_metal
from pipeline.engine.kv.buffer import Encoded

HIDDEN = -1e30  # a score that gets no weight
_SCORE_BYTES = 32 << 20  # for one copy of the scores that are held at once


def causal_attention(
    queries: mx.array,
    keys: mx.array,
    values: mx.array,
    scale: float,
    window: int | None,
    sinks: mx.array | None,
    flash: bool,
) -> mx.array:
    """For the last tokens of one sequence. Arrays are (1, heads, tokens, size).

    MLX's fused kernel stores no scores, and skips hidden blocks if the mask is given by name. At
    head sizes that it does not take, a few queries go at a time.
    """
    if flash:
        return _fused(queries, keys, values, scale, "causal", window, sinks)
    count = queries.shape[2]
    length = keys.shape[2]
    step = max(_SCORE_BYTES // (4 * queries.shape[1] * length), 1)
    keys = keys.astype(mx.float32)
    pieces: list[mx.array] = []
    for first in range(length - count, length, step):
        start = max(first - (window or length) + 1, 0)
        end = min(first + step, length)
        distance = queue_after(mx.arange(first, end), pieces)[:, None] - mx.arange(start, end)
        visible = distance >= 0
        if window:
            visible = visible & (distance < window)
        some = queue_after(queries[:, :, first - length + count : end - length + count], pieces)
        k = Encoded([keys[:, :, start:end]], None)
        v = Encoded([values[:, :, start:end]], None)
        pieces.append(unfused_attention(some, [k], [v], scale, visible, sinks))
    return mx.concatenate(pieces, axis=2)


def masked_attention(
    queries: mx.array,
    keys: mx.array,
    values: mx.array,
    scale: float,
    visible: mx.array,
    sinks: mx.array | None,
    flash: bool,
) -> mx.array:
    """As `causal_attention`, where `visible` says which keys each query sees."""
    if flash:
        return _fused(queries, keys, values, scale, visible, None, sinks)
    step = max(_SCORE_BYTES // (4 * queries.shape[1] * keys.shape[2]), 1)
    k = Encoded([keys.astype(mx.float32)], None)
    v = Encoded([values], None)
    pieces: list[mx.array] = []
    for first in range(0, len(visible), step):
        tokens = slice(first, first + step)
        some = queue_after(queries[:, :, tokens], pieces)
        pieces.append(unfused_attention(some, [k], [v], scale, visible[tokens], sinks))
    return mx.concatenate(pieces, axis=2)


def _fused(
    queries: mx.array,
    keys: mx.array,
    values: mx.array,
    scale: float,
    mask: str | mx.array,
    window: int | None,
    sinks: mx.array | None,
) -> mx.array:
    # Left to itself, MLX would store all the scores at head sizes over 128.
    return mx.fast.scaled_dot_product_attention(
        queries, keys, values, scale=scale, mask=mask, window_size=window or -1, sinks=sinks,
        force_fused=on_metal(),
    )  # fmt: skip


def queue_after(x: mx.array, earlier: list[mx.array]) -> mx.array:
    """Queues the work on x behind the last piece, whose temporaries can then be reused."""
    return mx.depends([x], earlier[-1:])[0] if earlier else x


def unfused_attention(
    queries: mx.array,
    keys: list[Encoded],
    values: list[Encoded],
    scale: float,
    visible: mx.array,
    sinks: mx.array | None,
) -> mx.array:
    """Over consecutive runs of positions, each read as it is stored. Scores are float32."""
    rows, heads, count, size = queries.shape
    kv_heads = keys[0].parts[0].shape[1]
    grouped = (queries.astype(mx.float32) * scale).reshape(rows, kv_heads, -1, size)
    scores = mx.concatenate([_product(grouped, run, transpose=True) for run in keys], axis=-1)
    scores = mx.where(visible, scores.reshape(rows, heads, count, -1), HIDDEN)
    weights = mx.softmax(scores, axis=-1).astype(queries.dtype).reshape(*grouped.shape[:3], -1)
    parts = []
    start = 0
    for run in values:
        end = start + run.parts[0].shape[2]
        parts.append(_product(weights[..., start:end], run, transpose=False))
        start = end
    out = sum(parts[1:], parts[0]).reshape(rows, heads, count, -1)
    if sinks is not None:  # one more score in the softmax, with no value
        out *= mx.sigmoid(mx.logsumexp(scores, axis=-1, keepdims=True) - sinks[:, None, None])
    return out.astype(queries.dtype)


def _product(x: mx.array, stored: Encoded, transpose: bool) -> mx.array:
    how = stored.quantization
    if how:
        codes, scales, biases = stored.parts
        return mx.quantized_matmul(x, codes, scales, biases, transpose, how.group_size, how.bits)
    return x @ (stored.parts[0].swapaxes(2, 3) if transpose else stored.parts[0])
