"""A page's glyphs as arrays: the letter that each draws, where, and in what type."""

from __future__ import annotations

import ctypes
import re
from dataclasses import dataclass, fields

import numpy as np
from pypdfium2 import PdfTextPage, raw

from pipeline.documents.readers.pdf import vertical
from pipeline.documents.readers.pdf.drawing import Objects
from pipeline.documents.readers.pdf.geometry import Floats, Indices, Mask
from pipeline.documents.readers.pdf.letters import letters_of, name_minus_signs, shift_digits
from pipeline.documents.readers.pdf.native import address, outputs, results

_SPACES = [0x09, 0x20, 0xA0, *range(0x2000, 0x200B), 0x202F, 0x3000]
_NO_INK = [*_SPACES, 0x0A, 0x0D, 0x200B, 0x200E, 0x200F, *range(0x202A, 0x202F), 0xFEFF]
_SHAPED = range(0x590, 0x1800)  # the scripts of western and southern Asia
_LEAST_SPACE = 0.14  # ems
_PLAIN_SPACE = 0.24  # ems
_WIDEST_TRACKING = 0.42  # ems between the letters of a word
_OVERPRINT = 0.13  # ems by which a copy is moved, to look bold or to cast a shadow
_FEWEST_SPACED_OUT = 5  # letters
_BOLD = re.compile(r"bold|black|heavy|demi|medi$|-bd|cmbx|sfbx|\.b$", re.IGNORECASE)
_FIXED = re.compile(r"mono(?!type)|courier|consol|menlo|cmtt|sftt|monl|typewriter", re.IGNORECASE)


@dataclass(slots=True)
class Glyphs:
    """Those that have ink, in the order drawn. Places are in the file's coordinates."""

    codes: Indices  # of Unicode
    is_spaced: Mask  # whether a space follows
    origins: Floats
    boxes: Floats
    orders: Indices  # of its text object, among the page's objects
    angles: Indices
    skews: Floats  # degrees by which it misses that angle
    sizes: Floats
    is_bold: Mask
    is_fixed: Mask  # in pitch, as code is

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, chosen: Indices | Mask) -> Glyphs:
        return Glyphs(*(getattr(self, field.name)[chosen] for field in fields(self)))


def glyphs_of(text_page: PdfTextPage, objects: Objects) -> Glyphs | None:
    page = address(text_page.raw)
    codes = results(raw.FPDFText_GetUnicode, page, np.arange(text_page.count_chars()))
    inked = np.flatnonzero(~np.isin(codes, _NO_INK))
    if not len(inked):
        return None
    is_spaced = np.isin(np.append(codes, 0)[inked + 1], _SPACES)
    codes = codes[inked]
    origins = outputs(raw.FPDFText_GetCharOrigin, page, inked)
    boxes = outputs(raw.FPDFText_GetLooseCharBox, page, inked)[:, [0, 3, 2, 1]]

    # Type is the same throughout a text object, so it is asked of each one's first glyph.
    owners = results(raw.FPDFText_GetTextObject, page, inked)
    is_first = np.diff(owners, prepend=-1) != 0
    own = np.cumsum(is_first) - 1
    texts = owners[is_first]
    by_address = np.argsort(objects.addresses)
    orders = by_address[np.searchsorted(objects.addresses, texts, sorter=by_address)]
    a, b, c, d, _, _ = outputs(raw.FPDFText_GetMatrix, page, inked[is_first]).T
    sizes = outputs(raw.FPDFTextObj_GetFontSize, texts)[:, 0]
    angles = np.degrees(np.arctan2(b * sizes, a * sizes))
    sizes = np.abs(sizes * (a * d - b * c)) / np.maximum(np.hypot(a, b), 1e-9)

    handles, fonts = np.unique(results(raw.FPDFTextObj_GetFont, texts), return_inverse=True)
    names = [_font_name(handle) for handle in handles.tolist()]
    is_bold = np.array([bool(_BOLD.search(name)) for name in names])
    is_fixed = np.array([bool(_FIXED.search(name)) for name in names])
    fonts = fonts[own]
    sizes = sizes[own]
    # And whether a glyph has a name is asked once for each of a font's.
    _, firsts, kinds = np.unique(codes * len(names) + fonts, return_index=True, return_inverse=True)
    is_unnamed = (results(raw.FPDFText_HasUnicodeMapError, page, inked[firsts]) > 0)[kinds]
    for font, name in enumerate(names):
        used = np.flatnonzero(fonts == font)
        codes[used] = letters_of(codes[used], is_unnamed[used], name)
        sizes[used] = _true_sizes(sizes[used], boxes[used])
    name_minus_signs(codes, page, inked, sizes)
    snapped = _snapped(angles)
    skews = (angles - snapped + 180) % 360 - 180
    level = np.flatnonzero(((snapped == 0) & (np.abs(skews) < 1))[own])
    widths = (boxes[:, 2] - boxes[:, 0]) / sizes.clip(1e-9)
    shapes = (100 * widths.clip(0, 9)).round().astype(int) * len(names) + fonts
    codes[level] = shift_digits(codes[level], page, inked[level], sizes[level], shapes[level])
    glyphs = Glyphs(
        codes,
        is_spaced,
        origins,
        boxes,
        orders[own],
        np.where(vertical.run_down(codes, origins, sizes), vertical.DOWN, snapped[own]),
        skews[own],
        sizes,
        is_bold[fonts],
        is_fixed[fonts],
    )
    if _are_in(codes, _SHAPED).any():
        _widen_clusters(glyphs, objects)
    _part_words(glyphs)
    _close_up_letters(glyphs, page, inked)
    return glyphs


