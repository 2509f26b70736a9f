"""Finds the headers, footers and page numbers that run through a PDF, and takes them out.

Such a line lies in the margin and stands apart from the body. A page nearby has it at the same
height, and the same but for the page's number. Where the body could begin, a line that looks like a
heading is kept.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from itertools import pairwise
from statistics import median

from pipeline.documents.readers.pdf.geometry import around
from pipeline.documents.readers.pdf.lines import Line, lines_of, text_of
from pipeline.documents.readers.pdf.sheet import Sheet

_MARGIN = 0.16  # of the page's height
_EDGE = 0.06  # the part of that in which no body begins
_MOST_LINES = 3  # in one margin
_NEARBY = (-2, -1, 1, 2)  # left and right pages often have different headers
_HEADING_SIZE = 1.15  # times the body's
_DRIFT = 3  # points by which a line's height may differ between pages
_NUMBER = re.compile(r"(?<![\w.,])\d{1,6}(?![.,]?\w)")


@dataclass(slots=True)
class _MarginLine:
    phrases: Line
    distance: float  # from the nearer edge of the page
    forms: set[str]  # of which a repeat has at least one
    is_apart: bool  # whether a blank line or more lies on its inner side

    def repeats(self, other: _MarginLine) -> bool:
        return abs(self.distance - other.distance) < _DRIFT and bool(self.forms & other.forms)


def remove_running_headers(sheets: list[Sheet]) -> None:
    sizes = [phrase.size for sheet in sheets for phrase in sheet.phrases]
    largest = _HEADING_SIZE * median(sizes or [0])
    lines = [lines_of(sheet.phrases) for sheet in sheets]
    running = set()
    for is_footer in False, True:
        margins = [_margin(*page, is_footer, largest) for page in zip(sheets, lines, strict=True)]
        for at, margin in enumerate(margins):
            nearby = [margins[at + step] for step in _NEARBY if 0 <= at + step < len(sheets)]
            for line in _running(margin, [line for each in nearby for line in each]):
                running.update(line.phrases)
    # If there is nothing but what repeats, that is the content.
    if len(running) < len(sizes):
        for sheet in sheets:
            sheet.phrases = [phrase for phrase in sheet.phrases if phrase not in running]


def _margin(sheet: Sheet, lines: list[Line], is_footer: bool, largest: float) -> list[_MarginLine]:
    """The lines that could be running ones, from the edge inward."""

    def distance(line: Line) -> float:
        return sheet.height - around(line).bottom if is_footer else around(line).top

    outermost = (lines[::-1] if is_footer else lines)[: _MOST_LINES + 1]
    found = []
    for line, inner in pairwise([*outermost, []][: _MOST_LINES + 1]):
        start = distance(line)
        sizes = [phrase.size for phrase in line]
        is_at_edge = start < _EDGE * sheet.height
        may_be_large = is_at_edge and sheet.height > sheet.width  # a slide's title is at its edge
        if start > _MARGIN * sheet.height or (min(sizes) > largest and not may_be_large):
            break
        if not is_at_edge and _heads_table(line, inner):
            break
        text = text_of(line)
        # In a sentence, or a heading such as "Question 3", a number is content.
        may_be_heading = not (is_at_edge or is_footer or line[1:] or text.isdecimal())
        is_content = may_be_heading or text.endswith((".", "?", "!"))
        forms = {text} if is_content else _forms(text, line, sheet.number)
        is_apart = not inner or distance(inner) - start > 2 * max(sizes)
        found.append(_MarginLine(line, start, forms, is_apart))
    return found


def _heads_table(line: Line, inner: Line) -> bool:
    """A long table repeats its header, which stands in the same columns as the next row."""
    if len(line) < 2 or len(line) != len(inner):
        return False
    is_close = abs(line[0].y - inner[0].y) < 4 * line[0].size
    return is_close and all(
        a.left < b.right and b.left < a.right for a, b in zip(line, inner, strict=True)
    )


def _forms(text: str, phrases: Line, page: int) -> set[str]:
    """The text, and the text with any one number counted from this page's."""
    forms = {text}
    for number in _NUMBER.finditer(text):
        forms.add(f"{text[: number.start()]}<{int(number[0]) - page}>{text[number.end() :]}")
    # Beside a page number that stands alone, the title may change with each section.
    ends = (phrases[0].text, phrases[-1].text)
    return forms | {f"<{int(end) - page}>" for end in ends if _NUMBER.fullmatch(end)}


def _running(lines: list[_MarginLine], nearby: list[_MarginLine]) -> list[_MarginLine]:
    """The outermost lines that repeat, as far as the last gap among them."""
    count = 0
    for number, line in enumerate(lines, 1):
        repeats = [other for other in nearby if line.repeats(other)]
        if not repeats:
            break
        if any(each.is_apart for each in (line, *repeats)):
            count = number
    return lines[:count]
