"""The steps that need only an expression: keep, set, explode and chunk."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import TypeVar

from pipeline.job import steps as written
from pipeline.job.job import Location
from pipeline.records import values
from pipeline.records.values import Value
from pipeline.steps.base import Context, Failed, Filtered, Step, brief
from pipeline.steps.item import Item
from pipeline.templates import expression_or_template

V = TypeVar("V", bound=Value)

# Where a text may be cut, best first: paragraph, line, sentence, word.
_BREAKS = [
    re.compile(pattern)
    for pattern in (r"\n[^\S\n]*\n", r"\n", r"[.!?][\"')\]]?\s|[\u3002\uff01\uff1f]", r"\s")
]


class Read(Step):
    """Every job's first step, at which a row that could not be read fails."""

    def apply(self, item: Item) -> None:
        if item.error:
            raise Failed(item.error)


class Keep(Step):
    def __init__(
        self, context: Context, location: Location, name: str, spec: written.KeepSpec
    ) -> None:
        super().__init__(context, location, name)
        self._test = self.expression(spec.keep, "keep")

    def apply(self, item: Item) -> None:
        if not self._test.evaluate(item):
            raise Filtered(f"not true: {self._test.source}")


class Set(Step):
    def __init__(
        self, context: Context, location: Location, name: str, spec: written.SetSpec
    ) -> None:
        super().__init__(context, location, name)
        self._value = self.compile(expression_or_template, spec.set, "set")
        self.columns[name] = {}

    def apply(self, item: Item) -> None:
        item.added[self.name] = _storable(self._value.evaluate(item))


class Splitting(Step):
    """Makes any number of pieces of a row. They share its columns, which are not copied."""

    forks = True

    def pieces(self, item: Item) -> Sequence[Value]:
        raise NotImplementedError

    def apply(self, item: Item) -> list[Item]:
        if not (pieces := self.pieces(item)):
            raise Filtered("empty")
        children = item.split(len(pieces))
        for child, piece in zip(children, pieces, strict=True):
            child.added[self.name] = piece
        return children


class Explode(Splitting):
    def __init__(
        self, context: Context, location: Location, name: str, spec: written.ExplodeSpec
    ) -> None:
        super().__init__(context, location, name)
        self._items = self.expression(spec.explode, "explode")
        self.columns[name] = {}

    def pieces(self, item: Item) -> Sequence[Value]:
        if not isinstance(pieces := self._items.evaluate(item), list):
            raise Failed(f"explode needs a list, not {brief(pieces)}")
        return _storable(pieces)


class Chunk(Splitting):
    def __init__(
        self, context: Context, location: Location, name: str, spec: written.ChunkSpec
    ) -> None:
        super().__init__(context, location, name)
        self._text = self.compile(expression_or_template, spec.chunk, "chunk")
        self._size, self._overlap = spec.size, spec.overlap
        self.columns[name] = {"type": "string"}

    def pieces(self, item: Item) -> list[str]:
        if not isinstance(text := self._text.evaluate(item), str):
            raise Failed(f"chunk needs text, not {brief(text)}")
        return list(chunks(text, self._size, self._overlap))


def chunks(text: str, size: int, overlap: int) -> Iterator[str]:
    """Pieces of at most `size` characters, each repeating up to `overlap` of the one before."""
    text, start = text.strip(), 0
    while start < len(text):
        end = len(text) if len(text) - start <= size else _cut(text, start, size, overlap)
        if piece := text[start:end].strip():
            yield piece
        word = _BREAKS[-1].search(text, end - overlap - 1, end) if overlap else None
        start = end if end == len(text) else word.end() if word else end - overlap


def _cut(text: str, start: int, size: int, overlap: int) -> int:
    """The best break that leaves a piece a quarter full, or else the last between words."""
    searches = [(pattern, max(overlap, size // 4)) for pattern in _BREAKS] + [
        (_BREAKS[-1], overlap)
    ]
    for pattern, least in searches:
        # One past the size, since a break's last space is not part of the piece.
        stop = start + size + text[start + size].isspace()
        if ends := [found.end() for found in pattern.finditer(text, start + least, stop)]:
            return ends[-1]
    return start + size


def _storable(value: V) -> V:
    try:
        return values.loads(values.dumps(value))
    except (TypeError, ValueError) as error:
        raise Failed(str(error)) from None
