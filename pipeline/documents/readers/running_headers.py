"""Finds the headers, footers and page numbers that run through a PDF, and takes them out.

Such a line lies in the margin and stands apart from the body. A page nearby has it at the same
height, and the same but for the page's number. Where the body could begin, a line that looks like a
heading is kept.
"""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass
from itertools import pairwise
from statistics import median

from liteparse import ParsedPage, TextItem

from pipeline.documents.readers.pdf_blocks import TextBlock, holds

_MARGIN = 0.16  # of the page's height
_EDGE = 0.06  # the part of that in which no body begins
_MOST_LINES = 3  # in one margin
_NEARBY = (-2, -1, 1, 2)  # left and right pages often have different headers
_HEADING_SIZE = 1.15  # times the body's
_DRIFT = 3  # points by which a line's height may differ between pages
_NUMBER = re.compile(r"(?<![\w.,])\d{1,6}(?![.,]?\w)")
_MARKUP = r"[\s*_\\`]*"


@dataclass(slots=True)
class _Line:
    items: list[TextItem]
    distance: float  # from the nearer edge of the page
    forms: set[str]  # of which a repeat has at least one
    is_footer: bool
    is_apart: bool  # whether a blank line or more lies on its inner side

    def repeats(self, other: _Line) -> bool:
        return abs(self.distance - other.distance) < _DRIFT and bool(self.forms & other.forms)


def remove_running_headers(pages: list[ParsedPage], blocks: list[list[TextBlock]]) -> None:
    """From each page's blocks."""
    sizes = [item.height for page in pages for item in page.text_items for _ in item.text.split()]
    largest = _HEADING_SIZE * median(sizes or [0])
    for is_footer in False, True:
        margins = [_margin(page, is_footer, largest) for page in pages]
        for at, lines in enumerate(margins):
            nearby = [margins[at + step] for step in _NEARBY if 0 <= at + step < len(pages)]
            for line in _running(lines, [line for margin in nearby for line in margin]):
                _remove(line, blocks[at])


def _margin(page: ParsedPage, is_footer: bool, largest: float) -> list[_Line]:
    """The lines that could be running ones, from the edge inward."""

    def distance(item: TextItem) -> float:
        return page.height - item.y - item.height if is_footer else item.y

    rows: dict[float, list[TextItem]] = defaultdict(list)
    start = end = float("-inf")
    for item in sorted(page.text_items, key=distance):
        if item.text.strip() and item.rotation % 180 == 0:
            if distance(item) + item.height / 2 > end:
                start, end = distance(item), distance(item) + item.height
            rows[start].append(item)
    lines, starts = [], [*rows, page.height]
    for start, following in pairwise(starts[: _MOST_LINES + 1]):
        items = sorted(rows[start], key=lambda item: item.x)
        heights = [item.height for item in items]
        is_at_edge = start < _EDGE * page.height
        may_be_large = is_at_edge and page.height > page.width  # a slide's title is at its edge
        if start > _MARGIN * page.height or (min(heights) > largest and not may_be_large):
            break
        text = " ".join(word for item in items for word in item.text.split())
        # In a sentence, or a heading such as "Question 3", a number is content.
        may_be_heading = not (is_at_edge or is_footer or items[1:] or text.isdecimal())
        is_content = may_be_heading or text.endswith((".", "?", "!"))
        forms = {text} if is_content else _forms(text, items, page.page_num)
        lines.append(_Line(items, start, forms, is_footer, following - start > 2 * max(heights)))
    return lines


def _forms(text: str, items: list[TextItem], page: int) -> set[str]:
    """The text, and the text with any one number counted from this page's."""
    forms = {text}
    for number in _NUMBER.finditer(text):
        forms.add(f"{text[: number.start()]}<{int(number[0]) - page}>{text[number.end() :]}")
    # Beside a page number that stands alone, the title may change with each section.
    ends = (item.text.strip() for item in (items[0], items[-1]))
    return forms | {f"<{int(end) - page}>" for end in ends if _NUMBER.fullmatch(end)}


def _running(lines: list[_Line], nearby: list[_Line]) -> list[_Line]:
    """The outermost lines that repeat, as far as the last gap among them."""
    count = 0
    for number, line in enumerate(lines, 1):
        repeats = [other for other in nearby if line.repeats(other)]
        if not repeats:
            break
        if any(each.is_apart for each in (line, *repeats)):
            count = number
    return lines[:count]


def _remove(line: _Line, blocks: list[TextBlock]) -> None:
    """The library may have parted the line's items among blocks, or joined them to a paragraph."""
    for block in blocks:
        inside = [item.text for item in line.items if holds(block.box, item)]
        if not inside or (block.kind == "table" and inside[1:]):  # a long table repeats its header
            continue
        whole = _cut(" ".join(inside), block.text, line.is_footer)
        if whole == block.text:
            for phrase in reversed(inside) if line.is_footer else inside:
                whole = _cut(phrase, whole, line.is_footer)
        block.text = whole


def _cut(phrase: str, text: str, is_last: bool) -> str:
    """Without the phrase's first or last occurrence, whatever emphasis it has."""
    letters = _MARKUP.join(map(re.escape, "".join(phrase.split())))
    if not (found := list(re.finditer(rf"(?<!\S)[*_]*{letters}[*_]*(?!\S)", text))):
        return text
    match = found[-1 if is_last else 0]
    return f"{text[: match.start()].rstrip(' ')} {text[match.end() :].lstrip(' ')}".strip()
