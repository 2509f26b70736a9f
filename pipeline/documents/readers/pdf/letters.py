"""Which letter a glyph is, where its font says so wrongly or not at all."""

import re
import sys

import numpy as np
from pypdfium2 import raw

from pipeline.documents import notation
from pipeline.documents.readers.pdf.geometry import Floats, Indices, Mask
from pipeline.documents.readers.pdf.native import outputs

UNKNOWN = "\ufffd"  # stands for a glyph whose font does not say which letter it is

_LINE_END_HYPHENS = [0x02, 0xAD, 0xFFFE]  # PDFium's marks, and a soft hyphen that was drawn
# Where TeX's bitmap fonts have their ligatures. They name no glyph, and are otherwise ASCII.
_TEX_LIGATURES = dict(zip([*range(11, 16), *range(27, 32)], "ﬀﬁﬂﬃﬄ" * 2, strict=True))
_TEX_TEXT = re.compile(r"\bCM(R|TI|BX|SS)\d")


def letters_of(codes: Indices, is_unnamed: Mask, font: str) -> Indices:
    """What one font's glyphs are to a reader. PDFium gives an unnamed one as its number."""
    codes[np.isin(codes, _LINE_END_HYPHENS) & ~is_unnamed] = ord("-")
    if notation.in_symbol_font(font, "a") != "a":
        is_raw = is_unnamed | (codes >> 8 == 0xF0) | (codes < 0x80)
        seen = notation.in_symbol_font(font, "".join(map(chr, codes[is_raw])))
        codes[is_raw] = list(map(ord, seen))
    elif _TEX_TEXT.search(font) and not is_unnamed.any():
        # macOS names these two wrongly when it saves a TeX file again.
        codes[codes == ord("↵")] = ord("ﬀ")
        codes[codes == 0] = ord("ﬃ")
    elif is_unnamed.any() and _spell_words(codes[is_unnamed]):
        for code, ligature in _TEX_LIGATURES.items():
            codes[is_unnamed & (codes == code)] = ord(ligature)
    else:
        codes[is_unnamed] = ord(UNKNOWN)
    is_control = (codes < 0x20) | ((codes >= 0x7F) & (codes < 0xA0))
    is_private = (codes >= 0xE000) & (codes < 0xF900)
    return np.where(is_control | is_private | (codes > sys.maxunicode), ord(UNKNOWN), codes)


def _spell_words(codes: Indices) -> bool:
    """Whether glyphs' numbers are ASCII, as they are in many old fonts."""
    text = "".join(map(chr, codes.clip(0, 0xFF)))
    letters = len(re.findall("[A-Za-z]", text))
    vowels = len(re.findall("[AEIOUYaeiouy]", text))
    is_plain = len(re.findall("[A-Za-z0-9.,()-]", text)) > 0.85 * len(text)
    return is_plain and (letters < 10 or 0.25 < vowels / letters < 0.6)


def name_minus_signs(codes: Indices, page: int, inked: Indices, sizes: Floats) -> None:
    """Fonts for formulas often leave it unnamed. It is a thin bar, as wide as a digit."""
    unknown = np.flatnonzero(codes == ord(UNKNOWN))
    inks = outputs(raw.FPDFText_GetCharBox, page, inked[unknown])
    left, right, bottom, top = inks.T / sizes[unknown].clip(1e-9)
    is_bar = (top - bottom < 0.13) & (right - left > 0.4) & (right - left < 0.8)
    codes[unknown[is_bar]] = ord("\u2212")


def shift_digits(
    codes: Indices, page: int, inked: Indices, sizes: Floats, shapes: Indices
) -> Indices:
    """A font's own raised or lowered digit may be named as a plain one, and only its ink tells.

    `shapes` numbers the glyphs by font and width, so that each form of a digit is measured once.
    """
    digits = np.flatnonzero((codes >= ord("0")) & (codes <= ord("9")))
    forms = shapes[digits] * 10 + codes[digits] - ord("0")
    _, firsts, kinds = np.unique(forms, return_index=True, return_inverse=True)
    asked = digits[firsts]
    baselines = outputs(raw.FPDFText_GetCharOrigin, page, inked[asked])[:, 1]
    inks = outputs(raw.FPDFText_GetCharBox, page, inked[asked])
    bottom, top = (inks[:, 2:].T - baselines) / sizes[asked].clip(1e-9)
    is_small = (top - bottom > 0.25) & (top - bottom < 0.52)
    for is_shifted, shift in (bottom > 0.22, notation.raised), (top < 0.35, notation.lowered):
        chosen = digits[(is_small & is_shifted)[kinds]]
        codes[chosen] = [ord(shift(chr(code))) for code in codes[chosen]]
    return codes
