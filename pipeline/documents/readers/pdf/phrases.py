"""Joins spans into phrases: the words of a line that only spaces part, with what is raised or
lowered among them. Layout is found from phrases alone."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from itertools import groupby, pairwise

from pipeline.documents import notation
from pipeline.documents.readers.pdf.geometry import Box, Sorted, around
from pipeline.documents.readers.pdf.spans import NARROW_GAP, WIDE_GAP, Span, is_figure, span_at

BULLETS = "•◦▪▫■●○◆◇♦❖➢➤►▶▸‣\u2043·∙\ufffd"
BOXES = "☐☑☒□✓✔✗✘"
NUMBERING = r"\(?(?:\d{1,3}|[a-zA-Z]|[ivx]{1,4})[.)]|\[\d{1,3}\]"

# These belong to the words after them, though a tab lies between.
_MARKER = re.compile(rf"[{BULLETS}{BOXES}]|{NUMBERING}")
_CURRENCY = re.compile(r"[$€£¥₩₹]")
_AMOUNT = re.compile(r"[-(\u2014\u2013\u2212]|\d")
# In ems.
_TAB = 3
_LEVEL = 0.22
_LEAST_SHIFT = 0.09
_SPACE = 0.14
_SMALLER = 0.9  # times the size of the type beside it
_DROP_CAP = 2.2
_LINED_UP = 5  # spans that begin at one place
_FIGURES_LINED_UP = 4  # that end at one place, or are centred on it
_STRIP = 10  # points of height, by which open phrases are looked up


class _Phrase:
    """One that is being joined, from the left."""

    def __init__(self, span: Span) -> None:
        self.spans = [span]
        self.base = span  # which has its size and its baseline
        self.right = span.right

    def takes(self, span: Span, widest_gap: float, walls: Sorted[Box]) -> bool:
        em = max(self.base.size, span.size)
        gap = (span.left - self.right) / em
        rise = (self.base.baseline - span.baseline) / em
        if self._takes_as_script_of_script(span, gap):
            return True
        if abs(rise) > 0.75 or gap > self._reach(span, widest_gap):
            return False
        if span.left < self.spans[-1].left - 0.1 * em:
            return False
        if any(_parts(wall, span) for wall in walls.between(self.right - 0.6, span.left + 0.6)):
            return False
        if span.size < _SMALLER * self.base.size:
            return (
                rise > -0.6
                and (rise < 0.7 or abs(gap) < _SPACE)
                and (gap < 0.5 or abs(rise) < _LEVEL)
            )
        if self.base.size < _SMALLER * span.size:
            return -0.7 < rise < _LEVEL and gap > -0.5
        is_touching = abs(gap) < _SPACE and abs(rise) < 0.55
        return gap > -0.5 and (abs(rise) < _LEVEL or is_touching)

    def distance_to(self, span: Span) -> tuple[bool, float]:
        """Raised text may be nearer to the line above, but that has no room for it."""
        return span.right < self.right - span.size, abs(self.base.baseline - span.baseline)

    def add(self, span: Span) -> None:
        self.spans.append(span)
        self.right = max(self.right, span.right)
        is_mark = len(self.spans) == 2 and _MARKER.fullmatch(self.base.text)
        if is_mark or self.base.size < _SMALLER * span.size:
            self.base = span

    def _takes_as_script_of_script(self, span: Span, gap: float) -> bool:
        last = self.spans[-1]
        if not span.size < _SMALLER * last.size < _SMALLER**2 * self.base.size:
            return False
        return abs(gap) < _SPACE and abs(last.baseline - span.baseline) < 0.7 * last.size

    def _reach(self, span: Span, widest_gap: float) -> float:
        last = self.spans[-1]
        if len(self.spans) == 1 and _MARKER.fullmatch(last.text):
            return _TAB
        if _CURRENCY.fullmatch(last.text) and _AMOUNT.match(span.text):
            return 3 * _TAB
        is_between_numbers = last.text[-1].isdigit() and span.text[0].isdigit()
        return min(widest_gap, NARROW_GAP) if is_between_numbers else widest_gap


def _parts(wall: Box, span: Span) -> bool:
    """The side of a box to tick does not part it from its label."""
    return wall.top < span.y < wall.bottom and wall.height > 1.2 * span.size


def phrases_of(spans: list[Span], upright_rules: list[Box]) -> list[Span]:
    spans = _with_drop_caps(spans)
    cells = _cell_starts(spans)
    walls = Sorted(upright_rules, "x")
    phrases: list[_Phrase] = []
    strips: dict[int, list[_Phrase]] = defaultdict(list)
    for span in sorted(spans, key=lambda span: span.left):
        strip = int(span.baseline // _STRIP)
        reach = int(span.size // _STRIP) + 1
        near = (each for at in range(strip - reach, strip + reach + 1) for each in strips[at][-4:])
        widest_gap = cells.get(span, WIDE_GAP)
        takers = [phrase for phrase in near if phrase.takes(span, widest_gap, walls)]
        if takers:
            min(takers, key=lambda phrase: phrase.distance_to(span)).add(span)
        else:
            phrases.append(_Phrase(span))
            strips[strip].append(phrases[-1])
    return [joined(phrase.spans) for phrase in phrases]


def _cell_starts(spans: list[Span]) -> dict[Span, float]:
    """The spans that seem to begin a cell or a column, each with the gap that would settle it."""
    lefts = Counter(round(2 * span.left) for span in spans)
    figures = [span for span in spans if is_figure(span)]
    rights = Counter(round(2 * span.right) for span in figures)
    middles = Counter(round(2 * span.x) for span in figures)
    starts = {}
    for before, span in pairwise(spans):
        if before.baseline - span.baseline > 0.9 * span.size:  # the last line of the cell before
            starts[span] = _SPACE
        elif not span.is_fixed:
            figures_in_line = max(rights[round(2 * span.right)], middles[round(2 * span.x)])
            if lefts[round(2 * span.left)] >= _LINED_UP or figures_in_line >= _FIGURES_LINED_UP:
                starts[span] = NARROW_GAP
    return starts


def joined(spans: list[Span]) -> Span:
    """Spans of one line, from the left."""
    if len(spans) == 1:
        return spans[0]
    largest = max(
        span.size for span in spans if not _MARKER.fullmatch(span.text) or span is spans[-1]
    )
    base = max((s for s in spans if s.size > _SMALLER * largest), key=lambda span: len(span.text))
    box = around(spans)
    order = min(span.order for span in spans)
    phrase = span_at(_text(spans, base), box.left, box.right, base.baseline, base.size, order)
    worded = [span for span in spans if span.size > _SMALLER * largest and len(span.text) > 1]
    phrase.is_bold = all(span.is_bold for span in worded or [base])
    phrase.is_fixed = all(span.is_fixed for span in spans)
    phrase.is_spaced = spans[-1].is_spaced
    return phrase


def _text(spans: list[Span], base: Span) -> str:
    def side(span: Span) -> int:
        rise = (base.baseline - span.baseline) / base.size
        least = _LEAST_SHIFT if span.size < _SMALLER * base.size else _LEVEL
        if abs(rise) < least or (not any(map(str.isalnum, span.text)) and span.size >= base.size):
            return 0
        return 1 if rise > 0 else -1

    text = ""
    right = spans[0].left
    before = spans[0]
    for shift, group in groupby(spans, side):
        run = list(group)
        if shift:
            words = _text(run, max(run, key=lambda span: span.size))
            words = notation.raised(words) if shift > 0 else notation.lowered(words)
        else:
            words = run[0].text + "".join(_space(a, a.right, b) + b.text for a, b in pairwise(run))
        text += (text and _space(before, right, run[0])) + words
        before = run[-1]
        right = max(right, before.right)
    return text


def _space(before: Span, right: float, span: Span) -> str:
    gap = (span.left - right) / max(before.size, span.size)
    return " " if gap > _SPACE or (before.is_spaced and gap > 0.02) else ""


def _with_drop_caps(spans: list[Span]) -> list[Span]:
    """A large first letter stands beside several lines, and belongs to the first."""
    for capital in [span for span in spans if len(span.text) == 1 and span.size > 16]:
        beside = [
            span
            for span in spans
            if _DROP_CAP * span.size < capital.size
            and abs(span.left - capital.right) < span.size
            and capital.top < span.baseline < capital.bottom
        ]
        if capital.text.isalpha() and len(beside) > 1:
            min(beside, key=lambda span: span.top).text = (
                capital.text + min(beside, key=lambda span: span.top).text
            )
            for span in beside:
                span.left = capital.left
            spans = [span for span in spans if span is not capital]
    return spans
