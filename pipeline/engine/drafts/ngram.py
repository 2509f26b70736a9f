"""Prompt lookup: what followed a row's latest tokens the last time they appeared in it."""

from array import array
from collections import defaultdict

import numpy as np

from pipeline.engine.drafts.governor import Governor, Odds
from pipeline.engine.drafts.speculator import Proposal
from pipeline.engine.schedule.sequence import Sequence

_SHORTEST, _LONGEST = 2, 12  # tokens in a match; longer ones count as the longest
_RESTS = 7  # steps to sit out after finding that nothing would pay


def lookup(tokens: "array[int]") -> tuple[int, int]:
    """The longest end of `tokens` seen earlier: its length, and where its sequel starts."""
    data, size = tokens.tobytes(), tokens.itemsize
    length, sequel, end = 0, 0, len(data) - size
    while (wanted := max(length + 1, _SHORTEST)) <= min(_LONGEST, len(tokens) - 1):
        at = data.rfind(data[-wanted * size :], 0, end)
        if at < 0:
            break
        end = at + wanted * size - 1
        if at % size == 0:
            length, sequel = wanted, at // size + wanted
            while (
                length < min(_LONGEST, sequel)
                and tokens[sequel - length - 1] == tokens[-length - 1]
            ):
                length += 1
    return length, sequel


class NgramProposer:
    def __init__(self, governor: Governor, block_size: int | None, forced: bool) -> None:
        """If `forced`, it also drafts any token that is more likely right than wrong."""
        self._governor, self._size, self._forced = governor, (block_size or 16) - 1, forced
        self._odds = [Odds(1 - 1 / max(n / 1.3, 1)) for n in range(_LONGEST + 1)]  # by match length
        self._guesses: dict[Sequence, tuple[int, int, list[int]]] = {}
        # Rows differ, and the one that ends a job is the one whose guesses have been worst.
        self._luck: dict[Sequence, Odds] = defaultdict(lambda: Odds(1.0))
        self._rest = 0

    def propose(self, sequences: list[Sequence], fed: int, ending: bool) -> Proposal:
        if self._rest or not self._size:
            self._rest = max(self._rest - 1, 0)
            return Proposal([[] for _ in sequences])
        guesses: list[list[int]] = []
        matched = []
        for row in sequences:
            self._score(row)
            length, sequel = lookup(row.tokens)
            # A sequel that reaches the end is a loop, which goes on as it went.
            guess = (row.tokens[sequel : sequel + self._size] * self._size)[: self._size]
            guesses.append(guess.tolist() if length else [])
            matched.append(length)
            if length:
                self._guesses[row] = len(row.tokens), length, guesses[-1]

        # Each token that is right makes the match one longer.
        odds = np.array([0, *map(float, self._odds[1:])])
        lengths = np.minimum(np.array(matched)[:, None] + np.arange(self._size), _LONGEST)
        luck = np.array([min(float(self._luck[row]), 1) for row in sequences])
        chances = values = (odds[lengths] * luck[:, None]).cumprod(axis=1)
        if ending:
            remaining = np.array([row.limit - len(row.tokens) for row in sequences])
            values = chances * self._governor.weights(fed, remaining)[:, None]
        # The guess at a token that is already sampled, but unread, is not fed.
        unread = np.array([row.unread for row in sequences])
        values = np.where(unread[:, None] & (np.arange(self._size) == 0), 0, values)
        ranked = np.argsort(-values, axis=None, kind="stable")
        count = self._governor.worth_feeding(fed, values.flat[ranked])
        counts = np.bincount(ranked[:count] // self._size, minlength=len(sequences)) + unread
        if self._forced:
            counts = np.maximum(counts, (chances >= 0.5).sum(axis=1))
        elif not count and len(sequences) > 8:
            self._rest = _RESTS
        return Proposal([guess[:count] for guess, count in zip(guesses, counts, strict=True)])

    def forget(self, sequence: Sequence) -> None:
        self._score(sequence)
        self._luck.pop(sequence, None)

    def _score(self, row: Sequence) -> None:
        """Score the row's last guess. That is free, so it is done even for one never fed."""
        start, length, draft = self._guesses.pop(row, (0, 0, []))
        for index, (guess, token) in enumerate(zip(draft, row.tokens[start:], strict=False)):
            odds = self._odds[min(length + index, _LONGEST)]
            self._luck[row].record(guess == token, float(odds))
            odds.record(guess == token)
            if guess != token:
                break
