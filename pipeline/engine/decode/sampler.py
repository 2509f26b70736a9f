"""Chooses a token for every position of a step at once.

A draw depends only on the row's seed and the position, never on the batch. It is a race of
exponential clocks, first among blocks of the vocabulary and then within the winner, so rounding
changes a token only at a near tie. `top_p` and `top_k` need no sort: a token that they exclude is
redrawn from those more likely than it, which leaves exactly the filtered distribution.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import mlx.core as mx
import numpy as np

if TYPE_CHECKING:
    from pipeline.engine.model.network import Network
    from pipeline.engine.schedule.sequence import Generation

BLOCK = 256
REPETITION_WINDOW = 20  # as in mlx-lm


class Edits(NamedTuple):
    """Changes to single logits: each is divided by, or if negative multiplied by, then shifted."""

    positions: np.ndarray
    tokens: np.ndarray
    divisors: np.ndarray
    shifts: np.ndarray


@dataclass
class Draws:
    """The options of each position that is sampled."""

    temperature: np.ndarray
    top_p: np.ndarray
    top_k: np.ndarray
    min_p: np.ndarray
    keys: np.ndarray  # (positions, 2) uint32
    edits: Edits | None

    @classmethod
    def of(cls, rows: Sequence["Generation"], last_only: bool = False) -> "Draws":
        """For each row's next token, and for the one after each token of its draft."""
        options: list[float] = []
        seeds: list[int] = []
        edits = []
        for row in rows:
            s, drafted = row.sampling, len(row.draft) if last_only else 0
            edited = s.repetition_penalty != 1 or s.presence_penalty or s.frequency_penalty
            while drafted <= len(row.draft):
                if edited or s.logit_bias:
                    edits.append(_edits(row, row.draft[:drafted], len(seeds) // 2))
                options += s.temperature, s.top_p, s.top_k or 1e9, s.min_p
                seeds += row.request.seed % 2**64, len(row.tokens) - row.prompt_length + drafted
                drafted += 1
        seed, positions = np.array(seeds, np.uint64).reshape(-1, 2).T
        keys = _mix64(_mix64(seed) + positions).view(np.uint32).reshape(-1, 2)
        temperature, top_p, top_k, min_p = np.array(options, np.float32).reshape(-1, 4).T.copy()
        merged = Edits(*map(np.concatenate, zip(*edits, strict=True))) if edits else None
        return cls(temperature, top_p, top_k, min_p, keys, merged)


def _mix64(x: np.ndarray) -> np.ndarray:
    """SplitMix64."""
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> np.uint64(31)


def _edits(row: "Generation", drafted: list[int], position: int) -> Edits:
    s = row.sampling
    recent = [*row.tokens[-REPETITION_WINDOW:], *drafted][-REPETITION_WINDOW:]
    counts = row.counts + Counter(drafted) if drafted else row.counts
    bias = dict(s.logit_bias)
    # Each token appears once: those of the answer first, then those named only elsewhere.
    others = list({*recent, *bias} - counts.keys()) if bias or s.repetition_penalty != 1 else []
    tokens = np.array([*counts, *others], np.int32)
    shifts = np.zeros(len(tokens), np.float32)
    seen = np.fromiter(counts.values(), np.float32, len(counts))
    shifts[: len(counts)] = -s.presence_penalty - s.frequency_penalty * seen
    if bias:
        shifts += [bias.get(token, 0) for token in tokens.tolist()]
    divisors = np.ones(len(tokens), np.float32)
    if s.repetition_penalty != 1:
        divisors[(tokens[:, None] == recent).any(axis=1)] = s.repetition_penalty
    return Edits(np.full(len(tokens), position, np.int32), tokens, divisors, shifts)


def for_network(network: "Network") -> Callable[[Any, Draws, np.ndarray | None], list[int]]:
    if not network.cpu_kernels:
        return sample
    from pipeline.engine.backends.cpu import sampler

    option, keys = np.ones(1, np.float32), np.zeros((1, 2), np.uint32)
    draws = Draws(option, option, option, option, keys, None)
    sampler.sample(np.zeros((1, BLOCK), np.float32), draws, None)  # compiles it, as part of loading
    return sampler.sample


def sample(logits: mx.array, draws: Draws, masks: np.ndarray | None) -> list[int]:
    logits = logits.astype(mx.float32)
    if draws.edits and len(draws.edits.tokens):
        positions, tokens, divisors, shifts = map(mx.array, draws.edits)
        old = logits[positions, tokens]
        logits[positions, tokens] = mx.where(old < 0, old * divisors, old / divisors) + shifts
    if masks is not None:
        bits = mx.array(masks.view(np.uint8))[..., None] & mx.array(1 << np.arange(8), mx.uint8)
        logits = mx.where(bits.flatten(1)[:, : logits.shape[1]], logits, -mx.inf)
    random = np.flatnonzero(draws.temperature > 0)
    everyone = len(random) == len(logits)
    chosen = np.zeros(len(logits), int) if everyone else np.array(logits.argmax(-1))
    if len(random):
        chosen[random] = _draw(logits if everyone else logits[mx.array(random)], draws, random)
    return chosen.tolist()


def _draw(logits: mx.array, draws: Draws, rows: np.ndarray) -> np.ndarray:
    def column(values: np.ndarray) -> mx.array:
        return mx.array(values[rows])[:, None]

    size = logits.shape[1]
    weights = mx.exp((logits - logits.max(-1, keepdims=True)) / column(draws.temperature))
    weights = mx.pad(weights, [(0, 0), (0, -size % BLOCK)]) if size % BLOCK else weights
    filtered = (draws.top_p[rows] < 1).any() or (draws.top_k[rows] < size).any()
    mass = weights.sum(-1, keepdims=True) * column(draws.top_p)
    if draws.min_p[rows].any():
        weights = mx.where(weights >= column(draws.min_p), weights, 0)
    chosen, places, attempt = np.zeros(len(rows), int), np.arange(len(rows)), 0
    while True:
        blocks = weights.reshape(len(rows), -1, BLOCK)
        clocks = _clocks(mx.array(draws.keys[rows]), attempt, BLOCK + blocks.shape[1])
        block = (blocks.sum(-1) / clocks[:, BLOCK:]).argmax(-1)
        inside = blocks[mx.arange(len(rows)), block]
        token = block * BLOCK + (inside / clocks[:, :BLOCK]).argmax(-1)
        if not filtered:
            return np.array(token)
        likelier = weights > mx.take_along_axis(weights, token[:, None], axis=1)
        weights = mx.where(likelier, weights, 0)
        excluded = (weights.sum(-1, keepdims=True) >= mass) & (column(draws.top_p) < 1)
        count = likelier.sum(-1, keepdims=True)
        excluded = (excluded | (count >= column(draws.top_k))) & (count > 0)
        mx.eval(token, excluded)
        chosen[places], again = np.array(token), np.flatnonzero(np.array(excluded))
        if not len(again):
            return chosen
        weights, mass = weights[mx.array(again)], mass[mx.array(again)]
        rows, places, attempt = rows[again], places[again], attempt + 1


def _clocks(keys: mx.array, attempt: int, count: int) -> mx.array:
    """Exponential variates, from a hash of key, attempt and index."""
    x = mx.arange(count, dtype=mx.uint32) + (attempt << 16) + keys[:, :1]
    x = (x ^ x >> 16) * mx.array(0x7FEB352D, mx.uint32)
    x = (x ^ x >> 15 ^ keys[:, 1:]) * mx.array(0x846CA68B, mx.uint32)
    x = (x ^ x >> 16) * mx.array(0x9E3779B1, mx.uint32)
    return -mx.log1p((x.astype(mx.float32) + 0.5) * (-(1 - 2**-23) / 2**32))


def logprobs(logits: Any, tokens: list[int], top: int) -> list[list[tuple[int, float]]]:
    """For each position its token, then the `top` likeliest, under the model's own distribution."""
    values = logits.astype(mx.float32)
    values = values - mx.logsumexp(values, axis=-1, keepdims=True)
    ids = mx.array(tokens, mx.uint32)[:, None]
    if top:
        ids = mx.concatenate([ids, mx.argpartition(-values, top - 1, axis=-1)[:, :top]], axis=1)
    picked = np.array(mx.take_along_axis(values, ids, axis=1)).tolist()
    pairs = [
        list(zip(*row, strict=True)) for row in zip(np.array(ids).tolist(), picked, strict=True)
    ]
    return [[row[0], *sorted(row[1:], key=lambda pair: -pair[1])] for row in pairs]
