"""Chooses a token for every position of a step, in one graph that never waits for a value.

A draw depends only on the row's seed and the position, never on the batch. It uses the
Gumbel-max trick (the largest weight over exponential noise), first among blocks of the vocabulary
and then within the winner, so rounding changes a token only at a near tie.

No filter sorts the vocabulary. A small `top_k` sorts the few blocks that can hold its tokens.
Otherwise it is rejection sampling: a token that the filters exclude is redrawn from those likelier
than it, which leaves exactly the filtered distribution. The options say how many redraws to queue.
"""

import math

import mlx.core as mx
import numpy as np

from pipeline.engine.decode.draws import BLOCK, SORTED_TOP_K, Draws
from pipeline.engine.model.network import pad_indices

_SORTED_BLOCK = 32
_ROWS_AT_ONCE = 128
# The chance that a draw needs more redraws than were queued, and gives the likeliest token instead.
# Float32 rounding moves a hundred times as much of the distribution.
_OVERRUN = 1e-9


def sample(logits: mx.array, draws: Draws, row_multiple: int = 1) -> mx.array:
    """Every large temporary has a multiple of `row_multiple` rows, so few sizes ever occur."""
    count = len(logits)
    if draws.adjustments or draws.masks is not None:
        logits = pad_rows(logits, row_multiple)
    if draws.adjustments and len(draws.adjustments.tokens):
        logits = logits.astype(mx.float32)
        positions, tokens, divisors, shifts = map(mx.array, draws.adjustments)
        old = logits[positions, tokens]
        logits[positions, tokens] = mx.where(old < 0, old * divisors, old / divisors) + shifts
    if draws.masks is not None:
        masks = pad_rows(mx.array(draws.masks.view(np.uint8)), row_multiple)
        bits = masks[..., None] & mx.array(1 << np.arange(8), mx.uint8)
        logits = mx.where(bits.flatten(1)[:, : logits.shape[1]], logits, -mx.inf)
    chosen = logits.argmax(-1)
    random = np.flatnonzero(draws.temperature > 0)
    for first in range(0, len(random), _ROWS_AT_ONCE):
        rows = pad_indices(random[first : first + _ROWS_AT_ONCE], row_multiple)
        if np.array_equal(rows, np.arange(len(logits))):
            return _draw(logits, chosen, draws, rows)
        index = mx.array(rows)
        chosen[index] = _draw(logits[index], chosen[index], draws, rows)
    return chosen[:count]


def pad_rows(x: mx.array, multiple: int) -> mx.array:
    rows = pad_indices(np.arange(len(x)), multiple)
    if len(rows) == len(x):
        return x
    return x[mx.array(rows)]


def _draw(logits: mx.array, greedy: mx.array, draws: Draws, rows: np.ndarray) -> mx.array:
    def column(values: np.ndarray) -> mx.array:
        return mx.array(values.astype(np.float32))[:, None]

    size = logits.shape[1]
    top_p = draws.top_p[rows]
    top_k = draws.top_k[rows]
    logits = logits.astype(mx.float32)
    weights = mx.exp((logits - logits.max(-1, keepdims=True)) / column(draws.temperature[rows]))
    weights = _padded(weights, BLOCK, 0)
    # A token stays if fewer than k tokens, and less than this mass, are strictly likelier.
    mass = _block_sums(weights).sum(-1, keepdims=True) * column(np.where(top_p < 1, top_p, size))
    floor = column(draws.min_p[rows])
    is_sorted = top_k <= SORTED_TOP_K
    if is_sorted.any():
        _, best = likeliest(weights, min(int(top_k[is_sorted].max()), size))
        before = mx.cumsum(best, axis=-1, inclusive=False)
        stays = (mx.arange(best.shape[1]) < column(top_k)) & (before < mass)
        floor = mx.maximum(
            floor, mx.where(stays, best, 1).min(-1, keepdims=True) * column(is_sorted)
        )
    if is_sorted.any() or draws.min_p[rows].any():
        weights = mx.where(weights >= floor, weights, 0)

    least_share = np.where(is_sorted, 1, np.minimum(top_p, top_k / size)).min()
    rounds = _rounds(max(float(least_share), 1 / size))
    noise = _exponential_noise(
        mx.array(draws.keys[rows]), max(rounds, 1), BLOCK + weights.shape[1] // BLOCK
    )
    token = _gumbel_argmax(weights, _block_sums(weights), noise[:, 0])
    for attempt in range(1, rounds + 1):
        likelier = mx.where(weights > mx.take_along_axis(weights, token[:, None], 1), weights, 0)
        sums = _block_sums(likelier)
        excluded = sums.sum(-1, keepdims=True) >= mass
        if (top_k[~is_sorted] < size).any():
            excluded |= (likelier > 0).sum(-1, keepdims=True) >= column(top_k)
        again = _gumbel_argmax(likelier, sums, noise[:, attempt]) if attempt < rounds else greedy
        token = mx.where(excluded[:, 0] & mx.array(~is_sorted), again, token)
    return token


