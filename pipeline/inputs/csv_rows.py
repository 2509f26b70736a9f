"""CSV and TSV as spreadsheets save them. Every cell is a string."""

from __future__ import annotations

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import TextIO

from pipeline.feedback.wording import count
from pipeline.inputs import reading
from pipeline.inputs.csv_header import find_header, names_request
from pipeline.inputs.reading import Entry, Guess, Unreadable, lines, open_text
from pipeline.records.values import Columns
from pipeline.system.encoding import is_text

_SEPARATORS = ",;\t|"
_SAMPLE_LINES = 200
_DECLARATION = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)  # Excel's own first line

_Record = tuple[int, list[str]]


@dataclass(frozen=True)
class _Layout:
    separator: str
    header_line: int
    header: list[str]
    titles: int  # records above the header
    has_rival: bool
    fit: tuple[float, ...]  # higher is a likelier reading


def read(path: Path, encoding: str | None) -> Iterator[Entry]:
    csv.field_size_limit(reading.MAX_ROW_SIZE)
    with open_text(path, encoding) as text:
        source = _checked(text)
        sample = list(islice(source, _SAMPLE_LINES))
        separators = "\t,;|" if ".tsv" in path.name.lower() else _SEPARATORS
        if sample and (declared := _DECLARATION.fullmatch(sample[0])):
            separators, sample[0] = declared[1], "\n"
        layouts = [layout for each in separators if (layout := _layout(sample, each))]
        if not layouts:
            list(_records(chain(sample, source), separators[0]))  # raises the cause, if it has one
            return
        layout = max(layouts, key=lambda layout: layout.fit)
        names = _names(layout)
        spaced = len(names) > 1 and all(cell.startswith(" ") for cell in layout.header[1:])
        spaced &= not layout.header[0].startswith(" ")
        if layout.titles:
            above = count(layout.titles, "line")
            yield layout.header_line, Guess(f"taken as the header, under a title of {above}")
        elif layout.has_rival or (len(names) == 1 and any(each.has_rival for each in layouts)):
            yield layout.header_line, Guess("taken as the header; if it is a title, delete it")
        for line, cells in _records(chain(sample, source), layout.separator):
            if line <= layout.header_line:
                continue
            if cells == layout.header:  # joined files repeat it
                yield line, Guess("left out, as a repeat of the header")
            elif cells != ["```"]:  # a table pasted from a chat ends in a code fence
                cells = [cell.removeprefix(" ") for cell in cells] if spaced else cells
                yield line, _row(names, cells, layout.separator)


def _checked(text: TextIO) -> Iterator[str]:
    for number, line in lines(text):
        if line is None:
            raise Unreadable(reading.TOO_LONG, number)
        if "\0" in line:
            raise Unreadable("a NUL byte: the file is binary or damaged", number)
        if not is_text(line):
            raise Unreadable(reading.NOT_TEXT, number)
        yield line.lstrip("\ufeff").removesuffix("\x1a")


def _records(source: Iterable[str], separator: str) -> Iterator[_Record]:
    """Each record that has any content, with the line on which it starts."""
    held: list[str] = []

    def remembered() -> Iterator[str]:
        for line in source:
            held.append(line)
            yield line

    feed, start = remembered(), 1
    reader = csv.reader(feed, delimiter=separator, strict=True)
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


def _layout(sample: list[str], separator: str) -> _Layout | None:
    """Where the header would be under this separator, and how well the rows below agree."""
    records: list[_Record] = []
    with suppress(Unreadable):  # the sample may end inside a cell
        records.extend(_records(sample, separator))
    if not records:
        return None
    above = [sample[line - 2] for line, _ in records[1:]]
    gaps = [index for index, text in enumerate(above, 1) if not text.strip(f"{separator} \n")]
    start, has_rival = find_header([cells for _, cells in records], gaps)
    line, header = records[start]
    agreement = sum(len(cells) == len(header) for _, cells in records[start:]) / len(records)
    is_clean = len(header) > 1 and agreement == 1
    fit = (is_clean, names_request(header), len(header) > 1, agreement)
    return _Layout(separator, line, header, start, has_rival, fit)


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
            f"{len(cells)} cells under a header of {len(names)}; "
            f"put quotes around a cell that holds {separator!r}"
        )
    cells = cells[: len(names)] + [""] * (len(names) - len(cells))
    pairs = enumerate(zip(names, cells, strict=True), 1)
    return {name or f"column_{n}": cell for n, (name, cell) in pairs if name or cell.strip()}
