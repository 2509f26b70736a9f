"""Puts a page in reading order, by cutting it at the gutters between its columns.

A table has gutters too. The order of drawing tells them apart: a page's columns are drawn one after
the other, and a table's row by row.
"""

from __future__ import annotations

from bisect import bisect
from collections.abc import Iterator
from heapq import nlargest
from itertools import chain, groupby, pairwise, product
from math import inf
from typing import NamedTuple

from pipeline.documents.readers.pdf.geometry import Box, Interval, Sorted, around, bands, covered
from pipeline.documents.readers.pdf.spans import Span, is_figure
from pipeline.documents.readers.pdf.tables import Table

Item = Span | Table

_NARROWEST = 5  # points
_TALLEST_ROW = 9  # lines. Text that runs side by side for longer is in columns
_PROSE_WIDTH = 9  # ems
_NEAR = 12  # points
_MOST_GUTTERS = 30  # that are tried in one part of a page
_DEEPEST = 40  # cuts within cuts


class _Gutter(NamedTuple):
    left: float
    right: float
    start: int  # the bands that it runs through
    stop: int

    def is_part_of(self, other: _Gutter) -> bool:
        is_within = other.start <= self.start and self.stop <= other.stop
        return is_within and self.left <= other.left and other.right <= self.right


def in_reading_order(items: list[Item], level: list[Box], depth: int = 0) -> Iterator[list[Item]]:
    """Parts of the page, each of which is read from the top."""
    if not items:
        return
    parts = _cut(items, level) if depth < _DEEPEST else None
    if parts is None:
        yield items
        return
    for part in parts:
        yield from in_reading_order(part, level, depth + 1)


def _cut(items: list[Item], level: list[Box]) -> list[list[Item]] | None:
    """What is above the tallest pair of columns, those columns, and what is below them."""
    for section, x in _sections(bands(items), level):
        for stretch in _stretches(section, x):
            left = [item for item in stretch if item.x < x]
            right = [item for item in stretch if item.x >= x]
            if not (left and right and _are_columns(left, right, x)):
                continue
            middle = around(stretch).y
            taken = set(stretch)
            above = [item for item in items if item not in taken and item.y < middle]
            below = [item for item in items if item not in taken and item.y >= middle]
            if not _is_row(left, right, above + below, x, level):
                return [above, left, right, below]
    return None


def _sections(rows: list[list[Item]], level: list[Box]) -> Iterator[tuple[list[list[Item]], float]]:
    """The bands beside each gutter, and where it is. The tallest come first."""
    gutters = list(_gutters(rows, Sorted(level, "y"))) if any(row[1:] for row in rows) else []
    gutters.sort(key=lambda gutter: rows[gutter.start][0].top - rows[gutter.stop - 1][-1].bottom)
    tried: list[_Gutter] = []
    for gutter in gutters:
        if len(tried) < _MOST_GUTTERS and not any(gutter.is_part_of(other) for other in tried):
            tried.append(gutter)
            yield rows[gutter.start : gutter.stop], (gutter.left + gutter.right) / 2


def _gutters(rows: list[list[Item]], level: Sorted[Box]) -> Iterator[_Gutter]:
    """Each upright strip of white between items, as far up and down as it runs."""
    running: dict[Interval, int] = {}  # with the band at which each starts
    for at, row in enumerate([*rows, []]):
        inked = covered(((item.left, item.right) for item in row), _NARROWEST)
        ends = [-inf, *chain(*inked), inf] if row else []
        lefts = ends[::2]  # of this band's gaps
        rights = ends[1::2]
        rules = level.between(rows[at - 1][-1].y, row[0].y) if row else []
        going_on: dict[Interval, int] = {}
        for (left, right), start in running.items():
            is_ended = right - left < inf
            for gap in range(bisect(rights, left), bisect(lefts, right)):
                a = max(left, lefts[gap])
                b = min(right, rights[gap])
                if b - a >= _NARROWEST and not (
                    rules and any(r.left < a and b < r.right for r in rules)
                ):
                    going_on.setdefault((a, b), start)
                    is_ended = False
            if is_ended:
                yield _Gutter(left, right, start, at)
        for each in zip(lefts, rights, strict=True):
            going_on.setdefault(each, at)
        running = going_on


def _stretches(rows: list[list[Item]], x: float) -> list[list[Item]]:
    """The largest parts between the places where drawing passes from the left side to the right."""
    items = list(chain(*rows))
    passes = [(b.top, a.bottom) for a, b in _passes(items, x)]
    tops = [top for top, _ in covered(passes, 0)][1:]
    if not tops:
        return [items]
    parts = groupby(rows, lambda row: bisect(tops, row[-1].bottom))
    stretches = [list(chain(*its_rows)) for _, its_rows in parts]
    return [*nlargest(3, stretches, key=len), items]


def _passes(items: list[Item], x: float) -> list[tuple[Item, Item]]:
    drawn = sorted(items, key=lambda item: item.order)
    return [(a, b) for a, b in pairwise(drawn) if a.x < x <= b.x and b.top < a.bottom + 10]


