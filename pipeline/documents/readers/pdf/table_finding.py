"""Finds a page's tables: by a grid of rules, or by lines that share their gaps."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import chain, pairwise

import numpy as np

from pipeline.documents.readers.pdf.geometry import Box, Sorted, around
from pipeline.documents.readers.pdf.lines import Line, lines_of
from pipeline.documents.readers.pdf.phrases import BULLETS, NUMBERING, joined
from pipeline.documents.readers.pdf.sheet import Sheet
from pipeline.documents.readers.pdf.spans import Span, is_figure
from pipeline.documents.readers.pdf.tables import Table, table_of

_TOUCH = 4  # points between rules that meet
_MOST_LINES = 12  # of prose in a cell, on average. More is a frame around columns of text
_LARGEST_STEP = 3.6  # ems from one line of a table to the next
_LOOSEST_SPACE = 3  # ems
_MOST_LONE_LINES = 8  # in a row, such as those of one long cell
_LIST_MARK = re.compile(rf"[{BULLETS}*\u2013-]|{NUMBERING}|\d+(\.\d+)+\.?")


def with_ruled_tables(sheet: Sheet) -> list[Span | Table]:
    by_height = Sorted(sheet.phrases, "y")
    taken: set[Span] = set()
    tables = []
    for level, walls in sorted(_grids(sheet), key=lambda grid: around(grid[1]).height):
        frame = around(level + walls)
        beside = [p for p in by_height.between(frame.top, frame.bottom) if p not in taken]
        own = [phrase for phrase in beside if frame.left <= phrase.x <= frame.right]
        if len(own) < 3:
            continue
        text = around(own)
        has_wall = any(text.left < wall.x < text.right for wall in walls)
        if not has_wall or not any(text.top < rule.y < text.bottom for rule in level):
            continue
        own += _row_labels([phrase for phrase in beside if phrase.x < frame.left], own)
        if _is_grid(table := table_of(own, level, walls), own):
            tables.append(table)
            taken.update(own)
    return [*(phrase for phrase in sheet.phrases if phrase not in taken), *tables]


def _row_labels(outside: list[Span], cells: list[Span]) -> list[Span]:
    """A first column that stands outside the grid. Unlike prose, it is drawn among the cells."""
    labels = set(outside)
    drawn = sorted(outside + cells, key=lambda phrase: phrase.order)
    leading = sum(
        a in labels and b not in labels and abs(a.y - b.y) < a.size for a, b in pairwise(drawn)
    )
    is_short = all(phrase.width < 25 * phrase.size for phrase in outside)
    return outside if is_short and leading > max(2, len(outside) / 2) else []


def _grids(sheet: Sheet) -> Iterator[tuple[list[Box], list[Box]]]:
    """Each set of rules that meet: the level ones, and the upright ones."""
    if not sheet.level or not sheet.upright:
        return
    left, right, y = np.array([(r.left, r.right, r.y) for r in sheet.level]).T[:, :, None]
    top, bottom, x = np.array([(r.top, r.bottom, r.x) for r in sheet.upright]).T
    meets = (left - _TOUCH < x) & (x < right + _TOUCH) & (top - _TOUCH < y) & (y < bottom + _TOUCH)
    is_free = meets.any(axis=0)
    while is_free.any():
        walls = np.arange(len(x)) == is_free.argmax()
        while not np.array_equal(
            walls, met := meets[level := meets[:, walls].any(axis=1)].any(axis=0)
        ):
            walls = met
        is_free &= ~walls
        yield (
            [sheet.level[at] for at in np.flatnonzero(level)],
            [sheet.upright[at] for at in np.flatnonzero(walls)],
        )


def _is_grid(table: Table, own: list[Span]) -> bool:
    """Charts, diagrams and pages' frames are drawn with rules too."""
    full_rows = sum(sum(map(bool, row)) > 1 for row in table.rows)
    drawn = sorted(own, key=lambda phrase: phrase.order)
    steps_across = sum(a.right < b.left and b.top < a.bottom for a, b in pairwise(drawn))
    long_lines = sum(phrase.width > 12 * phrase.size for phrase in own)
    is_frame = long_lines > _MOST_LINES * max(steps_across / 2, 1)
    return len(table.rows) > 1 and full_rows > 0 and table.filled > 0.2 and not is_frame


