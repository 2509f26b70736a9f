"""Texts that share a run of words."""

from __future__ import annotations

import unicodedata
from collections.abc import Iterator
from functools import cached_property

import regex

from pipeline.steps.base import brief
from pipeline.steps.dedup.index import Passage, TextIndex, encoded
from pipeline.store import Store

# Chinese and Japanese have no spaces, so each of their characters counts as a word.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}"
_WORD = regex.compile(rf"[{_UNSPACED}]|[[\p{{L}}\p{{M}}\p{{N}}]--[{_UNSPACED}]]+", regex.V1)
# What does not end a word: the marks in "don't" and "80,000", and soft hyphens.
_INSIDE_WORD = regex.compile(r"(?<=\w)['\u2019\u02bc](?=\w)|(?<=\d)[.,](?=\d)|\p{Cf}")
_MARKS = regex.compile(r"[\p{P}\p{S}]")


class NgramIndex(TextIndex):
    """A shorter text is one run. If it is a reference, that run may lie anywhere in a row."""

    def __init__(self, store: Store, step: str, size: int, has_references: bool) -> None:
        super().__init__(store, step)
        self.method = f"a shared run of {size} words"
        self._size, self._has_references = size, has_references

    def find(self, passage: Passage) -> str | None:
        words = words_of(passage.text)
        for size in sorted({min(self._size, len(words)), *self._short_sizes} - {0}, reverse=True):
            runs = {self._hash(encoded(run)): run for run in _runs(words, size)}
            if found := self._store.seen.first_shared(list(runs), before=passage.sort_key):
                row, shared = found
                return f"shares words with {row}: {brief(runs[shared], 160)}"
        return None

    def add(self, passage: Passage) -> None:
        texts = {passage.text}
        if self._has_references:  # a copy may have lost its marks: "1/3" as "13", or as "1 3"
            texts |= {_MARKS.sub(gap, passage.text) for gap in ("", " ")}
        hashes = set[int]()
        for words in filter(None, map(words_of, texts)):
            size = min(self._size, len(words))
            hashes.update(self._hash(encoded(run)) for run in _runs(words, size))
            if self._has_references and size not in (self._size, *self._short_sizes):
                self._short_sizes.append(size)
                self._store.facts.write(self._step, self._short_sizes)
        self._store.seen.add(list(hashes), passage.sort_key, passage.row, b"")

    @cached_property
    def _short_sizes(self) -> list[int]:
        """How many words the shorter references have."""
        return self._store.facts.read(self._step, []) if self._has_references else []


def words_of(text: str) -> list[str]:
    return _WORD.findall(_INSIDE_WORD.sub("", unicodedata.normalize("NFKC", text).casefold()))


def _runs(words: list[str], size: int) -> Iterator[str]:
    return (" ".join(words[start : start + size]) for start in range(len(words) - size + 1))