def without_overprints(glyphs: Glyphs) -> Glyphs:
    """Text may be drawn several times over. PDFium drops only a copy that follows at once."""
    if not len(glyphs):
        return glyphs
    x, y = glyphs.origins.T
    narrowest = (glyphs.boxes[:, 2:] - glyphs.boxes[:, :2]).min(axis=1)
    reach = np.minimum(_OVERPRINT * glyphs.sizes, narrowest / 2)
    by_height = np.lexsort([y, glyphs.codes])
    is_new_line = np.diff(y[by_height], prepend=-np.inf) > reach[by_height]
    is_new_line |= np.diff(glyphs.codes[by_height], prepend=-1) != 0
    lines = np.cumsum(is_new_line)
    by_place = by_height[np.lexsort([x[by_height], lines])]
    steps = np.abs(np.diff(glyphs.origins[by_place], axis=0, prepend=np.inf)).max(axis=1)
    is_new_place = is_new_line | (steps > reach[by_place])
    # The longest text object is kept, since a copy may be clipped. It may itself have two letters
    # in one place, such as those of the glyph ff.
    lengths = np.bincount(glyphs.orders)
    ranks = (glyphs.orders - lengths[glyphs.orders] * len(lengths))[by_place]
    best = np.minimum.reduceat(ranks, np.flatnonzero(is_new_place))
    is_kept = ranks == best[np.cumsum(is_new_place) - 1]
    if is_kept.all():
        return glyphs
    glyphs = glyphs[np.sort(by_place[is_kept])]
    _part_words(glyphs)
    return glyphs


def _part_words(glyphs: Glyphs) -> None:
    """PDFium misses the space between two text objects where one of them has a copy."""
    is_last = (np.diff(glyphs.orders, append=-1) != 0) & (glyphs.angles == 0)
    glyphs.is_spaced |= is_last & (_gaps(glyphs) > _PLAIN_SPACE)


def _gaps(glyphs: Glyphs) -> Floats:
    """From each to the next of a level line, in ems."""
    gaps = np.append(glyphs.boxes[1:, 0] - glyphs.boxes[:-1, 2], np.inf)
    return gaps / glyphs.sizes.clip(1e-9)


def _close_up_letters(glyphs: Glyphs, page: int, inked: Indices) -> None:
    """A heading's letters may be spaced out, and PDFium then adds a space after each."""
    is_lone = glyphs.is_spaced & (glyphs.angles == 0) & (glyphs.codes < _SHAPED.start)
    edges = np.flatnonzero(np.diff(is_lone, prepend=False, append=False)).reshape(-1, 2)
    for start, stop in edges[edges[:, 1] - edges[:, 0] >= _FEWEST_SPACED_OUT]:
        run = np.arange(start, stop)
        text = "".join(map(chr, glyphs.codes[run]))
        if re.search(rf"[^\W\d]{{{_FEWEST_SPACED_OUT}}}", text):
            gaps = _gaps(glyphs)[run]
            is_narrow = gaps < min(np.median(gaps) + _LEAST_SPACE, _WIDEST_TRACKING)
            is_space = np.isin(results(raw.FPDFText_GetUnicode, page, inked[run] + 1), _SPACES)
            is_typed = is_space & (results(raw.FPDFText_IsGenerated, page, inked[run] + 1) == 0)
            glyphs.is_spaced[run[is_narrow & ~is_typed]] = False


def _widen_clusters(glyphs: Glyphs, objects: Objects) -> None:
    """Where several glyphs spell one syllable, PDFium gives its letters the ink of the first alone,
    and takes the others for a space."""
    is_shaped = _are_in(glyphs.codes, _SHAPED) & (glyphs.angles == 0)
    boxes = glyphs.boxes
    boxes[is_shaped, 0] = np.minimum(boxes[:, 0], glyphs.origins[:, 0])[is_shaped]
    lasts = np.flatnonzero(is_shaped & (np.diff(glyphs.orders, append=-1) != 0))
    silent = silent_texts(glyphs, objects)
    inks = dict(zip(silent.tolist(), objects.boxes(silent), strict=True))
    for last in lasts:
        order = glyphs.orders[last] + 1
        while (ink := inks.get(order)) is not None:
            is_beside = abs(ink[:2] - boxes[last, [2, 1]]).max() < 1.2 * glyphs.sizes[last]
            if is_beside and ink[3] > ink[1]:
                boxes[last, 2] = max(boxes[last, 2], ink[2])
            order += 1
    glyphs.is_spaced[lasts] &= np.abs(_gaps(glyphs)[lasts]) > _LEAST_SPACE


def silent_texts(glyphs: Glyphs, objects: Objects) -> Indices:
    """The orders of the text objects of which PDFium gives no glyph."""
    is_silent = objects.kinds == raw.FPDF_PAGEOBJ_TEXT
    is_silent[glyphs.orders] = False
    return np.flatnonzero(is_silent)


def _are_in(codes: Indices, block: range) -> Mask:
    return (codes >= block.start) & (codes < block.stop)


def _font_name(font: int) -> str:
    name = ctypes.create_string_buffer(256)
    results(raw.FPDFFont_GetBaseFontName, np.array([font]), ctypes.addressof(name), len(name))
    return name.value.decode("latin-1")


def _true_sizes(sizes: Floats, boxes: Floats) -> Floats:
    """A font that draws its own glyphs may do so at any scale."""
    scale = (boxes[:, 2:] - boxes[:, :2]).max(axis=1).sum() / max(sizes.sum(), 1e-9)
    return sizes * scale if scale > 4 else sizes


def _snapped(angles: Floats) -> Indices:
    """The lines of a scan's text are seldom quite level."""
    square = np.round(angles / 90) * 90
    return np.where(np.abs(angles - square) < 8, square, np.round(angles)).astype(int) % 360
