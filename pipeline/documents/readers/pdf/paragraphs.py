"""Writes a page's lines and tables as Markdown: paragraphs, headings, lists and code."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby, pairwise

import regex

from pipeline.documents import markdown
from pipeline.documents.readers.pdf.geometry import around
from pipeline.documents.readers.pdf.lines import Line, Spelling, lines_of, text_of
from pipeline.documents.readers.pdf.phrases import BOXES, BULLETS, NUMBERING
from pipeline.documents.readers.pdf.spans import Span, span_at
from pipeline.documents.readers.pdf.tables import Table

Paragraph = list[Span]  # a span for each line

_BULLET = re.compile(rf"[{BULLETS}] ?(?=\S)|[-*\u2013] (?=\D)")
_NUMBERED = re.compile(rf"(?:{NUMBERING}|[{BOXES}]|\d+(?:\.\d+)+\.?) ")
_SENTENCE_END = regex.compile(r"(?r)[\p{Sentence_Terminal}:][\p{Pe}\p{Pf}\"'⁰¹²³⁴-⁹]*$")
_HEADINGS = {1.6: "# ", 1.14: "## "}  # by their size, in times the body's
_LONGEST_HEADING = 160  # characters
_SAME_SIZE = 0.07
_TAB = 3  # ems


@dataclass(slots=True)
class Style:
    """How the pages of a batch are set."""

    size: float  # of the body
    is_bold: bool
    is_fixed: bool
    spelling: Spelling

    @classmethod
    def of(cls, phrases: list[Span]) -> Style:
        letters: Counter[tuple[float, bool, bool]] = Counter()
        for phrase in phrases:
            letters[round(phrase.size, 1), phrase.is_bold, phrase.is_fixed] += len(phrase.text)
        body = max(letters, key=letters.__getitem__, default=(10.0, False, False))
        return cls(*body, Spelling(phrases))


def markdown_of(columns: list[list[Line | Table]], style: Style) -> str:
    blocks: list[Paragraph | Table] = []
    for column in columns:
        own = list(_blocks(column, style))
        if isinstance(first := own[0], list) and (unfinished := _unfinished(blocks, first[0])):
            unfinished += first
            del own[0]
        blocks += own
    body = max(style.size, _usual_size(blocks))
    texts = [_written(block, style, body) for block in blocks]
    text = "".join(a + _between(a, b) for a, b in pairwise([*texts, ""]))
    return markdown.tidy(text)


def _unfinished(blocks: list[Paragraph | Table], line: Span) -> Paragraph | None:
    """The paragraph that a column's first line goes on with. Captions or notes may lie between."""
    for block in reversed(blocks):
        if isinstance(block, list) and _is_same_size(block[-1], line):
            return block if _runs_on(block[-1], line) else None
    return None


def _usual_size(blocks: list[Paragraph | Table]) -> float:
    """Of this page's long paragraphs, which may be in larger type than the other pages'."""
    return min(
        (block[0].size for block in blocks if isinstance(block, list) and block[3:]), default=0
    )


def _between(text: str, following: str) -> str:
    return "\n" if text.startswith("- ") and following.startswith("- ") else "\n\n"


def _blocks(column: list[Line | Table], style: Style) -> Iterator[Paragraph | Table]:
    for is_table, group in groupby(column, lambda each: isinstance(each, Table)):
        run = list(group)
        yield from (each for each in run if isinstance(each, Table))
        if not is_table:
            yield from _paragraphs([_whole(each) for each in run if isinstance(each, list)], style)


def _whole(line: Line) -> Span:
    """A tab stands for each wide gap."""
    if len(line) == 1:
        return line[0]
    main = max(line, key=lambda phrase: len(phrase.text))
    gaps = ("\t" if b.left - a.right > _TAB * main.size else " " for a, b in pairwise(line))
    text = "".join(gap + phrase.text for gap, phrase in zip(["", *gaps], line, strict=True))
    whole = span_at(text, line[0].left, line[-1].right, main.baseline, main.size, main.order)
    whole.is_bold = main.is_bold
    whole.is_fixed = all(phrase.is_fixed or phrase.text.isdecimal() for phrase in line)
    return whole


