"""Constraints as xgrammar matchers, and the token masks that they give."""

import json
import os
import re
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from pipeline.engine.text.prompts import Tokenizer, tokenizer_of
from pipeline.errors import JobError
from pipeline.records import Constraint, Model

if TYPE_CHECKING:
    from pipeline.engine.schedule.sequence import Generation

COMPILE_SECONDS = 60


class Grammars:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        """`vocab_size` is the logits' width, which may exceed the tokenizer's."""
        import xgrammar  # brings torch, so only a job with a constraint pays for it

        self._xgrammar = xgrammar
        self._stops = sorted(token for token in tokenizer.stop_tokens if token < vocab_size)
        info = xgrammar.TokenizerInfo.from_huggingface(
            tokenizer.hf, vocab_size=vocab_size, stop_token_ids=self._stops or None
        )
        self._compiler = xgrammar.GrammarCompiler(info, cache_limit_bytes=1 << 28)
        self.pieces: list[bytes] = info.decoded_vocab
        self._bitmask = np.empty((1, -(-vocab_size // 32)), np.int32)
        # A grammar sees a control token as the text that spells it, so a string could hold one.
        self._allowed = np.full(self._bitmask.shape[1], -1, np.int32)
        for token, added in tokenizer.hf.added_tokens_decoder.items():
            if added.special and token < vocab_size and token not in self._stops:
                _set(self._allowed, token, False)
        self._compiled = lru_cache(maxsize=128)(self._compile_in_time)

    def matcher(self, constraint: Constraint) -> Any:
        """Raises ValueError for a constraint that does not compile."""
        compiled = self._compiled(constraint)
        if isinstance(compiled, str):
            raise ValueError(f"the {constraint.kind} cannot be compiled: {compiled}")
        return self._xgrammar.GrammarMatcher(compiled)

    def _compile_in_time(self, constraint: Constraint) -> Any:
        """The grammar, or what is wrong with it. xgrammar has no timeout, hence the thread."""
        outcome: list[Any] = []

        def work() -> None:
            try:
                outcome.append(self._compile(constraint))
            except (RuntimeError, ValueError) as error:
                cause = str(error).strip().partition("\n")[0]
                outcome.append(re.sub(r"^\[.*?\] \S+:\d+: ", "", cause)[:300])

        thread = threading.Thread(target=work, daemon=True)
        with _no_warnings():
            thread.start()
            thread.join(COMPILE_SECONDS)
        return outcome[0] if outcome else f"it takes more than {COMPILE_SECONDS} s"

    def _compile(self, constraint: Constraint) -> Any:
        match constraint.kind:
            case "schema":  # free whitespace would let a model pad until max_tokens
                return self._compiler.compile_json_schema(constraint.source, any_whitespace=False)
            case "regex":
                return self._compiler.compile_regex(constraint.source)
            case "choices":
                choices = (json.dumps(c, ensure_ascii=False) for c in json.loads(constraint.source))
                return self._compiler.compile_grammar("root ::= " + " | ".join(choices))
        return self._compiler.compile_grammar(constraint.source)

    def masks(self, rows: Sequence["Generation"]) -> np.ndarray:
        """A mask for each row's next token and for each position after one of its draft's."""
        count = sum(1 + len(row.draft) for row in rows)
        if count > len(self._bitmask):
            self._bitmask = np.empty((2 * count, self._bitmask.shape[1]), np.int32)
        masks, index = self._bitmask[:count], 0
        for row in rows:
            own = masks[index : index + 1 + len(row.draft)]
            index += len(own)
            if not row.constrained:
                own[:] = -1
                continue
            row.matcher.fill_next_token_bitmask(own, 0)
            for position, token in enumerate(row.draft, 1):
                row.matcher.accept_token(token)
                row.matcher.fill_next_token_bitmask(own, position)
            if row.draft:
                row.matcher.rollback(len(row.draft))
            own &= self._allowed
            if (opener := row.opener) is not None:
                _set(own[0], opener, True)
        return masks

    def legal_part(self, matcher: Any, draft: list[int]) -> list[int]:
        """The draft, up to the first token that the grammar refuses."""
        count = 0
        while (
            count < len(draft) and self.pieces[draft[count]] and matcher.accept_token(draft[count])
        ):
            count += 1
        matcher.rollback(count)
        return draft[:count]

    def exhausted(self, matcher: Any) -> bool:
        """Whether only a stop token can follow, so that no step need be spent on it."""
        if not matcher.is_completed():
            return False
        mask = np.empty_like(self._bitmask[:1])
        matcher.fill_next_token_bitmask(mask)
        for token in self._stops:
            _set(mask[0], token, False)
        return not (mask & self._allowed).any()


def _set(mask: np.ndarray, token: int, allowed: bool) -> None:
    words, bit = mask.view(np.uint32), np.uint32(1 << token % 32)
    words[token // 32] = words[token // 32] | bit if allowed else words[token // 32] & ~bit


@contextmanager
def _no_warnings() -> Iterator[None]:
    """xgrammar's C++ writes to stderr about keywords it ignores. Validation covers those."""
    sys.stderr.flush()
    saved = os.dup(2)
    with Path(os.devnull).open("wb") as sink:
        os.dup2(sink.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(saved, 2)
            os.close(saved)


@cache
def _without_weights(model: Model) -> Grammars:
    tokenizer = tokenizer_of(model)
    return Grammars(tokenizer, max(tokenizer.vocab.values()) + 1)


def check_constraint(
    model: Model, constraint: Constraint, grammars: Grammars | None = None
) -> None:
    try:
        (grammars or _without_weights(model)).matcher(constraint)
    except ValueError as error:
        raise JobError(": ".join(filter(None, [constraint.origin, str(error)]))) from error
