"""Which of a table's first records is its header. People put titles above it."""

from __future__ import annotations

import re
from collections import Counter
from typing import NamedTuple

from pipeline.inputs.conversations import REQUEST_COLUMNS

_MAX_TITLE_ROWS = 10
_IDENTIFIER = re.compile(r"[a-z][a-z0-9_]*")


class Header(NamedTuple):
    at: int
    is_ambiguous: bool = False  # a later record could be the header, and is taken as a row


def find_header(rows: list[list[str]], gaps: list[int]) -> Header:
    """`gaps` are the records that have a blank line above them."""
    width = Counter(map(len, reversed(rows))).most_common(1)[0][0]
    top = range(min(_MAX_TITLE_ROWS, len(rows) - 1))
    if width == 1:
        return _of_one_column([cells[0] for cells in rows], len(top), gaps)
    filled = [sum(bool(cell.strip()) for cell in cells) for cells in rows]

    def is_as_wide_as_the_table(index: int) -> bool:
        # pandas leaves its index column unnamed, and a spreadsheet pads a title with empty cells.
        named = filled[index] + (not rows[index][0].strip())
        widest = max(filled[index + 1 : index + 1 + _MAX_TITLE_ROWS])
        return named >= widest or (len(rows[index]) == width and named > max(1, widest // 2))

    at = next((i for i in top if names_request(rows[i]) or is_as_wide_as_the_table(i)), 0)
    if not at or at in gaps or names_request(rows[at]):
        return Header(at)
    # Unquoted separators in text also make rows look wider than the header above them.
    if filled[0] > 1:
        is_row = _like_prose(rows[at]) or rows[at][0].isdigit()
    else:
        is_row = len(rows[0]) == 1 == len(rows[0][0].split()) and _like_prose(rows[at])
    return Header(0, is_ambiguous=True) if is_row else Header(at)


def _of_one_column(cells: list[str], top: int, gaps: list[int]) -> Header:
    """A title is as wide as this table, so only a name or a gap gives it away.

    The header is among the `top` cells.
    """
    first = next((i for i in range(top) if not cells[i].startswith(("# ", "```"))), 0)
    later = next((i for i in range(top) if names_request([cells[i]])), None)
    if later is not None:
        is_titled = later <= first + 1 or later in gaps or " " in cells[first].strip()
    elif gaps == [1] and top > 1:
        later, is_titled = 1, not _like_prose(cells[1:2])
    else:
        return Header(first)
    # A title is seldom spelled like `town`, and a header seldom like the values under it.
    is_value = _spelling(cells[later]) in map(_spelling, cells[later + 1 :])
    if later > first and is_value and _IDENTIFIER.fullmatch(cells[first].strip()):
        is_titled = False
    return Header(later) if is_titled else Header(first, is_ambiguous=True)


def _spelling(cell: str) -> tuple[bool, bool, bool]:
    """Whether it starts in lower case, starts with a digit, and has several words."""
    text = cell.strip()
    return text[:1].islower(), text[:1].isdigit(), " " in text


def names_request(cells: list[str]) -> bool:
    return any(cell.strip().casefold() in REQUEST_COLUMNS for cell in cells)


def _like_prose(cells: list[str]) -> bool:
    return any(cell.startswith(" ") or cell.endswith((".", "?", "!")) for cell in cells)
