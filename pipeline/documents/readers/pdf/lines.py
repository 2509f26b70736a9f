"""Groups phrases into lines, and joins lines into running text."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import pairwise

import regex

from pipeline.documents.readers.pdf.spans import Span

Line = list[Span]  # in reading order

_LEVEL = 0.4  # ems by which the baselines of one line may differ
_UNSPACED = regex.compile(
    r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\u3000-\u303f\u30fc\uff00-\uff65]"
)
_WORD = regex.compile(r"\p{L}+(?:-\p{L}+)*")
_BROKEN = regex.compile(r"(?r)(-?)(\p{L}+)[-\u2010]$")
_LETTERS = regex.compile(r"(\p{L}+)(-?)")
_JOINING_MARK = regex.compile(r"\S[-\u2010\u2013\u2014/]")
_ADDED_HYPHEN = "\u2010"
_CONJUNCTIONS = {"and", "or", "to", "und", "oder", "et", "ou"}  # as in "pre- and post-war"
_HYPHENATED_PREFIXES = {"non", "self", "well", "cross", "half", "quasi"}


def lines_of(phrases: Iterable[Span]) -> list[Line]:
    lines: list[Line] = []
    for phrase in sorted(phrases, key=lambda phrase: phrase.baseline):
        first = lines[-1][0] if lines else None
        if first and phrase.baseline - first.baseline < _LEVEL * max(first.size, phrase.size):
            lines[-1].append(phrase)
        else:
            lines.append([phrase])
    return [sorted(line, key=lambda phrase: phrase.left) for line in lines]


def text_of(line: Line) -> str:
    return " ".join(phrase.text for phrase in line)


class Spelling:
    """Whether a hyphen at a line's end is the word's own, by the document's other words."""

    def __init__(self, phrases: list[Span]) -> None:
        texts = [phrase.text.lower() for phrase in phrases]
        halves = []
        for at, (text, following) in enumerate(pairwise(texts)):
            head = _BROKEN.search(text) if text.endswith("-") else None
            if head and (tail := _LETTERS.match(following)):
                halves.append((head[2], tail[1]))
                texts[at] = texts[at].removesuffix(head[0])
                texts[at + 1] = following[tail.end() :]
        self._words = set(_WORD.findall(" ".join(set(" ".join(texts).split()))))
        for compound in [word.split("-") for word in self._words if "-" in word]:
            self._words.update(compound, map("-".join, pairwise(compound)))
        # Browsers and word processors break a line only at a word's own hyphen.
        broken = sum(head + tail in self._words for head, tail in halves)
        own = sum(self._is_compound(head, tail) for head, tail in halves)
        self._breaks_words = broken > 0 or own < len(halves) / 2
        # Where a browser does break a word, it draws a hyphen that is found nowhere else.
        self._has_added_hyphens = not any(_ADDED_HYPHEN in text[:-1] for text in texts)

    def joined(self, lines: Iterable[str]) -> str:
        texts = list(lines)
        return "".join(self._ended(a, b) for a, b in pairwise(texts)) + "".join(texts[-1:])

    def _ended(self, line: str, following: str) -> str:
        if _JOINING_MARK.fullmatch(line[-2:]):
            head = _BROKEN.search(line)
            tail = _LETTERS.match(following)
            if not (head and tail):
                return line
            if line.endswith(_ADDED_HYPHEN) and self._has_added_hyphens:
                return line[:-1]
            if (
                tail[1] in _CONJUNCTIONS
                and not tail[2]
                and head[2].lower() + tail[1] not in self._words
            ):
                return line + " "
            return line[:-1] if self._is_one_word(head[2], tail[1]) else line
        if _UNSPACED.match(line[-1]) and _UNSPACED.match(following):
            return line
        return line + " "

    def _is_one_word(self, head: str, tail: str) -> bool:
        is_same_case = tail.isupper() if head.isupper() else tail.islower()
        head = head.lower()
        tail = tail.lower()
        if f"{head}-{tail}" in self._words:
            return False
        if head + tail in self._words:
            return True
        return self._breaks_words and is_same_case and not self._is_compound(head, tail)

    def _is_compound(self, head: str, tail: str) -> bool:
        if f"{head}-{tail}" in self._words or head in _HYPHENATED_PREFIXES or len(head) == 1:
            return True
        return all(len(half) > 3 and half in self._words for half in (head, tail))