def _rounds(share: float) -> int:
    """How many draws to check, when the filters keep at least this share of the mass.

    Each redraw leaves a uniform fraction of the mass, so their number is at most Poisson.
    """
    mean = -math.log(share)
    rounds = 0
    term = share
    tail = 1.0 if share < 1 else 0.0
    while tail > _OVERRUN:
        tail = tail - term
        rounds = rounds + 1
        term *= mean / rounds
    return rounds


def _padded(x: mx.array, multiple: int, value: float) -> mx.array:
    spare = -x.shape[1] % multiple
    return mx.pad(x, [(0, 0), (0, spare)], constant_values=value) if spare else x


def _block_sums(weights: mx.array) -> mx.array:
    return weights.reshape(len(weights), -1, BLOCK).sum(-1)


def _gumbel_argmax(weights: mx.array, sums: mx.array, noise: mx.array) -> mx.array:
    block = (sums / noise[:, BLOCK:]).argmax(-1)
    inside = weights.reshape(len(weights), -1, BLOCK)[mx.arange(len(weights)), block]
    return block * BLOCK + (inside / noise[:, :BLOCK]).argmax(-1)


def _exponential_noise(keys: mx.array, attempts: int, count: int) -> mx.array:
    """A hash of key, attempt and index, so that every device draws the same numbers."""
    x = mx.array((np.arange(attempts)[:, None] << 16) + np.arange(count), mx.uint32)
    x = x + keys[:, None, :1]
    x = (x ^ x >> 16) * mx.array(0x7FEB352D, mx.uint32)
    x = (x ^ x >> 15 ^ keys[:, None, 1:]) * mx.array(0x846CA68B, mx.uint32)
    x = (x ^ x >> 16) * mx.array(0x9E3779B1, mx.uint32)
    return -mx.log1p((x.astype(mx.float32) + 0.5) * (-(1 - 2**-23) / 2**32))


def likeliest(values: mx.array, count: int) -> tuple[mx.array, mx.array]:
    """Each row's largest values in order, and first their tokens.

    They lie in the `count` blocks with the largest maxima, so only those are sorted.
    """
    blocks = _padded(values, _SORTED_BLOCK, -mx.inf).reshape(len(values), -1, _SORTED_BLOCK)
    chosen = mx.argsort(-blocks.max(-1), axis=-1)[:, :count]
    candidates = blocks[mx.arange(len(values))[:, None], chosen].flatten(1)
    order = mx.argsort(-candidates, axis=-1)[:, :count]
    block = mx.take_along_axis(chosen, order // _SORTED_BLOCK, axis=1)
    return block * _SORTED_BLOCK + order % _SORTED_BLOCK, mx.take_along_axis(candidates, order, 1)


def logprobs(logits: mx.array, tokens: mx.array, top: int) -> tuple[mx.array, mx.array]:
    """For each position its token, then the `top` likeliest, under the model's own distribution."""
    values = logits.astype(mx.float32)
    ids = tokens.astype(mx.uint32)[:, None]
    if top:
        ids = mx.concatenate([ids, likeliest(values, top)[0]], axis=1)
    return ids, mx.take_along_axis(values, ids, 1) - mx.logsumexp(values, axis=-1, keepdims=True)
