"""From a table's records to rows, alike for CSV files and for sheets. Every cell is a string."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice, zip_longest
from statistics import multimode
from typing import TypeVar

from pipeline.feedback.wording import count
from pipeline.inputs.csv_header import Header, find_header
from pipeline.inputs.reading import Guess, Options, Unreadable
from pipeline.records.values import Columns

T = TypeVar("T")

SAMPLE_LINES = 200  # from which the header is guessed
_SAMPLE_SIZE = 4 * 2**20  # characters, after which fewer lines will do
REPEATED_HEADER = Guess("left out, as a repeat of the header")

NumberedCells = tuple[int, list[str]]  # a record, and the line on which it starts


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
