"""What the host tells a sampler about each position: its options, random key and penalties."""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pipeline.text.completion import Completion

BLOCK = 256  # a draw picks a block of the vocabulary, and then a token in it
SORTED_TOP_K = 256  # up to this `top_k`, the likeliest tokens are found and sorted
REPETITION_WINDOW = 20  # as in mlx-lm

_TOKENS_PER_WORD = 32  # of a grammar's bit mask

Drafted = Collection[tuple[Completion, list[int]]]  # each with its draft


class LogitAdjustments(NamedTuple):
    """Changes to single logits: each is divided by, or if negative multiplied by, then shifted."""

    positions: np.ndarray
    tokens: np.ndarray
    divisors: np.ndarray
    shifts: np.ndarray


@dataclass
class Draws:
    temperature: np.ndarray
    top_p: np.ndarray
    top_k: np.ndarray
    min_p: np.ndarray
    keys: np.ndarray  # (positions, 2) uint32
    adjustments: LogitAdjustments | None
    masks: np.ndarray | None = None  # (positions, words) int32: a bit for each allowed token

    @classmethod
    def of(cls, positions: Iterable[tuple[Completion, list[int]]]) -> "Draws":
        """Each position follows a completion's tokens and some drafted ones."""
        options: list[float] = []
        seeds: list[int] = []
        adjustments = []
        for index, (completion, drafted) in enumerate(positions):
            s = completion.sampling
            if (
                s.repetition_penalty != 1
                or s.presence_penalty
                or s.frequency_penalty
                or s.logit_bias
            ):
                adjustments.append(_adjustments(completion, drafted, index))
            options += s.temperature, s.top_p, s.top_k or 1e9, s.min_p
            seeds += (
                completion.request.seed % 2**64,
                len(completion.tokens) - completion.prompt_length + len(drafted),
            )
        seed, places = np.array(seeds, np.uint64).reshape(-1, 2).T
        keys = _mix64(_mix64(seed) + places).view(np.uint32).reshape(-1, 2)
        temperature, top_p, top_k, min_p = np.array(options, np.float32).reshape(-1, 4).T.copy()
        merged = (
            LogitAdjustments(*map(np.concatenate, zip(*adjustments, strict=True)))
            if adjustments
            else None
        )
        return cls(temperature, top_p, top_k, min_p, keys, merged)

    @classmethod
    def verifying(cls, drafts: Drafted, vocab_size: int) -> "Draws":
        """For each completion's next token, and for the one after each token of its draft."""
        draws = cls.of(
            (completion, draft[:n]) for completion, draft in drafts for n in range(len(draft) + 1)
        )
        draws.masks = grammar_masks(drafts, vocab_size)
        return draws


def grammar_masks(drafts: Drafted, vocab_size: int) -> np.ndarray | None:
    if not any(completion.grammar for completion, _ in drafts):
        return None
    count = sum(1 + len(draft) for _, draft in drafts)
    first = 0
    masks = np.full((count, -(-vocab_size // _TOKENS_PER_WORD)), -1, np.int32)
    for completion, draft in drafts:
        grammar = completion.grammar
        if grammar:
            grammar.fill(masks[first : first + 1 + len(draft)], draft, completion.opener)
        first += 1 + len(draft)
    return masks


def _mix64(x: np.ndarray) -> np.ndarray:
    """SplitMix64."""
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> np.uint64(31)


def _adjustments(completion: Completion, drafted: list[int], position: int) -> LogitAdjustments:
    s = completion.sampling
    recent = [*completion.tokens[-REPETITION_WINDOW:], *drafted][-REPETITION_WINDOW:]
    counts = completion.counts + Counter(drafted) if drafted else completion.counts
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
    return LogitAdjustments(np.full(len(tokens), position, np.int32), tokens, divisors, shifts)
