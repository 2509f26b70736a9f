"""Sorts a table's phrases into cells. Columns are parted by rules, or by gaps that lines share."""

from __future__ import annotations

import re
from bisect import bisect
from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import chain, pairwise

from pipeline.documents.readers.pdf.geometry import Box, around, clusters
from pipeline.documents.readers.pdf.lines import Line, lines_of
from pipeline.documents.readers.pdf.spans import Span, is_figure
from pipeline.documents.readers.pdf.table_rows import (
    SAME_RULE,
    Cell,
    repeat_tall_cells,
    rows_of,
    wraps_of,
)

_SPACE_BETWEEN_FIGURES = re.compile(r"(?<=[\d%)]) (?=[-(\u2212$]?\d)")


@dataclass(slots=True, eq=False)
class Table(Box):
    order: int
    rows: list[list[Cell]]

    @property
    def filled(self) -> float:
        cells = [cell for row in self.rows for cell in row]
        return sum(map(bool, cells)) / len(cells)

    def go_on_from(self, before: Table) -> None:
        """Takes the header of the table that ended the last page, if this is the rest of it."""
        header = before.rows[0]
        first = [phrase for cell in self.rows[0] for phrase in cell]
        known = {phrase.text for cell in header for phrase in cell}
        is_headed = (
            all(p.is_bold for p in first) or sum(p.text in known for p in first) > len(first) / 2
        )
        is_same_width = abs(self.width - before.width) < 0.2 * before.width
        if len(header) == len(self.rows[0]) and is_same_width and not is_headed:
            self.rows.insert(0, header)


def last_row_of(before: Table, line: Line) -> Table | None:
    """The line that begins a page, if it stands in the columns of the table that ended the last."""
    columns = [list(chain(*cells)) for cells in zip(*before.rows, strict=True)]
    if len(line) != len(columns) or len(line) < 3:
        return None
    pairs = zip(line, map(around, columns), strict=True)
    if not all(phrase.left < box.right and box.left < phrase.right for phrase, box in pairs):
        return None
    box = around(line)
    row = [[phrase] for phrase in line]
    return Table(before.left, box.top, before.right, box.bottom, line[0].order, [row])


def table_of(phrases: list[Span], level: list[Box], walls: list[Box]) -> Table:
    """`walls` are its upright rules."""
    box = around(phrases)
    level = [
        r for r in level if box.top < r.y < box.bottom and r.left < box.right and box.left < r.right
    ]
    walls = [wall for wall in walls if box.left < wall.x < box.right]
    edges = _column_edges(phrases, walls)
    phrases = [part for phrase in phrases for part in _figures_apart(phrase, edges)]
    columns = {phrase: _column(phrase, edges, walls) for phrase in phrases}
    wraps = wraps_of(columns)
    rows = []
    for its_phrases in rows_of(columns, wraps, level, bool(walls)):
        rows.append([[p for p in its_phrases if columns[p] == at] for at in range(len(edges) + 1)])
    if walls:
        repeat_tall_cells(rows, level, wraps)
    rows = list(map(list, zip(*filter(any, zip(*rows, strict=True)), strict=True)))
    order = min(phrase.order for phrase in phrases)
    return Table(box.left, box.top, box.right, box.bottom, order, rows)


def _column_edges(phrases: list[Span], walls: list[Box]) -> list[float]:
    ruled = clusters((wall.x for wall in walls), SAME_RULE)
    between = defaultdict(list)
    for phrase in phrases:
        between[bisect(ruled, phrase.x)].append(phrase)
    edges = list(ruled)
    for its_phrases in between.values():
        lines = lines_of(its_phrases)
        # Between walls, a gap parts columns only if most lines have it.
        edges += _gutters(lines, max(2, len(lines) // 2) if ruled else 1)
    return sorted(edges)


def _gutters(lines: list[Line], least: int) -> list[float]:
    """Where `least` lines or more are parted. A few, such as headings, may run across."""
    columns: list[list[float]] = []
    for line in sorted((line for line in lines if line[1:]), key=len, reverse=True):
        for phrase in line:
            met = [each for each in columns if each[0] < phrase.right and phrase.left < each[1]]
            if not met:
                columns.append([phrase.left, phrase.right])
            elif len(met) == 1:
                met[0][:] = min(met[0][0], phrase.left), max(met[0][1], phrase.right)
    columns.sort()
    edges: list[float] = []
    for (_, start), (end, far) in pairwise(columns):
        edge = (start + end) / 2
        near = edges[-1] if edges else float("-inf")
        crossing = parted = 0
        for line in lines:
            if any(phrase.left < start and end < phrase.right for phrase in line):
                crossing += 1
            elif any(near < phrase.x < edge for phrase in line):
                parted += any(edge < phrase.x and phrase.left < far for phrase in line)
        if parted >= max(least, crossing):
            edges.append(edge)
    return edges


def _figures_apart(phrase: Span, edges: list[float]) -> list[Span]:
    """Long figures in neighbouring columns may have only a space between them."""
    if not (_is_across(phrase, edges) and is_figure(phrase)):
        return [phrase]
    pitch = phrase.width / len(phrase.text)
    for space in _SPACE_BETWEEN_FIGURES.finditer(phrase.text):
        x = phrase.left + pitch * space.start()
        if any(abs(edge - x) < phrase.size for edge in edges):
            first = replace(phrase, text=phrase.text[: space.start()], right=x)
            rest = replace(phrase, text=phrase.text[space.end() :], left=x + pitch)
            return [first, *_figures_apart(rest, edges)]
    return [phrase]


def _column(phrase: Span, edges: list[float], walls: list[Box]) -> int:
    """A cell that spans columns is given in the first."""
    column = bisect(edges, phrase.left + min(2 * phrase.size, phrase.width / 2))
    while column:
        there = [wall for wall in walls if abs(wall.x - edges[column - 1]) < SAME_RULE]
        if not there or any(wall.top < phrase.y < wall.bottom for wall in there):
            break
        # Where there are no walls at all, the text may still stand in its columns.
        if not any(wall.top < phrase.y < wall.bottom for wall in walls) and not _is_across(
            phrase, edges
        ):
            break
        column -= 1
    return column


def _is_across(phrase: Span, edges: list[float]) -> bool:
    return bisect(edges, phrase.left) != bisect(edges, phrase.right)
