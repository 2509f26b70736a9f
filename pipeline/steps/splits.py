"""The steps that split a row: `n`, `explode` and `chunk`."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from pipeline.job import steps as written
from pipeline.job.job import Location
from pipeline.records.values import Value
from pipeline.steps.base import Context, Failed, Filtered, Step, brief, storable
from pipeline.steps.item import Item
from pipeline.templates import expression_or_template

# Where a text may be cut, best first: paragraph, line, sentence, word.
_BREAKS = [
    re.compile(pattern)
    for pattern in (r"\n[^\S\n]*\n", r"\n", r"[.!?][\"')\]]?\s|[\u3002\uff01\uff1f]", r"\s")
]


class Splitting(Step):
    """Replaces a row with several."""

    to_collect = 0  # how many steps ahead the `collect` is that closes this split, if one does

    def children(self, item: Item) -> list[Item]:
        raise NotImplementedError

    def apply(self, item: Item) -> list[Item]:
        return self.with_whole(item, self.children(item), item.step)

    def with_whole(self, item: Item, children: list[Item], at: int) -> list[Item]:
        """The row itself goes ahead to its `collect`, and waits there for its children."""
        if not self.to_collect:
            return children
        whole = item.jump(len(children), at + self.to_collect)
        whole.is_collecting, whole.first_step = True, whole.step + 1
        return [*children, whole]


class Pieces(Splitting):
    """Makes any number of pieces of a row. They share its columns, which are not copied."""

    fan_out = None

    def pieces(self, item: Item) -> Sequence[Value]:
        raise NotImplementedError

    def children(self, item: Item) -> list[Item]:
        if not (pieces := self.pieces(item)):
            raise Filtered("empty")
        children = item.split(len(pieces), replacing=self.name)
        for child, piece in zip(children, pieces, strict=True):
            self.put(child, piece)
        return children


class Explode(Pieces):
    def __init__(
        self, context: Context, location: Location, name: str, spec: written.ExplodeSpec
    ) -> None:
        super().__init__(context, location, name)
        self._items = self.expression(spec.explode, "explode")
        self.columns[name] = {}

    def pieces(self, item: Item) -> Sequence[Value]:
        if not isinstance(pieces := self._items.evaluate(item), list):
            raise Failed(f"explode needs a list, not {brief(pieces)}")
        return storable(pieces)


class Chunk(Pieces):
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
