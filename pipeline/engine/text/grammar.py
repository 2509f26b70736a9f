"""Constraints as xgrammar matchers, and the token masks that they give."""

from __future__ import annotations

import json
import math
import os
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from pipeline.engine.text.prompts import Tokenizer, tokenizer_of
from pipeline.engine.text.shortest import shortest_lengths
from pipeline.feedback.errors import JobError
from pipeline.feedback.notices import Tell
from pipeline.records import Constraint, Model

if TYPE_CHECKING:
    import xgrammar

COMPILE_SECONDS = 60
LONGEST_FORCED = 100_000  # characters: a grammar that could force more gets no jump-forward


class _Compiled(NamedTuple):
    grammar: xgrammar.CompiledGrammar
    jumps: bool


class Grammars:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int, warn: Tell) -> None:
        """`vocab_size` is the logits' width, which may exceed the tokenizer's."""
        import xgrammar  # brings torch, so only a job with a constraint pays for it

        self._xgrammar, self._warn = xgrammar, warn
        self.stops = sorted(token for token in tokenizer.stop_tokens if token < vocab_size)
        info = xgrammar.TokenizerInfo.from_huggingface(
            tokenizer.hf, vocab_size=vocab_size, stop_token_ids=self.stops or None
        )
        self._compiler = xgrammar.GrammarCompiler(info, cache_limit_bytes=1 << 28)
        self.pieces: list[bytes] = info.decoded_vocab
        # A grammar sees a control token as the text that spells it, so a string could hold one.
        self.allowed = np.full(-(-vocab_size // 32), -1, np.int32)
        for token, added in tokenizer.hf.added_tokens_decoder.items():
            if added.special and token < vocab_size and token not in self.stops:
                _set(self.allowed, token, False)
        self._compiled = lru_cache(maxsize=128)(self._compile_in_time)

    def matcher(self, constraint: Constraint) -> Matcher:
        """Raises ValueError for a constraint that does not compile."""
        compiled = self._compiled(constraint)
        if isinstance(compiled, str):
            raise ValueError(f"the {constraint.kind} cannot be compiled: {compiled}")
        return Matcher(self, self._xgrammar.GrammarMatcher(compiled.grammar), compiled.jumps)

    def _compile_in_time(self, constraint: Constraint) -> _Compiled | str:
        """The grammar, or what is wrong with it. xgrammar has no timeout, hence the thread."""
        outcome: list[_Compiled | str] = []

        def work() -> None:
            try:
                compiled = self._compile(constraint)
                lengths = shortest_lengths(str(compiled.grammar))
                if math.isinf(lengths.get("root", 0)):
                    raise ValueError("it requires itself, so no answer could ever end")
                outcome.append(_Compiled(compiled, max(lengths.values()) <= LONGEST_FORCED))
            except (RuntimeError, ValueError) as error:
                cause = str(error).strip().partition("\n")[0]
                outcome.append(re.sub(r"^\[.*?\] \S+:\d+: ", "", cause)[:300])

        thread = threading.Thread(target=work, daemon=True)
        with _no_warnings():
            thread.start()
            thread.join(COMPILE_SECONDS)
        return outcome[0] if outcome else f"it takes more than {COMPILE_SECONDS} s"

    def _compile(self, constraint: Constraint) -> xgrammar.CompiledGrammar:
        match constraint.kind:
            case "schema":  # free whitespace would let a model pad until max_tokens
                return self._compiler.compile_json_schema(constraint.source, any_whitespace=False)
            case "regex":
                return self._compiler.compile_regex(constraint.source)
            case "choices":
                choices = (json.dumps(c, ensure_ascii=False) for c in json.loads(constraint.source))
                return self._compiler.compile_grammar("root ::= " + " | ".join(choices))
        return self._compiler.compile_grammar(constraint.source)


class Matcher:
    """One answer's place in its grammar."""

    def __init__(self, grammars: Grammars, matcher: xgrammar.GrammarMatcher, jumps: bool) -> None:
        self._grammars, self._matcher, self._jumps = grammars, matcher, jumps
        self.pieces = grammars.pieces

    def accept(self, token: int) -> bool:
        return self._matcher.accept_token(token)

    @property
    def completed(self) -> bool:
        return self._matcher.is_completed()

    @property
    def exhausted(self) -> bool:
        """Whether only a stop token can follow, so that no step need be spent on it."""
        if not self.completed:
            return False
        mask = np.empty_like(self._grammars.allowed[None])
        self.fill(mask, [], None)
        for token in self._grammars.stops:
            _set(mask[0], token, False)
        return not mask.any()

    def forced_text(self) -> str:
        try:
            return self._matcher.find_jump_forward_string() if self._jumps else ""
        except (UnicodeDecodeError, ValueError):  # the answer is in the middle of a character
            return ""

    def legal_part(self, draft: list[int]) -> list[int]:
        """The draft, up to the first token that the grammar refuses."""
        return draft[: sum(1 for _ in self._follow(draft))]

    def fill(self, masks: np.ndarray, draft: list[int], also: int | None) -> None:
        """The mask for the next token, which may `also` be one more, and for each after a draft's.

        Those after a token that the grammar refuses are left alone: their draws are never used.
        """
        self._matcher.fill_next_token_bitmask(masks, 0)
        for position in self._follow(draft):
            self._matcher.fill_next_token_bitmask(masks, position)
        masks &= self._grammars.allowed
        if also is not None:
            _set(masks[0], also, True)

    def _follow(self, draft: list[int]) -> Iterator[int]:
        """Accept each legal token and yield how many are in. At the end, take them all back."""
        count = 0
        for token in draft:
            if token in self._grammars.stops or not self.pieces[token] or not self.accept(token):
                break
            count += 1
            yield count
        if count:
            self._matcher.rollback(count)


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


def without_weights(model: Model, warn: Tell) -> Grammars:
    tokenizer = tokenizer_of(model)
    return Grammars(tokenizer, max(tokenizer.vocab.values()) + 1, warn)


def check_constraint(grammars: Grammars, constraint: Constraint) -> None:
    try:
        grammars.matcher(constraint)
    except ValueError as error:
        raise JobError(": ".join(filter(None, [constraint.origin, str(error)]))) from error
