"""What dooms an answer, as plain values that travel with a request.

If a condition holds of a text, it holds of every text that begins with it. Its `shortfall` is the
fewest characters that must follow before it can hold, which is 0 if it does.
"""

from __future__ import annotations

import functools
import json
import math
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass

from jinja2.filters import do_wordcount

from pipeline.records import values
from pipeline.records.values import Columns, Value
from pipeline.templates.clauses import Clause, clauses_of
from pipeline.templates.compiled import Condition, RenderError

# By the names of their filters and methods. Each leaves a beginning the beginning of the whole.
FOLDS: dict[str, Callable[[str], str]] = {
    "lower": str.lower,
    "upper": str.upper,
    "casefold": str.casefold,
    "trim": str.strip,
    "strip": str.strip,
}
# One more character adds at most one to each.
MEASURES: dict[str, Callable[[str], int]] = {
    "characters": len,
    "words": do_wordcount,
    "split": lambda text: len(text.split()),
    "splitlines": lambda text: len(text.splitlines()),
}

_NAME = re.compile(r'\s*[{,]\s*("(?:[^"\\]|\\.)*")\s*:\s*')
_AFTER_VALUE = re.compile(r"[\s,}]")
_DECODER = json.JSONDecoder()


@dataclass(frozen=True, slots=True)
class TooManyTokens:
    most: int

    def shortfall(self, text: str) -> float:
        return math.inf


@dataclass(frozen=True, slots=True)
class TooLong:
    folds: tuple[str, ...]
    measure: str
    most: int

    def shortfall(self, text: str) -> float:
        size = MEASURES[self.measure](_folded(text, self.folds))
        # White space at its end is not counted yet, but will be.
        trailing = len(text) - len(text.rstrip())
        return max(self.most + 1 - size - trailing, 1) if size <= self.most else 0


@dataclass(frozen=True, slots=True)
class HasText:
    """It holds one of the texts that it must not, or begins with one."""

    folds: tuple[str, ...]
    texts: tuple[str, ...]
    at_start: bool = False

    def shortfall(self, text: str) -> float:
        text = _folded(text, self.folds)
        if self.at_start:
            return 0 if text.startswith(self.texts) else 1
        return 0 if any(each in text for each in self.texts) else 1


@dataclass(frozen=True, slots=True)
class FieldsFail:
    """A clause is false of the fields that a JSON object has so far."""

    source: str
    number: int  # among the condition's clauses
    column: str
    fields: tuple[str, ...]
    row: bytes  # the other columns that it reads, packed

    def shortfall(self, text: str) -> float:
        written = whole_fields(text, self.fields)
        if not written.keys() >= set(self.fields):
            return 1
        columns: Columns = values.loads(self.row)
        with suppress(RenderError):
            if not _clause(self.source, self.number).evaluate(
                _Row(columns | {self.column: written})
            ):
                return 0
        return math.inf


StopCondition = TooManyTokens | TooLong | HasText | FieldsFail


@dataclass(frozen=True, slots=True)
class AnyOf:
    """A request's `Doom`."""

    each: tuple[StopCondition, ...]

    @property
    def most_tokens(self) -> float:
        limits = [each.most for each in self.each if isinstance(each, TooManyTokens)]
        return min(limits, default=math.inf)

    def shortfall(self, text: str) -> float:
        return min(each.shortfall(text) for each in self.each)

    def is_met(self, text: str, tokens: int) -> bool:
        return tokens > self.most_tokens or not self.shortfall(text)


@dataclass(slots=True)
class _Row:
    columns: Columns
    identity: object = None

    def lookup(self, name: str) -> Value:
        return self.columns[name]


@functools.lru_cache(maxsize=256)
def _clause(source: str, number: int) -> Clause:
    return clauses_of(Condition(source, "keep"))[number]


def _folded(text: str, folds: tuple[str, ...]) -> str:
    for fold in folds:
        text = FOLDS[fold](text)
    return text


def whole_fields(text: str, until: Collection[str] = ()) -> Columns:
    """The first fields of an object that is being written, or only until it has given those."""
    fields: Columns = {}
    end = 0
    while name := _NAME.match(text, end):
        try:
            key = json.loads(name[1])
            value, end = _DECODER.raw_decode(text, name.end())
        except (ValueError, RecursionError):
            break
        if text[end - 1].isdigit() and not _AFTER_VALUE.match(text, end):
            break  # a number may go on
        fields[key] = value
        if until and all(each in fields for each in until):
            break
    return fields