def _are_columns(left: list[Item], right: list[Item], x: float) -> bool:
    if any(isinstance(item, Table) for item in left + right):
        if _has_table_beside(left, right) or _has_table_beside(right, left):
            return True
        # A narrow table may have only the ends of paragraphs and short headings to one side of it.
        return any(not _is_drawn_before(*pair) for pair in pairwise(bands(left + right)))
    if not any(item.bottom < left[-1].top for item in right) or right[-1].bottom < left[0].top:
        return False  # they are in order when they are read line by line
    lines = min(len(bands(left)), len(bands(right)))
    passes = len(_passes(left + right, x))
    if passes > max(1, lines / 4):
        return passes > lines / 2 and _are_drawn_across(left, right, lines)
    return (_prose(left) > 0.5 and _prose(right) > 0.5) or not _are_cells(left, right)


def _has_table_beside(items: list[Item], others: list[Item]) -> bool:
    tables = (item for item in items if isinstance(item, Table))
    return any(a.top < b.bottom and b.top < a.bottom for a, b in product(tables, others))


def _is_row(
    left: list[Item], right: list[Item], others: list[Item], x: float, level: list[Box]
) -> bool:
    """Whether short columns are only the cells of one row of a table."""
    both = left + right
    if max(len(bands(left)), len(bands(right))) >= _TALLEST_ROW or len(_phrases(both)) < len(both):
        return False
    if not (_is_drawn_before(left, right) or _is_drawn_before(right, left)):
        return True
    box = around(both)
    rules = [rule.y for rule in level if rule.left < x - _NEAR and x + _NEAR < rule.right]
    if any(0 <= box.top - y < _NEAR for y in rules) and any(
        0 <= y - box.bottom < _NEAR for y in rules
    ):
        return True
    above = [item for item in others if -1 < box.top - item.bottom < 2 * _NEAR]
    below = [item for item in others if -1 < item.top - box.bottom < 2 * _NEAR]
    rows = [row for row in (above, below) if _is_parted(row, x)]
    if _has_cells(both) or min(_prose(left), _prose(right)) < 0.5:
        return bool(rows)
    return bool(rows) and len(_passes([i for i in others if not i.left < x < i.right], x)) > 1


def _is_parted(items: list[Item], x: float) -> bool:
    sides = {item.x < x for item in items}
    return _has_cells(items) or (len(sides) == 2 and not any(i.left < x < i.right for i in items))


def _is_drawn_before(first: list[Item], second: list[Item]) -> bool:
    return max(item.order for item in first) < min(item.order for item in second)


def _are_drawn_across(left: list[Item], right: list[Item], lines: int) -> bool:
    """Whether they are columns of prose, though drawn line by line, as a scan's text often is."""
    fewer, more = sorted([_running_lines(left), _running_lines(right)])
    are_twins = abs(around(left).width - around(right).width) < 0.15 * around(left).width
    return fewer > max(2, lines / 3) or (are_twins and more > 3)


def _has_cells(items: list[Item]) -> bool:
    """Whether several stand side by side."""
    return len(covered(((item.left, item.right) for item in items), _NARROWEST)) > 2


def _are_cells(left: list[Item], right: list[Item]) -> bool:
    """A few tables are drawn column by column, and some draw their tall cells last."""
    fewer, more = sorted([left, right], key=len)
    heights = {round(item.bottom) + drift for item in more for drift in (-1, 0, 1)}
    is_level = sum(round(item.bottom) in heights for item in fewer) > 0.85 * len(fewer)
    figures = max(sum(map(is_figure, _phrases(side))) / len(side) for side in (left, right))
    drawn = sorted(more, key=lambda item: item.order)
    is_drawn_in_rows = (
        sum(a.right < b.left and b.top < a.bottom for a, b in pairwise(drawn)) > len(more) / 3
    )
    is_tabular = (
        _prose(fewer) < 0.5 and _has_cells(left + right) and (figures > 0.2 or is_drawn_in_rows)
    )
    return is_level and (figures > 0.5 or is_tabular)


def _phrases(items: list[Item]) -> list[Span]:
    return [item for item in items if isinstance(item, Span)]


def _prose(items: list[Item]) -> float:
    """The share of the phrases that are as long as lines of prose."""
    return sum(phrase.width > _PROSE_WIDTH * phrase.size for phrase in _phrases(items)) / len(items)


def _running_lines(items: list[Item]) -> int:
    """How many long lines end in the middle of a sentence, at the same margin as the next."""
    lines = [phrase for phrase in _phrases(items) if phrase.width > _PROSE_WIDTH * phrase.size]
    lines.sort(key=lambda line: (line.left // (10 * line.size), line.top))
    return sum(
        line.y - above.y < 2 * line.size
        and abs(line.right - above.right) < 0.2 * line.width
        and not line.text[0].isupper()
        for above, line in pairwise(lines)
    )
