"""How alike the rows are: the pairs on each side of a `dedup`'s threshold, and their wording."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING

from pipeline.records.rows import DuplicateCheck
from pipeline.records.values import caseless
from pipeline.report.profiles import Shown

if TYPE_CHECKING:
    from pipeline.store import NearPair, Store

PAIRS = 6
_LEAST_TEXTS, _LEAST_WORDS = 10, 4  # a column with less says nothing of variety


@dataclass(frozen=True, slots=True)
class NearThreshold:
    check: DuplicateCheck
    similarities: list[float]
    dropped: list[NearPair]
    kept: list[NearPair]


def thresholds(store: Store) -> list[NearThreshold]:
    found, neighbours = [], store.neighbours
    checks = store.facts.checks
    for each in checks:
        key, threshold = each["key"], each["threshold"]
        if threshold and (similarities := neighbours.similarities(key)):
            sides = (neighbours.beside(key, threshold, above, PAIRS) for above in (True, False))
            found.append(NearThreshold(each, similarities, *sides))
    return found


@dataclass(frozen=True, slots=True)
class Variety:
    column: str
    distinct: float  # the share of its runs of three words that differ, known as distinct-3
    openings: list[tuple[str, float]]  # the commonest first three words, with their shares


def variety(samples: list[Shown]) -> list[Variety]:
    """From a sample of fixed size, since the share of distinct runs falls as any dataset grows."""
    columns: dict[str, list[list[str]]] = {}
    for name, text, _ in (cell for sample in samples for cell in sample.cells):
        columns.setdefault(name, []).append(caseless(text).split())
    return [
        _variety(name, texts)
        for name, texts in columns.items()
        if len(texts) >= _LEAST_TEXTS and sum(map(len, texts)) >= _LEAST_WORDS * len(texts)
    ]


def _variety(column: str, texts: list[list[str]]) -> Variety:
    runs = [run for words in texts for run in zip(words, words[1:], words[2:], strict=False)]
    openings = Counter(" ".join(words[:3]) for words in texts).most_common(3)
    shares = [(opening, times / len(texts)) for opening, times in openings if times > 1]
    return Variety(column, len(set(runs)) / len(runs), shares)
