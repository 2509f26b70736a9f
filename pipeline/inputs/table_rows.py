"""From a table's records to rows, alike for CSV files and for sheets. Every cell is a string.

People put titles above a table, so its header has to be found among its first records.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice, zip_longest
from statistics import multimode
from typing import NamedTuple, TypeVar

from pipeline.feedback.wording import count
from pipeline.inputs.conversations import REQUEST_COLUMNS
from pipeline.inputs.reading import Guess, Options, Unreadable
from pipeline.records.values import Columns

T = TypeVar("T")

SAMPLE_LINES = 200  # from which the header is guessed
_SAMPLE_SIZE = 4 * 2**20  # characters, after which fewer lines will do
REPEATED_HEADER = Guess("left out, as a repeat of the header")

NumberedCells = tuple[int, list[str]]  # a record, and the line on which it starts

_MAX_TITLE_ROWS = 10
_IDENTIFIER = re.compile(r"[a-z][a-z0-9_]*")


@dataclass(frozen=True, slots=True)
class TableHead:
    line: int  # 0 if there is no header
    cells: list[str]
    titles: int = 0  # records above the header
    is_ambiguous: bool = False

    def names(self) -> list[str]:
        names = [cell.strip() for cell in self.cells]
        for name, times in Counter(filter(None, names)).items():
            if times > 1:
                raise Unreadable(f"{times} columns are named {name!r}; rename one", self.line)
        return names

    def doubt(self, options: Options) -> Guess | None:
        if self.titles:
            remedy = "" if options.in_tables else "; if that is wrong, set `input.header`"
            title = f"a title of {count(self.titles, 'line')}"
            return Guess(f"taken as the header, under {title}{remedy}")
        if self.is_ambiguous:
            remedy = "delete it" if options.in_tables else "set `input.header`"
            return Guess(f"taken as the header; if it is a title, {remedy}")
        return None


def sample_of(lines: Iterator[T], size_of: Callable[[T], int]) -> list[T]:
    """Take the first lines of a table."""
    sample = []
    size = 0
    for line in islice(lines, SAMPLE_LINES):
        sample.append(line)
        size += size_of(line)
        if size > _SAMPLE_SIZE:
            break
    return sample


def find_head(sample: list[NumberedCells], gaps: list[int], options: Options) -> TableHead:
    """`gaps` are the records with a blank line above. A given header is the first of the sample."""
    rows = [cells for _, cells in sample]
    if options.header is False:
        return TableHead(0, [f"column_{n + 1}" for n in range(min(multimode(map(len, rows))))])
    at, is_ambiguous = Header(0) if options.header else find_header(rows, gaps)
    return TableHead(*sample[at], at, is_ambiguous)


def misplaced_header(line: int, is_past_end: bool) -> Unreadable:
    cause = "the file ends before this line" if is_past_end else "this line has no names"
    return Unreadable(f"{cause}, but `input.header` puts the header here", line)


def columns_of(names: list[str], cells: list[str]) -> Columns:
    """Missing cells are empty. A column with no name is there only if its cell has a value."""
    if len(cells) == len(names) and all(names):
        return dict(zip(names, cells, strict=True))
    pairs = enumerate(zip_longest(names, cells, fillvalue=""), 1)
    return {name or f"column_{n}": cell for n, (name, cell) in pairs if name or cell.strip()}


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
        later = 1
        is_titled = not _like_prose(cells[1:2])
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
