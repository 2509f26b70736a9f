"""Prompt lookup: what followed a row's latest tokens the last time they appeared in it."""

from array import array
from collections import defaultdict

import numpy as np

from pipeline.engine.drafts.governor import AcceptanceRate, Governor
from pipeline.engine.drafts.speculator import Proposal
from pipeline.engine.schedule.sequence import Sequence

_SHORTEST, _LONGEST = 2, 12  # tokens in a match; longer ones count as the longest
_COOLDOWN_STEPS = 7  # steps to sit out after finding that nothing would pay


def lookup(tokens: "array[int]") -> tuple[int, int]:
    """The longest end of `tokens` seen earlier: its length, and where its continuation starts."""
    data = tokens.tobytes()
    size = tokens.itemsize
    length = 0
    continuation = 0
    end = len(data) - size
    while (wanted := max(length + 1, _SHORTEST)) <= min(_LONGEST, len(tokens) - 1):
        at = data.rfind(data[-wanted * size :], 0, end)
        if at < 0:
            break
        end = at + wanted * size - 1
        if at % size == 0:
            length = wanted
            continuation = at // size + wanted
            while (
                length < min(_LONGEST, continuation)
                and tokens[continuation - length - 1] == tokens[-length - 1]
            ):
                length += 1
    return length, continuation


class NgramProposer:
    def __init__(self, governor: Governor, block_size: int | None, forced: bool) -> None:
        """If `forced`, it also drafts any token that is more likely right than wrong."""
        self._governor = governor
        self._size = (block_size or 16) - 1
        self._forced = forced
        self._rates = [
            AcceptanceRate(1 - 1 / max(n / 1.3, 1)) for n in range(_LONGEST + 1)
        ]  # by match length
        self._guesses: dict[Sequence, tuple[int, int, list[int]]] = {}
        # Sequences differ, and the one that ends a job is the one whose guesses have been worst.
        self._sequence_rates: dict[Sequence, AcceptanceRate] = defaultdict(
            lambda: AcceptanceRate(1.0)
        )
        self._cooldown = 0

    def propose(self, sequences: list[Sequence], fed: int, ending: bool) -> Proposal:
        if self._cooldown or not self._size:
            self._cooldown = max(self._cooldown - 1, 0)
            return Proposal([[] for _ in sequences])
        guesses: list[list[int]] = []
        matched = []
        for sequence in sequences:
            self._record_hits(sequence)
            length, continuation = lookup(sequence.tokens)
            # A continuation that reaches the end is a loop, which goes on as it went.
            guess = (sequence.tokens[continuation : continuation + self._size] * self._size)[
                : self._size
            ]
            guesses.append(guess.tolist() if length else [])
            matched.append(length)
            if length:
                self._guesses[sequence] = len(sequence.tokens), length, guesses[-1]

        # Each token that is right makes the match one longer.
        rates = np.array([0, *map(float, self._rates[1:])])
        lengths = np.minimum(np.array(matched)[:, None] + np.arange(self._size), _LONGEST)
        sequence_rates = np.array(
            [min(float(self._sequence_rates[sequence]), 1) for sequence in sequences]
        )
        chances = values = (rates[lengths] * sequence_rates[:, None]).cumprod(axis=1)
        if ending:
            remaining = np.array([sequence.tokens_to_go for sequence in sequences]).clip(1)
            values = chances * self._governor.tail_weights(fed, remaining)[:, None]
        # The guess at a token that is already sampled, but unread, is not fed.
        unread = np.array([sequence.has_unread_token for sequence in sequences])
        values = np.where(unread[:, None] & (np.arange(self._size) == 0), 0, values)
        ranked = np.argsort(-values, axis=None, kind="stable")
        count = self._governor.best_draft_count(fed, values.flat[ranked])
        counts = np.bincount(ranked[:count] // self._size, minlength=len(sequences)) + unread
        if self._forced:
            counts = np.maximum(counts, (chances >= 0.5).sum(axis=1))
        elif not count and len(sequences) > 8:
            self._cooldown = _COOLDOWN_STEPS
        return Proposal([guess[:count] for guess, count in zip(guesses, counts, strict=True)])

    def forget(self, sequence: Sequence) -> None:
        self._record_hits(sequence)
        self._sequence_rates.pop(sequence, None)

    def _record_hits(self, sequence: Sequence) -> None:
        """Check the sequence's last guess. That is free, so it is done even for one never fed."""
        start, length, draft = self._guesses.pop(sequence, (0, 0, []))
        for index, (guess, token) in enumerate(zip(draft, sequence.tokens[start:], strict=False)):
            rates = self._rates[min(length + index, _LONGEST)]
            self._sequence_rates[sequence].record(guess == token, float(rates))
            rates.record(guess == token)
            if guess != token:
                break
