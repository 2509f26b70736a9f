"""A page's glyphs as arrays: the letter that each draws, where, and in what type."""

from __future__ import annotations

import ctypes
import re
from dataclasses import dataclass, fields

import numpy as np
from pypdfium2 import PdfTextPage, raw

from pipeline.documents.readers.pdf.drawing import Objects
from pipeline.documents.readers.pdf.geometry import Floats, Indices, Mask
from pipeline.documents.readers.pdf.letters import letters_of, name_minus_signs
from pipeline.documents.readers.pdf.native import address, outputs, results

_SPACES = [0x09, 0x20, 0xA0, *range(0x2000, 0x200B), 0x202F, 0x3000]
_NO_INK = [*_SPACES, 0x0A, 0x0D, 0x200B, 0x200E, 0x200F, *range(0x202A, 0x202F), 0xFEFF]
_SHAPED = range(0x590, 0x1800)  # the scripts of western and southern Asia
_IDEOGRAPHIC = range(0x3000, 0xA000)
_FULL_WIDTH = range(0xFE10, 0xFFF0)
_LEAST_SPACE = 0.14  # ems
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
    glyphs = Glyphs(
        codes,
        is_spaced,
        origins,
        boxes,
        orders[own],
        np.where(_run_down(codes, origins, sizes), 270, _snapped(angles)[own]),
        sizes,
        is_bold[fonts],
        is_fixed[fonts],
    )
    if _are_in(codes, _SHAPED).any():
        _widen_clusters(glyphs, objects)
    return glyphs


def _widen_clusters(glyphs: Glyphs, objects: Objects) -> None:
    """Where several glyphs spell one syllable, PDFium gives its letters the ink of the first alone,
    and takes the others for a space."""
    is_shaped = _are_in(glyphs.codes, _SHAPED) & (glyphs.angles == 0)
    boxes = glyphs.boxes
    boxes[is_shaped, 0] = np.minimum(boxes[:, 0], glyphs.origins[:, 0])[is_shaped]
    lasts = np.flatnonzero(is_shaped & (np.diff(glyphs.orders, append=-1) != 0))
    is_silent = objects.kinds == raw.FPDF_PAGEOBJ_TEXT
    is_silent[glyphs.orders] = False
    silent = np.flatnonzero(is_silent)
    inks = dict(zip(silent.tolist(), objects.boxes(silent), strict=True))
    for last in lasts:
        order = glyphs.orders[last] + 1
        while (ink := inks.get(order)) is not None:
            is_beside = abs(ink[:2] - boxes[last, [2, 1]]).max() < 1.2 * glyphs.sizes[last]
            if is_beside and ink[3] > ink[1]:
                boxes[last, 2] = max(boxes[last, 2], ink[2])
            order += 1
    gaps = np.append(boxes[1:, 0] - boxes[:-1, 2], np.inf) / glyphs.sizes
    glyphs.is_spaced[lasts] &= np.abs(gaps[lasts]) > _LEAST_SPACE


def _are_in(codes: Indices, block: range) -> Mask:
    return (codes >= block.start) & (codes < block.stop)


def _font_name(font: int) -> str:
    name = ctypes.create_string_buffer(256)
    results(raw.FPDFFont_GetBaseFontName, np.array([font]), ctypes.addressof(name), len(name))
    return name.value.decode("latin-1")


def _run_down(codes: Indices, origins: Floats, sizes: Floats) -> Mask:
    """Chinese and Japanese may be set in lines that run down. Those are read as turned text is."""
    across, up = np.diff(origins, axis=0).T / sizes[1:].clip(1e-9)
    is_under = (np.abs(across) < 0.05) & (up < -0.4) & (up > -1.15)
    is_under &= _are_in(codes[1:], _IDEOGRAPHIC) | _are_in(codes[1:], _FULL_WIDTH)
    is_amid = np.pad(is_under[1:] & is_under[:-1], 1)[: len(codes)]
    return is_amid | np.roll(is_amid, 1) | np.roll(is_amid, -1)


def _true_sizes(sizes: Floats, boxes: Floats) -> Floats:
    """A font that draws its own glyphs may do so at any scale."""
    scale = (boxes[:, 2:] - boxes[:, :2]).max(axis=1).sum() / max(sizes.sum(), 1e-9)
    return sizes * scale if scale > 4 else sizes


def _snapped(angles: Floats) -> Indices:
    """The lines of a scan's text are seldom quite level."""
    square = np.round(angles / 90) * 90
    return np.where(np.abs(angles - square) < 8, square, np.round(angles)).astype(int) % 360