def with_open_tables(phrases: list[Span], level: list[Box]) -> list[Line | Table]:
    """The lines of one column of a page, from the top."""
    lines = _with_loose_lines_joined(lines_of(phrases))
    found: list[Line | Table] = []
    at = 0
    while at < len(lines):
        own = _aligned(lines, at)
        if own and _is_table(table := table_of(list(chain(*own)), level, []), level):
            at += len(own)
            row = own[0]
            while found and isinstance(line := found[-1], list):
                if not (_is_drawn_within(line, row) or _heads(line, own, table)):
                    break
                own.insert(0, line)
                found.pop()
            found.append(
                table_of(list(chain(*own)), level, []) if own[0][0].y < table.top else table
            )
        else:
            passed = lines[at : at + max(len(own) // 2, 1)]
            found += passed
            at += len(passed)
    return found


def _with_loose_lines_joined(lines: list[Line]) -> list[Line]:
    """A narrow column that is justified has lines whose spaces are as wide as a table's gaps."""
    whole = [line[0] for line in lines if not line[1:]]
    margin = max((phrase.right for phrase in whole), default=0)
    full = [phrase for phrase in whole if phrase.right > margin - phrase.size / 2]

    def is_loose(line: Line) -> bool:
        if len(line) < 3 or sum(_is_as_wide(line, other) for other in full) < 2:
            return False
        gaps = [(after.left - before.right) / after.size for before, after in pairwise(line)]
        is_even = max(gaps) < min(min(gaps) + 0.1, _LOOSEST_SPACE)
        return is_even and sum(phrase.text[0].islower() for phrase in line) > len(line) / 2

    return [[joined(line)] if is_loose(line) else line for line in lines]


def _is_as_wide(line: Line, other: Span) -> bool:
    """But for an indent."""
    return abs(line[-1].right - other.right) < 1 and abs(line[0].left - other.left) < 2 * other.size


def _is_drawn_within(line: Line, row: Line) -> bool:
    """Whether a line above or below a row is part of a tall cell between that row's others."""
    is_between = row[0].right < line[0].left and line[-1].right < row[-1].left
    is_near = abs(line[0].baseline - row[0].baseline) < _LARGEST_STEP * row[0].size
    return is_between and is_near and row[0].order < line[0].order < row[-1].order


def _heads(line: Line, own: list[Line], table: Table) -> bool:
    """Whether a line above a table is a heading over some of its columns, and not its caption."""
    first = own[0][0]
    is_close = first.baseline - line[0].baseline < 2 * first.size
    labels = [row[0][0].right for row in table.rows if row[0]]
    is_over_figures = line[0].left > min(labels) and line[-1].right < table.right + first.size
    is_centred = abs(around(line).x - table.x) < 2 * first.size and not line[1:]
    is_short = all(phrase.width < 0.6 * table.width for phrase in line)
    return is_close and is_over_figures and is_short and not is_centred


def _aligned(lines: list[Line], start: int) -> list[Line]:
    """The lines from `start` that stand in the same columns."""
    if len(lines[start]) < 2:
        return []
    last = start  # of those that have several cells
    fullest = lines[start]
    for at in range(start + 1, len(lines)):
        line = lines[at]
        step = (line[0].baseline - lines[at - 1][0].baseline) / line[0].size
        if step > _LARGEST_STEP or at - last > _MOST_LONE_LINES:
            break
        if any(_runs_across(phrase, fullest) for phrase in line):
            break
        if len(line) > 1:
            if not _shares_gaps(line, lines[last]):
                break
            last = at
            fullest = max(fullest, line, key=len)
    if last == start:
        return []
    end = last + 1
    while end < len(lines) and _ends_cell(lines[end], lines[end - 1], lines[last]):
        end += 1
    return lines[start:end]


def _shares_gaps(line: Line, other: Line) -> bool:
    """Whether most gaps of the line that has fewer are in the other, or beside it."""
    fewer, more = sorted([line, other], key=len)
    shared = 0
    for before, after in pairwise(fewer):
        is_inside = more[0].left < after.left and before.right < more[-1].right
        shared += not is_inside or not any(
            phrase.left < before.right + 2 and after.left - 2 < phrase.right for phrase in more
        )
    return shared >= (len(fewer) - 1) / 2


def _runs_across(phrase: Span, row: Line) -> bool:
    """Whether it is prose, and not a cell or a heading over some rows."""
    met = sum(phrase.left < other.right and other.left < phrase.right for other in row)
    is_long = phrase.width > 0.6 * (row[-1].right - row[0].left)
    return met > 1 and is_long and not is_figure(phrase)


def _ends_cell(line: Line, above: Line, row: Line) -> bool:
    """Whether a line after the last full one is the rest of one of its cells."""
    if _is_drawn_within(line, row):
        return True
    phrase = line[0]
    met = [other for other in row if phrase.left < other.right and other.left < phrase.right]
    is_close = phrase.baseline - above[0].baseline < 1.45 * phrase.size
    if len(line) > 1 or len(met) != 1 or not is_close or is_figure(met[0]):
        return False
    return met[0] is not row[0] or phrase.order < row[-1].order


def _is_table(table: Table, level: list[Box]) -> bool:
    """A list, a formula or a loosely justified paragraph has gaps that line up too."""
    full = [row for row in table.rows if sum(map(bool, row)) > 1]
    if len(full) < 2 or table.filled < 0.4:
        return False
    phrases = [phrase for row in table.rows for cell in row for phrase in cell]
    # The first column of a listing may number its lines.
    figures = sum(is_figure(phrase) for row in table.rows for cell in row[1:] for phrase in cell)
    is_code = all(phrase.is_fixed or phrase.text.isdecimal() for phrase in phrases)
    if is_code and figures < len(phrases) / 3:
        return False
    is_ruled = any(table.holds(rule) and rule.width > 0.8 * table.width for rule in level)
    if len(table.rows[0]) == 2:
        is_list = all(_LIST_MARK.fullmatch(row[0][0].text) for row in full)
        return is_ruled or (len(full) > 2 and not is_list)
    return is_ruled or len(full) > 2 or table.filled > 0.8
