"""Looks for a loop in an answer while it is being written."""

from collections.abc import Sequence

from pipeline.answers.loops import LEAST_TOKENS, WINDOW, has_loop
from pipeline.text.tokenizer import Tokenizer

INTERVAL = 32  # tokens from one look to the next
_MOST_HELD_BACK = 8  # tokens that wait for the next look, because they end inside a character


class LoopWatch:
    """Where it looks follows from the tokens alone, so no batch, draft or resume moves a stop."""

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
        self.due = len(tokens) + INTERVAL
        return has_loop(self._text)
