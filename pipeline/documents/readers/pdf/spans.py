"""Cuts a page's glyphs into spans: unbroken stretches of a line, in one size of type."""

from __future__ import annotations

import re
import unicodedata
from dataclasses import dataclass

import numpy as np

from pipeline.documents.readers.pdf.drawing import Drawing
from pipeline.documents.readers.pdf.geometry import Box, Floats, Mask, View
from pipeline.documents.readers.pdf.glyphs import Glyphs

# In ems. A span's box is lower than its type, so that close lines do not touch.
ASCENT = 0.7
DESCENT = 0.1
WIDE_GAP = 0.8  # wider than a space, and so perhaps between cells or columns
NARROW_GAP = 0.42  # which is enough between two numbers, or where it lines up with others

_STEP = 0.08  # of the baseline
_BACKSPACE = 0.7  # an accent is drawn by stepping back
_LEAST_LEADER = 5  # dots
_ACCENTS = {  # each as a glyph of its own, and as part of a letter
    **{accent: unicodedata.normalize("NFKD", accent)[1] for accent in "\xb4\u02dc¨˘˙˚\xb8¯"},
    **{"`": "\u0300", "\u02c6": "\u0302", "ˇ": "\u030c"},
}
_LIGATURE = re.compile("[\ufb00-\ufb06\u2f00-\u2fdf]")  # and the radicals that stand for Han
_FIGURE = re.compile(r"\W*\d[\d\W]*[a-zA-Z]{0,2}")
_HALF_PAIR = re.compile("[\ud800-\udfff]")


@dataclass(slots=True, eq=False)
class Span(Box):
    text: str
    size: float
    order: int  # in which it was drawn
    is_bold: bool = False
    is_fixed: bool = False
    is_spaced: bool = False  # whether the file has a space after it

    @property
    def baseline(self) -> float:
        return self.bottom - DESCENT * self.size


def span_at(text: str, left: float, right: float, baseline: float, size: float, order: int) -> Span:
    return Span(left, baseline - ASCENT * size, right, baseline + DESCENT * size, text, size, order)


def is_figure(phrase: Span) -> bool:
    return bool(_FIGURE.fullmatch(phrase.text))


def spans_of(glyphs: Glyphs, view: View, drawing: Drawing) -> list[Span]:
    boxes = view.boxes(glyphs.boxes)
    baselines = view.points(glyphs.origins)[:, 1]
    is_kept = ~_is_leader(glyphs) & ~_place_accents(glyphs, boxes, baselines)
    glyphs = glyphs[is_kept]
    boxes = boxes[is_kept]
    baselines = baselines[is_kept]
    if not len(glyphs):
        return []
    is_cut = _is_cut(glyphs, boxes, baselines) | _is_ruled(boxes, baselines, drawing.upright)
    is_cut |= _bounds_root(glyphs, boxes, baselines, drawing.level)
    starts = np.flatnonzero(np.append(True, is_cut))
    stops = np.append(starts[1:], len(glyphs))

    # Two characters for each glyph: its own, and a space or a NUL.
    pairs = np.column_stack([glyphs.codes, glyphs.is_spaced * ord(" ")])
    text = pairs.astype("<u4").tobytes().decode("utf-32-le", "surrogatepass")
    texts = [
        _plain(text[2 * start : 2 * stop - 1]) for start, stop in zip(starts, stops, strict=True)
    ]
    sizes = glyphs.sizes[starts]
    columns = [
        np.minimum.reduceat(boxes[:, 0], starts),
        baselines[starts] - ASCENT * sizes,
        np.maximum.reduceat(boxes[:, 2], starts),
        baselines[starts] + DESCENT * sizes,
        np.array(texts, object),
        sizes,
        glyphs.orders[starts],
        np.logical_and.reduceat(glyphs.is_bold, starts),
        np.logical_and.reduceat(glyphs.is_fixed, starts),
        glyphs.is_spaced[stops - 1],
    ]
    return list(map(Span, *(column.tolist() for column in columns)))


