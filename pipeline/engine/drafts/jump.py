"""Jump-forward: text that a grammar leaves no choice about is a draft.

The text is certain but its tokens are not: a model may split it in its own way, or run its last
token on into what follows. So the tokens that the model used for a text are remembered.
"""

from pipeline.engine.schedule.sequence import Sequence
from pipeline.engine.text.prompts import Tokenizer

_REMEMBERED = 4096


class JumpForward:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._spellings: dict[bytes, list[int]] = {}
        self._watched: dict[Sequence, list[tuple[bytes, int]]] = {}

    def propose(self, row: Sequence) -> list[int]:
        if not (grammar := row.grammar):
            return []
        self._learn(row, grammar.pieces)
        if not (text := grammar.forced_text()):
            return []
        forced = text.encode()
        self._watched.setdefault(row, []).append((forced, len(row.tokens)))
        known = self._spellings.get(forced)
        return self._tokenizer.encode(text)[:-1] if known is None else known

    def _learn(self, row: Sequence, pieces: list[bytes]) -> None:
        watched = self._watched.get(row)
        while watched:
            forced, start = watched[0]
            size, inside = 0, []
            for token in row.tokens[start:]:
                size += len(pieces[token])
                if size <= len(forced):
                    inside.append(token)
            if size < len(forced):
                return
            if len(self._spellings) >= _REMEMBERED:
                self._spellings.clear()
            self._spellings[forced] = inside
            del watched[0]

    def forget(self, row: Sequence) -> None:
        self._watched.pop(row, None)
