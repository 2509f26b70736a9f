"""Arabic, Hebrew and the other scripts that run from right to left.

A PDF places glyphs as they are seen, and text is stored as it is read. PDFium's own turning round
reverses a ligature's letters, and misplaces Latin words. So glyphs are sorted from the left again,
and each phrase is turned round once it is whole.
"""

from __future__ import annotations

import unicodedata

import numpy as np
import regex

from pipeline.documents.readers.pdf.geometry import Floats, Indices, Mask, View
from pipeline.documents.readers.pdf.glyphs import Glyphs

LETTER = regex.compile(r"[\p{Bidi_Class=R}\p{Bidi_Class=AL}]")

_LATIN = regex.compile(r"\p{Bidi_Class=L}")
_ARABIC = regex.compile(r"\p{Bidi_Class=AL}")
_LATIN_RUN = (
    r"[\^_]\{[^}]*\}"  # raised or lowered text
    r"|(?:\d[\d.,]*)?\p{Bidi_Class=L}"
    r"(?:[^\p{Bidi_Class=R}\p{Bidi_Class=AL}]*[\p{Bidi_Class=L}\p{N}])?"
)
# A hyphen to the left of a number is a minus sign, unless that number begins the phrase.
_MINUS = r"(?<!\S)(?:\u2212|-(?!\p{N}+$))"
_SIGN_ON_THE_RIGHT = regex.compile(r"^(\d[\d.,]*%?)([-+\u2212])$")
# Among Arabic letters, a sign or a hyphen is no part of a number. Among Hebrew ones, it is.
_FORWARD_IN_ARABIC = regex.compile(rf"({_LATIN_RUN}|\p{{N}}+(?:[.,:/\u066b\u066c]\p{{N}}+)*)")
_FORWARD_IN_HEBREW = regex.compile(
    rf"({_LATIN_RUN}|(?:{_MINUS})?[#\p{{Sc}}]?\p{{N}}+(?:[-+.,:/]\p{{N}}+)*[%\p{{Sc}}]?)"
)
_BACKWARD_RUN = regex.compile(rf"\p{{M}}*{LETTER.pattern}(?:\P{{Bidi_Class=L}}*{LETTER.pattern})?")
_AFTER_LATIN = regex.compile(r"(?<=\p{Latin})(?=\p{L})(?=\p{Bidi_Class=AL})")
_JOINED_FORMS = regex.compile(r"[\ufb1d-\ufdff\ufe70-\ufefc]+")
_BRACKETS = ("(", ")"), ("[", "]"), ("«", "»")
_LAM = 0x644
_ALEFS = [0x622, 0x623, 0x625, 0x627]
_SPACE = 0.14  # ems
_NEARBY = 40  # glyphs within which a vowel sign is drawn of its letter


def is_right_to_left(text: str) -> bool:
    return not text.isascii() and len(LETTER.findall(text)) > len(_LATIN.findall(text))


def from_the_left(glyphs: Glyphs, view: View) -> Glyphs:
    """Line by line, if any of them runs backward."""
    codes = glyphs.codes
    is_backward = ((codes >= 0x590) & (codes < 0x900)) | ((codes >= 0xFB1D) & (codes < 0xFEFD))
    if not is_backward.any():
        return glyphs
    is_sign = is_backward & np.array([unicodedata.category(chr(code)) == "Mn" for code in codes])
    bases = _bases(view.boxes(glyphs.boxes), is_sign)
    glyphs.origins = glyphs.origins[bases]
    glyphs.boxes = glyphs.boxes[bases]
    x, y = view.points(glyphs.origins).T
    heights = np.unique(y)
    lines = np.cumsum(np.diff(heights, prepend=-np.inf) > 0.6)[np.searchsorted(heights, y)]
    # PDFium has reversed the letters of one glyph, as they should be here, unless it named them
    # itself. Of those that it names, only lam and alef are common.
    is_lam = is_backward & (codes == _LAM) & _is_paired(x, np.isin(codes, _ALEFS))
    order = np.lexsort([is_lam, ~is_sign, x.round(2), lines])
    glyphs = glyphs[order]
    boxes = view.boxes(glyphs.boxes)
    gaps = np.append(boxes[1:, 0] - boxes[:-1, 2], 0)
    glyphs.is_spaced = gaps > _SPACE * glyphs.sizes
    return glyphs


def _bases(boxes: Floats, is_sign: Mask) -> Indices:
    """Each glyph itself, but for a vowel sign the letter that it is nearest."""
    bases = np.arange(len(boxes))
    middles = (boxes[:, :2] + boxes[:, 2:]) / 2
    letters = np.flatnonzero(~is_sign)
    for sign in np.flatnonzero(is_sign) if len(letters) else ():
        at = np.searchsorted(letters, sign)
        near = letters[max(at - _NEARBY, 0) : at + _NEARBY]
        x, y = middles[sign]
        outside = np.maximum(boxes[near, 0] - x, x - boxes[near, 2]).clip(0)
        apart = np.abs(middles[near] - [x, y]) @ [0.05, 0.5]
        bases[sign] = near[np.argmin(outside + apart)]
    return bases


def _is_paired(x: Floats, is_other: Mask) -> Mask:
    """Whether a glyph's letters are this one and one of the others, and no more."""
    glyphs = np.cumsum(np.diff(x, prepend=np.inf) != 0)
    return ((np.bincount(glyphs) == 2) & (np.bincount(glyphs, is_other) == 1))[glyphs]


def as_read(seen: str, is_on_backward_page: bool) -> str:
    """A phrase's text, given from the left."""
    if seen.isascii() or not LETTER.search(seen):
        return _SIGN_ON_THE_RIGHT.sub(r"\2\1", seen) if is_on_backward_page else seen
    if is_on_backward_page or is_right_to_left(seen):
        text = _turned(seen)
    else:
        text = _BACKWARD_RUN.sub(lambda run: _turned(run[0]), seen)
    return _JOINED_FORMS.sub(lambda forms: unicodedata.normalize("NFKC", forms[0]), text)


def _turned(seen: str) -> str:
    forward = _FORWARD_IN_ARABIC if _ARABIC.search(seen) else _FORWARD_IN_HEBREW
    runs = forward.split(seen)
    runs[::2] = [run[::-1] for run in runs[::2]]
    # Word draws the space after a Latin word on its wrong side.
    text = _AFTER_LATIN.sub(" ", "".join(reversed(runs)))
    for opening, closing in _BRACKETS:
        text = _facing(text, opening, closing)
    return text


def _facing(text: str, opening: str, closing: str) -> str:
    """Files differ on whether a mirrored bracket is named by its look. Its spaces settle it."""
    letters = list(f" {text} ")
    is_open = False
    for at, letter in enumerate(letters):
        if letter in (opening, closing):
            follows_word = not letters[at - 1].isspace()
            leads_word = letters[at + 1].isalnum()
            is_open = leads_word if leads_word != follows_word else not is_open
            letters[at] = opening if is_open else closing
    return "".join(letters[1:-1])
