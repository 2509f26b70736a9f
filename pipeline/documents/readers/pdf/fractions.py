"""Finds fractions and roots by their bars. Read line by line, 3 over 4 would be two numbers."""

from __future__ import annotations

import re

from pipeline.documents.readers.pdf.geometry import Box, Sorted, around
from pipeline.documents.readers.pdf.phrases import joined
from pipeline.documents.readers.pdf.spans import Span, span_at

_AXIS = 0.27  # ems from the baseline of a formula up to its bars
_WIDEST = 250  # points
_REACH = 24  # points from a bar to its terms
_ONE_TERM = re.compile(r"[\d.]+|\w|√\(.*\)")


def with_fractions(spans: list[Span], level_rules: list[Box]) -> tuple[list[Span], list[Box]]:
    """The spans with each fraction as one, and the rules that are no fraction's bar."""
    bars = [rule for rule in level_rules if rule.width < _WIDEST]
    by_height = Sorted(spans if bars else [], "y")
    wholes: dict[Span, Span] = {}  # of the spans that are parts
    used = set()

    def whole_of(span: Span) -> Span:
        while span in wholes:
            span = wholes[span]
        return span

    for bar in sorted(bars, key=lambda bar: bar.width):  # inner fractions first
        level = by_height.between(bar.y - _REACH, bar.y + _REACH)
        close = (s for s in level if bar.left - _REACH < s.right and s.left < bar.right + _REACH)
        near = list(dict.fromkeys(map(whole_of, close)))
        if found := _root(bar, near) or _fraction(bar, near, level):
            parts, whole = found
            wholes |= dict.fromkeys(parts, whole)
            used.add(bar)
    spans = list(dict.fromkeys(map(whole_of, spans))) if wholes else spans
    return spans, [rule for rule in level_rules if rule not in used]


def _fraction(bar: Box, near: list[Span], level: list[Span]) -> tuple[list[Span], Span] | None:
    within = _within(bar, near)
    over = [span for span in within if 0 < bar.top - span.baseline < 0.9 * span.size]
    under = [span for span in within if -0.1 * span.size < span.top - bar.top < 0.8 * span.size]
    if not over or not under:
        return None
    size = max(span.size for span in over + under)
    terms = around(over), around(under)
    is_centred = all(abs(term.x - bar.x) < 0.2 * size for term in terms)
    is_filled = bar.width - max(term.width for term in terms) < 0.6 * size
    # An underlined figure above its total looks the same, but nothing is level with its rule.
    beside = [
        span
        for span in near
        if abs(span.baseline - _AXIS * span.size - bar.top) < 0.17 * span.size
        and -0.2 * size < max(span.left - bar.right, bar.left - span.right) < 1.5 * span.size
    ]
    is_alone = all(span in within or abs(span.y - bar.y) > 2 * size for span in level)
    is_alone &= len(within) == len(over + under)
    if not (is_centred and is_filled and (beside or is_alone)):
        return None
    line = (beside or under)[0]
    # The spaces keep 1 and 3/4 from reading as 13/4.
    text = f"{_term(over)}/{_term(under)}"
    margin = 0.2 * line.size
    whole = span_at(
        text, bar.left + margin, bar.right - margin / 2, line.baseline, line.size, line.order
    )
    return over + under, whole


def _root(bar: Box, near: list[Span]) -> tuple[list[Span], Span] | None:
    signs = [span for span in near if span.text == "√" and abs(span.right - bar.left) < 2]
    under = [span for span in _within(bar, near) if 0 < span.baseline - bar.top < 1.3 * span.size]
    if not signs or not under:
        return None
    base = max(under, key=lambda span: span.size)
    text = f"√({_line(under)})"
    return [signs[0], *under], span_at(
        text, signs[0].left, bar.right, base.baseline, base.size, base.order
    )


def _within(bar: Box, spans: list[Span]) -> list[Span]:
    return [span for span in spans if bar.left - 2 < span.left and span.right < bar.right + 2]


def _line(spans: list[Span]) -> str:
    return joined(sorted(spans, key=lambda span: span.left)).text


def _term(spans: list[Span]) -> str:
    text = _line(spans)
    return text if _ONE_TERM.fullmatch(text) else f"({text})"
