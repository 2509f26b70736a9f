"""Patents, bills and manuscripts number every fifth line. Left in, those would join the text."""

from itertools import groupby, pairwise

from pipeline.documents.readers.pdf.geometry import around, covered
from pipeline.documents.readers.pdf.spans import Span

_EVERY = 5
_FEWEST = 4
_LEAST_PROSE = 100  # characters for each number


def without_line_numbers(spans: list[Span]) -> list[Span]:
    numbers = [
        s for s in spans if len(s.text) < 4 and s.text.isdecimal() and int(s.text) % _EVERY == 0
    ]
    series: set[Span] = set()
    for left, right in covered(((number.left, number.right) for number in numbers), 0):
        column = sorted((s for s in numbers if left <= s.x <= right), key=lambda span: span.y)
        for is_series, pairs in groupby(pairwise(column), lambda pair: _counts_lines(*pair)):
            run = {span for pair in pairs for span in pair}
            if is_series and len(run) >= _FEWEST and not _are_labels(run, spans):
                series |= run
    return [span for span in spans if span not in series]


def _counts_lines(upper: Span, lower: Span) -> bool:
    lines = int(lower.text) - int(upper.text)
    return lines > 0 and lines * upper.size < lower.y - upper.y < 2.6 * lines * upper.size


def _are_labels(numbers: set[Span], spans: list[Span]) -> bool:
    """A table's column has other cells between them, and a chart's scale has no prose beside it."""
    strip = around(list(numbers))
    beside = [span for span in spans if strip.top < span.y < strip.bottom and span not in numbers]
    prose = sum(len(span.text) for span in beside if " " in span.text)
    return sum(map(strip.holds, beside)) >= len(numbers) or prose < _LEAST_PROSE * len(numbers)
