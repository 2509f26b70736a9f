"""Finds a text's Markdown tables, so that `chunk` can cut between rows and repeat a header."""

from __future__ import annotations

import re
from array import array
from bisect import bisect_left, bisect_right
from functools import cached_property

CODE_BLOCK = r"^(```|~~~)(?s:.*?)(?:^\1|\Z)"

_ROW = r"[^\n|]*+\|.*+"
_DASHES = r"[ \t]*+:?-++:?[ \t]*+"
_RULE = rf"(?=[^\n|]*+\|)[ \t>]*+\|?{_DASHES}(?:\|{_DASHES})*+\|?[ \t\r]*+$"
# A row above a rule is the header of the next table.
_CODE_OR_TABLE = re.compile(
    rf"{CODE_BLOCK}|^(?P<header>{_ROW}\n{_RULE})(?P<body>(?:\n{_ROW}(?!\n{_RULE}))++)", re.MULTILINE
)
_ROW_START = re.compile(r"\n\s*+")
_CELL_BORDER = re.compile(r"(?<!\\)\|")
_WIDEST_MARGIN = 200  # of spaces around a row. To look further for each piece would be quadratic


class Table:
    """Its places are those in the whole text. A row starts at its first character that shows."""

    def __init__(self, found: re.Match[str]) -> None:
        self._text = found.string
        self.start = found.start()
        self.end = found.start("body") + len(found["body"].rstrip())
        header = found["header"].strip()
        # Some writers pad every cell to its column's width.
        unpadded = re.sub("-{4,}", "---", re.sub(" {2,}", " ", header))
        self.headers = [f"{header}\n", f"{unpadded}\n"]
        starts = _ROW_START.finditer(self._text, found.start("body"), self.end)
        self._rows = array("q", (each.end() for each in starts))
        self.body = self._rows[0]

    def is_inside_row(self, position: int) -> bool:
        """Whether a cut there parts a row, or the header from the first row."""
        position = self._past_spaces(position)
        return position <= self.body or position != self.row_start(position)

    def row_start(self, position: int) -> int:
        """The last place for a cut up to there. The first row goes with the header."""
        position = self._past_spaces(position)
        if position >= self.end:
            return self.end
        row = bisect_right(self._rows, position) - 1
        return self._rows[row] if row > 0 else self.start

    def next_row(self, position: int) -> int:
        """The start of the first row from there on, or the table's end."""
        row = bisect_left(self._rows, position)
        return self._rows[row] if row < len(self._rows) else self.end

    def row_end(self, position: int) -> int:
        end = self.next_row(self._past_spaces(position) + 1)
        start = max(end - _WIDEST_MARGIN, position)
        return start + len(self._text[start:end].rstrip())

    def is_in_body(self, position: int) -> bool:
        return self._past_spaces(position) >= self.body

    def skipped_cells(self, position: int) -> str:
        """Empty cells, which keep the rest of a row that was cut under the right columns."""
        row = self._rows[bisect_right(self._rows, self._past_spaces(position)) - 1]
        borders = bisect_left(self._borders, position) - bisect_left(self._borders, row)
        return "| " * borders

    @cached_property
    def _borders(self) -> array[int]:
        found = _CELL_BORDER.finditer(self._text, self.body, self.end)
        return array("q", (each.start() for each in found))

    def _past_spaces(self, position: int) -> int:
        ahead = self._text[position : min(position + _WIDEST_MARGIN, self.end)]
        return position + len(ahead) - len(ahead.lstrip())


class Tables:
    def __init__(self, text: str) -> None:
        found = _CODE_OR_TABLE.finditer(text) if "|" in text else ()
        self._tables = [Table(each) for each in found if each["header"]]

    def around(self, position: int) -> Table | None:
        """The one that a cut there would part."""
        at = bisect_left(self._tables, position, key=lambda table: table.start) - 1
        return self._tables[at] if at >= 0 and position < self._tables[at].end else None
