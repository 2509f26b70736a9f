"""Keeps chat-control tokens in users' text as plain text.

They are hidden behind a mark that no row can guess while the template runs, and come back as
ordinary characters when the prompt is tokenized.
"""

import re
import secrets
from collections.abc import Iterable
from functools import cached_property

from tokenizers import AddedToken
from tokenizers import Tokenizer as FastTokenizer
from transformers import PreTrainedTokenizerBase

from pipeline.records.values import Value


class Controls:
    def __init__(self, hf: PreTrainedTokenizerBase, template: str) -> None:
        self._hf, self._secret = hf, secrets.token_hex(12)
        # Some models do not flag their turn markers as special, but their template spells them.
        self.tokens: dict[int, AddedToken] = {
            number: token
            for number, token in hf.added_tokens_decoder.items()
            if token.special or (token.content.strip() and token.content in template)
        }
        texts = {token.content for token in self.tokens.values()}
        self._any, self.guarded = _either(texts), _either(texts - {"<think>", "</think>"})
        self.special = _either(token.content for token in self.tokens.values() if token.special)

    def hide_all(self, text: str) -> str:
        """Even <think>, which `hide` leaves for the templates that look for it in an answer."""
        return self._any.sub(self._hidden, text)

    def hide(self, value: Value, trusted: Iterable[tuple[int, ...]] = ()) -> Value:
        """All but those in the trusted spans of a text."""

        def hidden(found: re.Match[str]) -> str:
            if any(start <= found.start() and found.end() <= end for start, end in trusted):
                return found[0]
            return self._hidden(found)

        if isinstance(value, str):
            return self.guarded.sub(hidden, value)
        if isinstance(value, dict):
            return {self.guarded.sub(hidden, key): self.hide(item) for key, item in value.items()}
        return [self.hide(item) for item in value] if isinstance(value, list) else value

    def first_in(self, text: str) -> str | None:
        """The one that the text begins with, after any spaces."""
        found = self._any.match(text.lstrip())
        return found[0] if found else None

    def are_hidden_in(self, text: str) -> bool:
        return self._secret in text

    def encode(self, text: str) -> list[int]:
        """In one piece where it can be, since a token may take the spaces beside it."""
        if hasattr(self._hf, "backend_tokenizer"):
            fast, originals = self._renamed
            text = self._reveal(self._any.sub(lambda found: self._alias(found[0]), text))
            tokens = fast.encode(text, add_special_tokens=False).ids
            return [originals.get(token, token) for token in tokens]
        return [
            token
            for place, piece in enumerate(self._any.split(text))
            for token in self._hf.encode(
                self._reveal(piece), add_special_tokens=False, split_special_tokens=not place % 2
            )
        ]

    def _hidden(self, found: re.Match[str]) -> str:
        return self._secret + found[0].encode().hex() + self._secret

    def _reveal(self, text: str) -> str:
        parts = text.split(self._secret)
        parts[1::2] = [bytes.fromhex(part).decode() for part in parts[1::2]]
        return "".join(parts)

    def _alias(self, control: str) -> str:
        return f"<{self._secret[::-1]}{control.encode().hex()}>"

    @cached_property
    def _renamed(self) -> tuple[FastTokenizer, dict[int, int]]:
        """A tokenizer that knows each control token only by an alias, and the aliases' ids."""
        fast = FastTokenizer.from_str(self._hf.backend_tokenizer.to_str())
        fast.add_special_tokens([token.content for token in self.tokens.values()])
        fast.encode_special_tokens = True
        aliases = {
            number: AddedToken(
                self._alias(t.content), lstrip=t.lstrip, rstrip=t.rstrip, normalized=t.normalized
            )
            for number, t in self.tokens.items()
        }
        fast.add_tokens(list(aliases.values()))
        vocab = fast.get_vocab()
        return fast, {vocab[alias.content]: number for number, alias in aliases.items()}


def _either(texts: Iterable[str]) -> re.Pattern[str]:
    pattern = "|".join(map(re.escape, sorted(texts, key=len, reverse=True)))
    return re.compile(f"({pattern or '(?!)'})")
