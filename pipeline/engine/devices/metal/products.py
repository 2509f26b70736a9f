"""Attention over a prefix that many tokens of a step share, as two of MLX's matrix products.

The result is one more partial result for merge.metal, which joins it to each token's own pages by
the softmax's sums. The method is Hydragen's (Juravsky et al. 2024).
"""

from functools import partial
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from pipeline.engine.kv.attention import queue_after
from pipeline.engine.kv.buffer import Buffer, SlotMapping
from pipeline.engine.kv.layout import UNLIMITED
from pipeline.engine.kv.page_plan import PagePlan, expand
from pipeline.engine.kv.page_table import PAGE

LEAST_TOKENS, LEAST_POSITIONS = 16, 512  # anything smaller is not worth a dozen more kernels
_MOST_PREFIXES = 8  # in a step, since each costs the host time in every layer
_MOST_SCORES = 8 << 20  # at once


class SharedPrefix(NamedTuple):
    """Some positions, all of which are seen by each of some neighbouring tokens."""

    tokens: slice
    parts: list[SlotMapping]  # each as many positions as are multiplied at once


def split(plan: PagePlan, heads: int) -> tuple[list[SharedPrefix], np.ndarray]:
    """The prefixes to multiply, and the rows of `plan.reads` that are left for the kernel."""
    _, filled, position, first, end = plan.reads.T
    if not (wide := end - first >= LEAST_TOKENS).any():
        return [], plan.reads
    prefixes = []
    for low, high in sorted(set(map(tuple, plan.reads[wide, 3:].tolist()))):
        lengths = plan.context_lengths[low:high]
        before_all = position + filled < lengths.min()
        within_window = position >= lengths.max() - (plan.window or UNLIMITED)
        reads = np.flatnonzero((first == low) & (end == high) & before_all & within_window)
        positions = filled[reads].sum()
        if positions >= LEAST_POSITIONS:
            prefixes.append((positions * (high - low), low, high, reads))
    prefixes.sort(key=lambda prefix: -prefix[0])

    shared = []
    left = np.ones(len(plan.reads), bool)
    for _, low, high, reads in prefixes[:_MOST_PREFIXES]:
        left[reads] = False
        pages = max(_MOST_SCORES // (max(high - low, 64) * heads * PAGE), 1)
        parts = []
        for start in range(0, len(reads), pages):
            some = plan.reads[reads[start : start + pages]]
            read, cells = expand(some[:, 1])
            parts.append(SlotMapping(some[read, 0], cells))
        shared.append(SharedPrefix(slice(low, high), parts))
    return shared, plan.reads[left]


def attend(
    queries: mx.array, keys: Buffer, values: Buffer, parts: list[mx.array], scale: float
) -> mx.array:
    """Each token's partial result. A part is an index of the pools, (positions, KV heads)."""
    count, heads, size = queries.shape
    kv_heads = parts[0].shape[1]
    grouped = queries.reshape(count, kv_heads, -1, size).swapaxes(0, 1)
    grouped = grouped.astype(mx.float32).flatten(1, 2)
    out, total = _attend_part(grouped, keys, values, parts[0].T, scale)
    for part in parts[1:]:
        more, its_total = _attend_part(grouped, keys, values, queue_after(part.T, [out]), scale)
        share = mx.sigmoid(its_total - total)
        out = out * (1 - share) + more * share
        total = mx.logaddexp(total, its_total)
    partials = mx.concatenate([out, total, mx.ones_like(total)], axis=-1)
    return partials.reshape(kv_heads, count, -1).swapaxes(0, 1).reshape(count, heads, -1)


def _attend_part(
    queries: mx.array, keys: Buffer, values: Buffer, index: mx.array, scale: float
) -> tuple[mx.array, mx.array]:
    """The result over these positions alone, and the logarithm of its softmax's sum."""
    wide_keys = keys.gather(index).decode().astype(mx.float32)  # scores can be in the thousands
    # Scaled afterwards, because TF32 holds a 16-bit query exactly but not a multiple of it.
    scores = mx.addmm(mx.array(0.0), queries, wide_keys.swapaxes(1, 2), alpha=scale, beta=0.0)
    total = mx.logsumexp(scores, axis=-1, keepdims=True)
    own_values = values.gather(index).decode()
    return _weights(scores, total, own_values) @ own_values, total


@partial(mx.compile, shapeless=True)
def _weights(scores: mx.array, total: mx.array, like: mx.array) -> mx.array:
    return mx.exp(scores - total).astype(like.dtype)
