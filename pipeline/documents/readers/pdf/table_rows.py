"""Finds which of a table's lines make one row.

Rules part rows where there are any. Elsewhere the order of drawing tells: nearly every program
draws all the lines of one cell before it begins the next.
"""

from __future__ import annotations

from bisect import bisect
from collections import defaultdict
from itertools import accumulate, groupby, pairwise
from statistics import median

from pipeline.documents.readers.pdf.geometry import Box, clusters
from pipeline.documents.readers.pdf.lines import Line, lines_of
from pipeline.documents.readers.pdf.spans import Span, is_figure

Cell = list[Span]
Wraps = dict[Span, Span]  # the later lines of cells, each with the line above it

SAME_RULE = 3  # points. A double rule is one
_UNFINISHED_FIGURE = ")]-\u2013"  # ends an error under its estimate, or half of a range


def rows_of(
    columns: dict[Span, int], wraps: Wraps, level: list[Box], has_walls: bool
) -> list[list[Span]]:
    heights = clusters((rule.y for rule in level if not _underlines(rule, columns)), SAME_RULE)
    between = defaultdict(list)
    for phrase in columns:
        between[bisect(heights, phrase.y)].append(phrase)
    is_ruled = len(between) > (2 if has_walls else 4)  # between all its rows, or between groups
    header = _last_header_band(between)
    rows: list[list[Span]] = []
    for at in sorted(between):
        lines = lines_of(between[at])
        starts = [line for line in lines if len({columns[p] for p in line if p not in wraps}) > 1]
        is_one_row = (
            _are_one_row(starts, columns, wraps) if is_ruled else has_walls and not starts[1:]
        )
        rows.append(list(lines[0]))
        for above, line in pairwise(lines):
            step = (line[0].baseline - above[0].baseline) / median(phrase.size for phrase in line)
            # All the columns begin again after a blank line.
            is_resumed = step > 1.9 and 2 < len(line) == len({columns[p] for p in between[at]})
            is_header = at <= header and len(lines) < len(between[at]) < len(columns) / 3
            goes_on = is_one_row or _goes_on(rows[-1], line, step, columns, wraps)
            is_new = is_resumed or _has_next_figures(above, line)
            if (goes_on and not is_new) or (is_header and _is_stacked(rows[-1], line)):
                rows[-1] += line
            else:
                rows.append(list(line))
    return rows


def _has_next_figures(above: Line, line: Line) -> bool:
    """Whether it has a label and figures of its own, though one cell may hold both lines."""
    if not 2 < len(line) == len(above) or not line[0].text[0].isupper():
        return False
    return all(is_figure(p) and p.text[-1] not in _UNFINISHED_FIGURE for p in above[1:] + line[1:])


def _last_header_band(between: dict[int, list[Span]]) -> int:
    """Rules may part a header too. It ends at the first of them, or else above the figures."""
    numeric = (at for at, band in between.items() if sum(map(is_figure, band)) > len(band) / 2)
    return max(min(numeric, default=0) - 1, 0)


def _is_stacked(row: list[Span], line: Line) -> bool:
    """Whether a line of a header finishes the cells above it, none of which spans columns."""
    under = [[p for p in line if p.left < upper.right and upper.left < p.right] for upper in row]
    is_mid_sentence = all(phrase.text[0].islower() for phrase in line)
    return all(len(phrases) == 1 or (is_mid_sentence and not phrases) for phrases in under)


def _underlines(rule: Box, phrases: dict[Span, int]) -> bool:
    return rule.width < 400 and any(
        -1 < rule.y - phrase.baseline < 0.25 * phrase.size
        and phrase.left - 1 < rule.left
        and rule.right < phrase.right + phrase.size / 2
        for phrase in phrases
    )


