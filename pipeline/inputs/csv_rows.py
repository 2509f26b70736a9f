"""CSV and TSV as spreadsheets save them. Every cell is a string."""

from __future__ import annotations

import csv
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from statistics import multimode
from typing import Literal, TextIO

from pipeline.feedback.wording import count
from pipeline.inputs import reading
from pipeline.inputs.csv_header import Header, find_header, names_request
from pipeline.inputs.reading import Entry, Guess, Options, Unreadable, lines, open_text
from pipeline.records.values import Columns
from pipeline.system.encoding import is_text

_SEPARATORS = ",;\t|"
_SAMPLE_LINES = 200
_DECLARATION = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)  # Excel's own first line

_Record = tuple[int, list[str]]


@dataclass(frozen=True)
class _Layout:
    separator: str
    header_line: int  # 0 if there is none
    header: list[str]
    titles: int  # records above the header
    is_ambiguous: bool
    fit: tuple[float, ...]  # higher is a likelier reading


def read(path: Path, options: Options) -> Iterator[Entry]:
    csv.field_size_limit(reading.MAX_ROW_SIZE)
    with open_text(path, options) as text:
        source = _checked(text)
        sample = list(islice(source, 1))
        separators = "\t,;|" if ".tsv" in path.name.lower() else _SEPARATORS
        if sample and (declared := _DECLARATION.fullmatch(sample[0])):
            separators, sample[0] = declared[1], "\n"
        # Lines above a given header are not parsed, since a title's quotes need not match.
        start = options.header or 1
        source = islice(chain(sample, source), min(start - 1, sys.maxsize), None)
        sample = list(islice(source, _SAMPLE_LINES))
        if options.header and not "".join(sample[:1]).strip(f"{separators} \n"):
            cause = "this line has no names" if sample else "the file ends before this line"
            raise Unreadable(f"{cause}, but `input.header` puts the header here", start)
        layouts = [found for each in separators if (found := _layout(sample, each, options.header))]
        if not layouts:
            # This raises the cause, if it has one.
            list(_records(chain(sample, source), separators[0], start))
            return
        layout = max(layouts, key=lambda layout: layout.fit)
        names = _names(layout)
        spaced = len(names) > 1 and all(cell.startswith(" ") for cell in layout.header[1:])
        spaced &= not layout.header[0].startswith(" ")
        if layout.titles:
            doubt = f"under a title of {count(layout.titles, 'line')}"
            remedy = "" if options.in_tables else "; if that is wrong, set `input.header`"
            yield layout.header_line, Guess(f"taken as the header, {doubt}{remedy}")
        elif layout.is_ambiguous or (
            len(names) == 1 and any(each.is_ambiguous for each in layouts)
        ):
            remedy = "delete it" if options.in_tables else "set `input.header`"
            yield layout.header_line, Guess(f"taken as the header; if it is a title, {remedy}")
        for line, cells in _records(chain(sample, source), layout.separator, start):
            if line <= layout.header_line:
                continue
            if layout.header_line and cells == layout.header:  # joined files repeat it
                yield line, Guess("left out, as a repeat of the header")
            elif cells != ["```"]:  # a table pasted from a chat ends in a code fence
                cells = [cell.removeprefix(" ") for cell in cells] if spaced else cells
                yield line, _row(names, cells, layout.separator)


def _checked(text: TextIO) -> Iterator[str]:
    for number, line in lines(text):
        if line is None:
            raise Unreadable(reading.TOO_LONG, number)
        if "\0" in line:
            raise Unreadable(reading.HAS_NUL, number)
        if not is_text(line):
            raise Unreadable(reading.NOT_TEXT, number)
        yield line.lstrip("\ufeff").removesuffix("\x1a")


def _records(source: Iterable[str], separator: str, start: int) -> Iterator[_Record]:
    """Each record that has any content, with the line on which it starts."""
    held: list[str] = []

    def remembered() -> Iterator[str]:
        for line in source:
            held.append(line)
            yield line

    reader = csv.reader(remembered(), delimiter=separator, strict=True)
    while True:
        try:
            cells = next(reader, None)
        except csv.Error as error:
            cells = _misquoted(held, separator, start, error)
        if cells is None:
            return
        if len(held) == 1 and f'{separator} "' in held[0]:
            cells = _spaced(held[0], separator) or cells
        if any(map(str.strip, cells)):
            yield start, cells
        start += len(held)
        held.clear()


def _misquoted(held: list[str], separator: str, line: int, error: csv.Error) -> list[str]:
    """Take the quotes as text in a line such as `"Hamlet" in brief`; across lines, refuse."""
    if "limit" in str(error):
        raise Unreadable(reading.TOO_LONG, line)
    if len(held) > 1 or "end of data" in str(error):
        raise Unreadable('a quote opens here and is not closed; write "" for one in a cell', line)
    return _spaced(held[0], separator) or held[0].rstrip("\n").split(separator)


def _spaced(line: str, separator: str) -> list[str] | None:
    """The cells of a line typed as `a, "b, c"`, with spaces outside the quotes."""
    gap = re.escape(separator)
    cell = re.compile(rf' *"((?:[^"]|"")*+)" *(?:{gap}|\n?\Z)|(?! *")([^{gap}\n]*)(?:{gap}|\n?\Z)')
    cells, at = [], 0
    while at < len(line):
        if not (match := cell.match(line, at)):
            return None
        cells.append(match[2] if match[1] is None else match[1].replace('""', '"'))
        at = match.end()
    return cells


def _layout(
    sample: list[str], separator: str, header_line: int | Literal[False] | None
) -> _Layout | None:
    """Where the header would be under this separator, and how well the rows below agree."""
    records: list[_Record] = []
    with suppress(Unreadable):  # the sample may end inside a cell
        records.extend(_records(sample, separator, header_line or 1))
    if not records:
        return None
    start, is_ambiguous = Header(0)
    if header_line is None:
        above = [sample[line - 2] for line, _ in records[1:]]
        gaps = [index for index, text in enumerate(above, 1) if not text.strip(f"{separator} \n")]
        start, is_ambiguous = find_header([cells for _, cells in records], gaps)
        # In one column, `""` is how both a missing value and the gap under a title are saved.
        is_ambiguous |= above[:1] == ['""\n'] and " " in records[0][1][0].strip()
    line, header = records[start]
    if header_line is False:
        width = min(multimode(len(cells) for _, cells in records))
        line, header = 0, [f"column_{number + 1}" for number in range(width)]
    agreement = sum(len(cells) == len(header) for _, cells in records[start:]) / len(records)
    is_clean = len(header) > 1 and agreement == 1
    fit = (is_clean, names_request(header), len(header) > 1, agreement)
    return _Layout(separator, line, header, start, is_ambiguous, fit)


def _names(layout: _Layout) -> list[str]:
    names = [cell.strip() for cell in layout.header]
    for name, times in Counter(filter(None, names)).items():
        if times > 1:
            raise Unreadable(f"{times} columns are named {name!r}; rename one", layout.header_line)
    return names


def _row(names: list[str], cells: list[str], separator: str) -> Columns | str:
    if len(cells) == len(names) and all(names):
        return dict(zip(names, cells, strict=True))
    if any(map(str.strip, cells[len(names) :])):
        return (
            f"{len(cells)} cells in a table of {count(len(names), 'column')}; "
            f"put quotes around a cell that holds {separator!r}"
        )
    cells = cells[: len(names)] + [""] * (len(names) - len(cells))
    pairs = enumerate(zip(names, cells, strict=True), 1)
    return {name or f"column_{n}": cell for n, (name, cell) in pairs if name or cell.strip()}