def _paragraphs(lines: list[Span], style: Style) -> list[Paragraph]:
    steps = sorted(_step(a, b) for a, b in pairwise(lines) if _runs_on(a, b))
    leading = steps[len(steps) // 2] if steps else 1.25
    margin = around(lines).right
    paragraphs = [[lines[0]]]
    for line in lines[1:]:
        last = paragraphs[-1]
        if _is_code([last[-1], line], style) and _step(last[-1], line) < 3:
            last.append(line)
        elif (_is_code(last, style) and last[1:]) or _begins(line, last, leading, margin):
            paragraphs.append([line])
        else:
            last.append(line)
    return paragraphs


def _step(above: Span, line: Span) -> float:
    return (line.baseline - above.baseline) / max(above.size, line.size)


def _is_same_size(a: Span, b: Span) -> bool:
    return abs(a.size - b.size) < _SAME_SIZE * a.size


def _runs_on(above: Span, line: Span) -> bool:
    """Whether a sentence plainly goes on from one line to the other."""
    starts_low = line.text[0].isalpha() and not line.text[0].isupper()
    is_long = above.width > 8 * above.size and above.is_bold == line.is_bold
    if not (starts_low and is_long and _is_same_size(above, line)):
        return False
    return not _SENTENCE_END.search(above.text) and not _NUMBERED.match(line.text)


def _begins(line: Span, paragraph: Paragraph, leading: float, margin: float) -> bool:
    """Whether a line begins a new paragraph after this one."""
    above = paragraph[-1]
    em = line.size
    if _step(above, line) > min(leading, 2.6) + 0.28 or _BULLET.match(line.text):
        return True
    if (
        line.text[0].islower()
        and not _NUMBERED.match(line.text)
        and not _SENTENCE_END.search(above.text)
    ):
        return abs(above.size - em) > 2 * _SAME_SIZE * em
    if not _is_same_size(above, line) or "\t" in above.text + line.text:
        return True
    has_ended = bool(_SENTENCE_END.search(above.text))
    if _NUMBERED.match(line.text) and (has_ended or _NUMBERED.match(paragraph[0].text)):
        return True
    if above.is_bold != line.is_bold and (has_ended or above.right < margin - 4 * em):
        return True
    indent = (line.left - above.left) / em
    is_centred = abs(line.x - above.x) < em / 2 and abs(indent) > 0.5
    if is_centred:
        return has_ended and above.width < line.width
    if paragraph[1:] and abs(indent) > 0.7 and has_ended:
        return True
    # A line is broken only where the next word would not fit.
    first_word = line.width * min(len(line.text.split()[0]), 14) / len(line.text)
    right = max(line.right, *(each.right for each in paragraph[-3:]))
    if has_ended or right - above.left < 20 * em:
        right = max(right, min(margin, right + 12 * em))
    return above.right + first_word + (1.5 if has_ended else 3) * em < right


def _is_code(lines: Paragraph, style: Style) -> bool:
    return not style.is_fixed and all(line.is_fixed for line in lines)


def _written(block: Paragraph | Table, style: Style, body: float) -> str:
    if isinstance(block, Table):
        return markdown.table(
            [style.spelling.joined(map(text_of, lines_of(cell))) for cell in row]
            for row in block.rows
        )
    if block[1:] and _is_code(block, style):
        return _code(block)
    text = style.spelling.joined(line.text for line in block)
    if bullet := _BULLET.match(text):
        return "- " + text[bullet.end() :]
    return _heading_mark(block, text, style, body) + text


def _code(lines: Paragraph) -> str:
    pitch = min(line.width / len(line.text) for line in lines) or 1
    left = around(lines).left
    indented = (" " * min(round((line.left - left) / pitch), 80) + line.text for line in lines)
    return "\n".join(["```", *indented, "```"])


def _heading_mark(lines: Paragraph, text: str, style: Style, body: float) -> str:
    if (
        len(text) > _LONGEST_HEADING
        or sum(map(str.isalpha, text)) < 2
        or text.endswith((".", ",", ";"))
    ):
        return ""
    for least, mark in _HEADINGS.items():
        if lines[0].size > least * body:
            return mark
    is_bold = not style.is_bold and all(line.is_bold for line in lines)
    return "### " if is_bold and len(lines) < 3 and lines[0].size > 0.9 * body else ""
