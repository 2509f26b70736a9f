"""Reads an answer while it is being written, for a loop or for what dooms it."""

from collections.abc import Callable, Sequence
from functools import lru_cache

from pipeline.answers.loops import LEAST_TOKENS, WINDOW, has_loop
from pipeline.records.requests import Doom
from pipeline.text.tokenizer import Tokenizer

LOOK_INTERVAL = 32  # tokens from one look for a loop to the next
_MOST_HELD_BACK = 8  # tokens that wait for the next look, because they end inside a character


class LoopWatch:
    """Looks for a loop in an answer while it is being written.

    Where it looks follows from the tokens alone, so no batch, draft or resume moves a stop.
    """

    def __init__(self, tokenizer: Tokenizer, prompt_length: int) -> None:
        self._tokenizer = tokenizer
        self._decoded = prompt_length
        self._text = ""
        self.due = prompt_length + LEAST_TOKENS + 1  # the length at which it next looks

    def sees_loop(self, tokens: Sequence[int]) -> bool:
        """`tokens` are the prompt and the answer so far. Only the new ones are decoded."""
        for end in range(len(tokens), len(tokens) - _MOST_HELD_BACK, -1):
            new = self._tokenizer.decode_continuation(tokens[self._decoded : end])
            if not new.endswith("\ufffd"):
                break
        self._decoded = end
        self._text = (self._text + new)[-WINDOW:]
        self.due = len(tokens) + LOOK_INTERVAL
        return has_loop(self._text)


class DoomWatch:
    """Looks at each token, but keeps its own copy of the text, so that a look costs little."""

    def __init__(self, doom: Doom, tokenizer: Tokenizer) -> None:
        self.doom = doom
        self._tokenizer = tokenizer
        self._text = ""
        self._decoded = 0
        self._due: float = 0  # the length under which the text cannot be doomed

    def sees_doom(self, tokens: Sequence[int], so_far: Callable[[], tuple[str, str]]) -> bool:
        """`so_far` decodes the whole answer, and gives that and the part of it that is sure."""
        if self._text.strip():
            new = _spelled(self._tokenizer, tuple(tokens[self._decoded :]))
            if new.endswith("\ufffd") and len(tokens) - self._decoded < _MOST_HELD_BACK:
                return False
            self._text += new
            self._decoded = len(tokens)
            if len(self._text) < self._due:
                return False
            if shortfall := self.doom.shortfall(self._text):
                self._due = len(self._text) + shortfall
                return False
        text, sure = so_far()
        self._text = "" if text.endswith("\ufffd") else text
        self._decoded = len(tokens)
        return not self.doom.shortfall(sure)


@lru_cache(maxsize=1 << 16)
def _spelled(tokenizer: Tokenizer, tokens: tuple[int, ...]) -> str:
    return tokenizer.decode_continuation(tokens)
