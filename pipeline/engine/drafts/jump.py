"""Jump-forward: text that a grammar leaves no choice about is a draft.

The text is certain but its tokens are not: a model may split it in its own way, or run its last
token on into what follows. So the tokens that the model used for a text are remembered, and a draft
ends where it becomes too likely to be wrong.
"""

import math
from typing import NamedTuple

from pipeline.engine.drafts.governor import AcceptanceRate
from pipeline.engine.schedule.sequence import Sequence
from pipeline.text.tokenizer import Tokenizer

_REMEMBERED = 4096


class _Jump(NamedTuple):
    text: bytes
    start: int
    guess: list[int]


class JumpForward:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._spellings: dict[bytes, list[int]] = {}
        self._watched: dict[Sequence, list[_Jump]] = {}
        self._rate = AcceptanceRate(0.99)  # for one token, when those before it were right

    def propose(self, sequence: Sequence, least_chance: float) -> list[int]:
        grammar = sequence.grammar
        if not grammar:
            return []
        self._learn(sequence, grammar.pieces)
        text = grammar.forced_text()
        if not text:
            return []
        forced = text.encode()
        guess = self._spellings.get(forced)
        if guess is None:
            guess = self._tokenizer.encode(text)[:-1]
        self._watched.setdefault(sequence, []).append(_Jump(forced, len(sequence.tokens), guess))
        return guess[: int(math.log(least_chance) / math.log(min(float(self._rate), 0.999)))]

    def _learn(self, sequence: Sequence, pieces: list[bytes]) -> None:
        watched = self._watched.get(sequence)
        while watched:
            forced, start, guess = watched[0]
            size = 0
            inside = []
            for token in sequence.tokens[start : start + len(forced)]:
                size += len(pieces[token])
                if size <= len(forced):
                    inside.append(token)
            if size < len(forced):
                return
            for guessed, token in zip(guess, sequence.tokens[start:], strict=False):
                self._rate.record(guessed == token)
                if guessed != token:
                    break
            if len(self._spellings) >= _REMEMBERED:
                self._spellings.clear()
            self._spellings[forced] = inside
            del watched[0]

    def forget(self, sequence: Sequence) -> None:
        self._watched.pop(sequence, None)
