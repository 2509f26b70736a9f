"""A step's answers beside their gold, gathered in one pass with a few bytes kept for each."""

from __future__ import annotations

import math
import struct
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.metrics.marks import origin
from pipeline.metrics.matching import as_number, is_empty, is_missing, matches, normal_form, parsed
from pipeline.records.rows import Mark
from pipeline.records.values import Columns, Value, abridged

MAX_LABELS = 300
MAX_FIELDS = 100
MISTAKES = 10
UNANSWERED = -1  # in place of an answer's hash, which is never -1
NOTHING = "(nothing)"  # in place of a field that is null or empty, where that is the right value
_SPELLINGS = 1000

_COLUMNS = {
    "origin": "q",
    "weight": "I",
    "right": "?",
    "gold": "q",  # this and the next are hashes of the normal form
    "answer": "q",
    "gold_number": "d",  # NaN, here and below, where there is none
    "answer_number": "d",
    "confidence": "d",
}
_RECORD = struct.Struct("=" + "".join(_COLUMNS.values()))

Table = NDArray[np.void]  # with those columns


class WrongAnswer(NamedTuple):
    """The worst is the surest, and then the furthest off."""

    severity: tuple[float, float, bool, int]
    position: int
    gold: Value
    answer: Value
    confidence: float | None


class Predictions:
    """Of a step, or of one field of its objects."""

    def __init__(self, max_fields: int = MAX_FIELDS) -> None:
        self.fields: dict[str, Predictions] = {}
        self.labels: dict[int, str] | None = {}  # as first spelled; None once they are no labels
        self.answers: dict[int, str] = {}  # the first few that differ
        self._records = bytearray()
        self._worst: dict[int, WrongAnswer] = {}  # one at most for each input row
        self._max_fields = max_fields  # which its fields share for their own

    @property
    def table(self) -> Table:
        return np.frombuffer(self._records, np.dtype(list(_COLUMNS.items())))

    @property
    def mistakes(self) -> list[WrongAnswer]:
        return sorted(self._worst.values(), reverse=True)

    def add(self, position: int, mark: Mark) -> None:
        self._add(position, mark, parsed(mark["gold"]), parsed(mark["value"]))

    def _add(self, position: int, mark: Mark, gold: Value, answer: Value) -> None:
        if is_missing(gold):
            return
        gold_hash = hash(normal_form(gold))
        answer_hash = UNANSWERED if answer is None else hash(normal_form(answer))
        right = matches(gold, answer) if isinstance(gold, dict) else gold_hash == answer_hash
        wanted, given, confidence = _float(gold), _float(answer), mark["confidence"]
        self._records += _RECORD.pack(
            *(origin(mark), mark["weight"], right, gold_hash, answer_hash),
            *(wanted, given, math.nan if confidence is None else confidence),
        )
        self._note_spellings(gold_hash, gold, answer_hash, answer)
        if not right:
            error = 0 if math.isnan(wanted - given) else abs(wanted - given)
            severity = confidence or 0, error, answer is not None, -len(self._records)
            self._note_mistake(WrongAnswer(severity, position, gold, answer, confidence))
        if isinstance(gold, dict):
            self._add_fields(position, mark, gold, answer)

    def _add_fields(self, position: int, mark: Mark, gold: Columns, answer: Value) -> None:
        for name, part in gold.items():
            if name not in self.fields and len(self.fields) < self._max_fields:
                self.fields[name] = Predictions(self._max_fields // max(len(gold), 2))
            if name in self.fields:
                self.fields[name]._add(position, mark, *_field(part, answer, name))

    def _note_mistake(self, wrong: WrongAnswer) -> None:
        self._worst[wrong.position] = max(wrong, self._worst.get(wrong.position, wrong))
        if len(self._worst) > MISTAKES:
            del self._worst[min(self._worst.values()).position]

    def _note_spellings(self, gold_hash: int, gold: Value, answer_hash: int, answer: Value) -> None:
        if self.labels is not None and gold_hash not in self.labels:
            self.labels[gold_hash] = abridged(gold, 80).strip()
            if len(self.labels) > MAX_LABELS or isinstance(gold, dict | list):
                self.labels = None
        if (
            answer is not None
            and answer_hash not in self.answers
            and len(self.answers) < _SPELLINGS
        ):
            self.answers[answer_hash] = abridged(answer, 80).strip()


def _field(gold: Value, answer: Value, name: str) -> tuple[Value, Value]:
    """The gold of one field, and what the whole answer gives for it."""
    given = answer.get(name) if isinstance(answer, dict) else None
    if isinstance(answer, dict) and is_empty(gold) and is_empty(given):
        return NOTHING, NOTHING
    return NOTHING if is_missing(gold) else gold, given


def _float(value: Value) -> float:
    return math.nan if (number := as_number(value)) is None else float(number)