def _plain(text: str) -> str:
    text = text.replace("\0", "")
    if text.isascii():
        return text
    if _HALF_PAIR.search(text):
        text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    text = _LIGATURE.sub(lambda found: unicodedata.normalize("NFKC", found[0]), text)
    return unicodedata.normalize("NFC", text)


def _is_cut(glyphs: Glyphs, boxes: Floats, baselines: Floats) -> Mask:
    """Between each glyph and the next."""
    ems = glyphs.sizes[:-1]
    gaps = (boxes[1:, 0] - boxes[:-1, 2]) / ems
    is_digit = (glyphs.codes >= ord("0")) & (glyphs.codes <= ord("9"))
    parts_numbers = is_digit[:-1] & is_digit[1:] & ~glyphs.is_fixed[1:]
    parts_objects = np.diff(glyphs.orders) != 0
    return (
        (gaps > np.where(parts_numbers | parts_objects, NARROW_GAP, WIDE_GAP))
        | (np.diff(boxes[:, 0]) < -_BACKSPACE * ems)
        | (np.abs(np.diff(baselines)) > _STEP * ems)
        | (np.abs(np.diff(glyphs.sizes)) > _STEP * ems)
    )


def _is_ruled(boxes: Floats, baselines: Floats, rules: list[Box]) -> Mask:
    """Whether a rule stands between each glyph and the next. Text that overflows it is not cut."""
    is_ruled = np.zeros(len(boxes) - 1, bool)
    apart = np.flatnonzero(boxes[1:, 0] - boxes[:-1, 2] > 0.5)
    left = boxes[apart, 2] - 0.5
    right = boxes[apart + 1, 0] + 0.5
    heights = baselines[apart] - 2
    for rule in rules:
        is_between = (left < rule.left) & (rule.left < right)
        is_ruled[apart] |= is_between & (rule.top < heights) & (heights < rule.bottom)
    return is_ruled


def _bounds_root(glyphs: Glyphs, boxes: Floats, baselines: Floats, rules: list[Box]) -> Mask:
    """Whether a root's sign or its bar begins or ends between each glyph and the next."""
    is_sign = glyphs.codes == ord("√")
    is_bound = np.zeros(len(glyphs) - 1, bool)
    middles = (boxes[:, 0] + boxes[:, 2]) / 2
    for sign in np.flatnonzero(is_sign):
        for bar in (rule for rule in rules if abs(rule.left - boxes[sign, 2]) < 2):
            drops = (baselines - bar.y) / glyphs.sizes
            is_under = (drops > 0) & (drops < 1.3) & (bar.left < middles) & (middles < bar.right)
            is_bound |= np.diff(is_under)
    return is_bound | is_sign[1:] | is_sign[:-1]


def _is_leader(glyphs: Glyphs) -> Mask:
    """The dots that lead the eye to a page number or a figure are a gap."""
    is_dot = np.isin(glyphs.codes, [ord("."), ord("·"), ord("…")])
    runs = np.cumsum(np.diff(is_dot, prepend=False))
    return is_dot & (np.bincount(runs)[runs] >= _LEAST_LEADER)


def _place_accents(glyphs: Glyphs, boxes: Floats, baselines: Floats) -> Mask:
    """TeX draws an accent as a glyph of its own. Puts it in its letter, and says which to drop."""
    is_placed = np.zeros(len(glyphs), bool)
    for at in np.flatnonzero(np.isin(glyphs.codes, list(map(ord, _ACCENTS)))):
        middle = (boxes[at, 0] + boxes[at, 2]) / 2
        is_under = (boxes[:, 0] < middle) & (middle < boxes[:, 2])
        is_under &= np.abs(baselines - baselines[at]) < glyphs.sizes[at] / 2
        for letter in np.flatnonzero(is_under):
            base = chr(glyphs.codes[letter]).replace("\u0131", "i")
            accented = unicodedata.normalize("NFC", base + _ACCENTS[chr(glyphs.codes[at])])
            if len(accented) == 1 and base.isalpha():
                glyphs.codes[letter] = ord(accented)
                glyphs.is_spaced[letter] |= letter == at - 1 and glyphs.is_spaced[at]
                is_placed[at] = True
                break
    return is_placed
