"""Turns a `Score`'s choices, or its text, into a trie of tokens."""

import unicodedata
from collections import defaultdict
from functools import cache, lru_cache
from itertools import pairwise

from pipeline.engine.scoring.trie import Spelling, Tokens, Trie
from pipeline.records import Score
from pipeline.text.tokenizer import Tokenizer

# Unicode's punctuation, but for dashes and underscores, which join words, and opening brackets.
_CLOSING = ("Po", "Pe", "Pf")


def trie_of(score: Score, prompt: list[int], tokenizer: Tokenizer) -> Trie:
    """Raises ValueError if there is nothing to score, or no room for it after the prompt."""
    trie = _of_choices(score.choices, tokenizer) if score.choices else _of_text(score, tokenizer)
    if len(prompt) + trie.longest > tokenizer.context:
        raise ValueError(
            f"the {'longest choice' if score.choices else 'text to score'} has {trie.longest} "
            f"tokens, after {len(prompt)} of prompt; the model's context is {tokenizer.context}"
        )
    return trie


def _of_text(score: Score, tokenizer: Tokenizer) -> Trie:
    space = tokenizer.split_at_answer(score)[1] if score.messages and score.text else ""
    trusted = [
        (start + len(space), end + len(space))
        for message, start, end in score.trusted
        if message == len(score.messages)
    ]
    joined = bool(score.messages and (space or score.prefilled or tokenizer.is_raw(score)))
    tokens = tokenizer.answer(space + score.text, joined, trusted)
    if not tokens:
        raise ValueError("the text to score is empty")
    return Trie({tuple(tokens): Spelling([0])}, 1, [])


@lru_cache(maxsize=64)
def _of_choices(choices: tuple[str, ...], tokenizer: Tokenizer) -> Trie:
    """Where choices differ only by case, a spelling counts for the one that is written so."""
    written: dict[Tokens, set[int]] = defaultdict(set)
    respelled: dict[Tokens, set[int]] = defaultdict(set)
    for index, choice in enumerate(choices):
        bare = choice.lstrip(" ") or choice
        for claims, text in (
            (written, bare),
            (respelled, bare.lower()),
            (respelled, bare.capitalize()),
        ):
            for spaced in text, f" {text}":
                tokens = tokenizer.answer(spaced, joined=True)
                if not tokens:
                    raise ValueError(f"the choice {choice!r:.40} has no tokens to score")
                claims[tuple(tokens)].add(index)
    beginnings = _beginnings(choices)
    spellings = {
        tokens: Spelling(sorted(owners), must_end=bool(owners & beginnings))
        for tokens, owners in (respelled | written).items()
    }
    return Trie(spellings, len(choices), _endings(tokenizer) if beginnings else [])


def _beginnings(choices: tuple[str, ...]) -> set[int]:
    """The choices that begin another, as "1" begins "10"."""
    texts = [choice.lstrip(" ").lower() for choice in choices]
    short = {text for text, after in pairwise(sorted(set(texts))) if after.startswith(text)}
    return {index for index, text in enumerate(texts) if text in short}


@cache
def _endings(tokenizer: Tokenizer) -> list[int]:
    """The stop tokens, and those that begin with a line break or punctuation."""

    def ends(piece: str, token: int) -> bool:
        # Most of a vocabulary begins with a letter or a space, and decoding all of it is slow.
        if piece[:1] in "Ġ▁" or (piece[0].isascii() and piece[0].isalnum()):
            return False
        first = tokenizer.decode([token])[:1] or " "
        return first in "\r\n" or unicodedata.category(first) in _CLOSING

    found = {token for piece, token in tokenizer.vocab.items() if ends(piece, token)}
    return sorted(found - tokenizer.controls.tokens.keys() | tokenizer.stop_tokens)