def wraps_of(columns: dict[Span, int]) -> Wraps:
    """Such a line is drawn straight after the one above it, unless whole columns are drawn so."""
    drawn = sorted(columns, key=lambda phrase: (phrase.order, phrase.left))
    wraps = {
        phrase: before
        for before, phrase in pairwise(drawn)
        if columns[phrase] == columns[before] and 0 < phrase.y - before.y < 2 * phrase.size
    }
    returns = sum(columns[after] < columns[before] for before, after in pairwise(drawn))
    is_wordy = sum(phrase.text[0].islower() for phrase in wraps) > len(wraps) / 4
    has_figures = sum(map(is_figure, wraps)) > len(wraps) / 3
    is_drawn_by_column = not is_wordy and (not returns or (returns == 1 and has_figures))
    return {} if is_drawn_by_column else wraps


def _are_one_row(starts: list[Line], columns: dict[Span, int], wraps: Wraps) -> bool:
    """Of the lines between two rules that may each start a row."""
    figures = [columns[phrase] for line in starts for phrase in line if is_figure(phrase)]
    if len(set(figures)) < len(figures):
        return False
    are_capitals = all(phrase.text[0].isupper() for line in starts for phrase in line[:2])
    return len(starts) < 3 or not (wraps or are_capitals)


def _goes_on(
    row: list[Span], line: Line, step: float, columns: dict[Span, int], wraps: Wraps
) -> bool:
    """Whether a line belongs to the row above it. `step` is from the last line, in ems."""
    taken = {columns[phrase]: phrase for phrase in row}
    # A justified cell has several phrases on one line.
    firsts = [next(its) for _, its in groupby(line, columns.__getitem__)]
    pairs = [(taken[columns[phrase]], phrase) for phrase in firsts if columns[phrase] in taken]
    if not pairs:  # cells that are centred on their neighbours' lines
        return step < 0.95 or (step < 1.5 and any(line[0].order < phrase.order for phrase in row))
    if all(wraps.get(lower) is upper for upper, lower in pairs):
        is_label = len(taken) == 1 and len(line) > 1
        return not is_label or _is_unfinished(*pairs[0])
    if step > 1.45 or any(is_figure(upper) and is_figure(lower) for upper, lower in pairs):
        return False
    # A few programs draw a table line by line.
    upper, lower = pairs[0]
    is_partial = len(line) < len(taken) or len(taken) == 1
    return is_partial and lower.text[0].islower() and not upper.text.islower()


def _is_unfinished(upper: Span, lower: Span) -> bool:
    """Whether a line alone in its row begins a long label, or is a heading over the next rows."""
    if upper.text.endswith(":") or upper.is_bold != lower.is_bold:
        return False
    is_long = upper.width > max(lower.width, 12 * upper.size) and lower.left < upper.left + 2
    return is_long or lower.text[0].islower() or upper.text.endswith((",", "-"))


def repeat_tall_cells(rows: list[list[Cell]], level: list[Box], wraps: Wraps) -> None:
    """Where a rule between rows stops short of a column, that column's cell is in both."""
    middles = [median(phrase.y for cell in row for phrase in cell) for row in rows]
    parting = [[rule for rule in level if a < rule.y < b] for a, b in pairwise(middles)]
    for column in range(len(rows[0])):
        own = [phrase.x for row in rows for phrase in row[column]]
        if not own:
            continue
        x = median(own)
        is_cut = [not rules or any(r.left < x < r.right for r in rules) for rules in parting]
        tall = defaultdict(list)
        for row, number in zip(rows, accumulate(is_cut, initial=0), strict=True):
            tall[number].append(row)
        for its_rows in tall.values():
            cells = [row[column] for row in its_rows if row[column]]
            if all(_follows(a[-1], b[0], wraps) for a, b in pairwise(cells)):
                whole = [phrase for cell in cells for phrase in cell]
                for row in its_rows:
                    row[column] = whole


def _follows(upper: Span, lower: Span, wraps: Wraps) -> bool:
    return wraps.get(lower) is upper or lower.text[0].islower()
