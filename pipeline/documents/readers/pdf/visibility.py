"""Which of a page's glyphs a reader sees.

Text can be painted with no ink, in its background's colour, outside the page or its clip, under a
later shape, or in a layer that is turned off. Places and colours say which text may be hidden. Only
then is the page rendered, which is slow, to see whether anything shows there.
"""

from __future__ import annotations

import numpy as np
from pypdfium2 import PdfPage, raw

from pipeline.documents.readers.pdf.drawing import SAME_COLOUR, Drawing, Objects
from pipeline.documents.readers.pdf.geometry import Floats, Mask, View, centres, inside
from pipeline.documents.readers.pdf.glyphs import Glyphs, silent_texts
from pipeline.documents.readers.pdf.native import outputs, results

_OUTLINED = [raw.FPDF_TEXTRENDERMODE_STROKE, raw.FPDF_TEXTRENDERMODE_STROKE_CLIP]
_SMALLEST = 0.001  # of the page's longer side: under a point, on a letter
_PIXELS = 1200  # on the longer side
_CONTRAST = 12  # of 255


def is_seen(page: PdfPage, view: View, glyphs: Glyphs, objects: Objects, drawing: Drawing) -> Mask:
    middles = centres(glyphs.boxes)
    clips = objects.clips[glyphs.orders]
    margins = glyphs.sizes[:, None] / 4
    is_unclipped = ((clips[:, :2] - margins <= middles) & (middles <= clips[:, 2:] + margins)).all(
        1
    )
    is_on_page = inside(middles, np.array([view.page]))[:, 0]
    is_shown = is_unclipped & is_on_page & (glyphs.sizes > _SMALLEST * max(view.size))

    # A word stands for its glyphs, since a shape may cover only some words of a text object.
    is_first = (np.diff(glyphs.orders, prepend=-1) != 0) | np.roll(glyphs.is_spaced, 1)
    starts = np.flatnonzero(is_first)
    own = np.cumsum(is_first) - 1
    least = np.minimum.reduceat(glyphs.boxes[:, :2], starts)
    most = np.maximum.reduceat(glyphs.boxes[:, 2:], starts)
    words = np.hstack([least, most])
    points = view.points(centres(words))
    orders = glyphs.orders[starts]
    texts, word_texts = np.unique(objects.addresses[orders], return_inverse=True)
    modes = results(raw.FPDFTextObj_GetTextRenderMode, texts)[word_texts]
    inks = outputs(raw.FPDFPageObj_GetFillColor, texts)[word_texts]
    outlined = np.flatnonzero(np.isin(modes, _OUTLINED))
    inks[outlined] = outputs(raw.FPDFPageObj_GetStrokeColor, texts[word_texts[outlined]])

    is_inkless = (modes == raw.FPDF_TEXTRENDERMODE_INVISIBLE) | (inks[:, 3] == 0)
    is_stencil = modes == raw.FPDF_TEXTRENDERMODE_CLIP  # it shows what is painted through it
    is_on_paint = inside(points, drawing.paints)
    is_under_paint = is_on_paint & (drawing.orders > orders[:, None])
    is_covered = is_under_paint.any(axis=1)
    is_on_picture = (is_on_paint & drawing.is_picture).any(axis=1)
    blends_in = np.abs(drawing.colours_at(points, orders) - inks[:, :3]).max(axis=1) <= SAME_COLOUR
    is_doubtful = ~is_inkless & (is_covered | is_stencil | blends_in | objects.is_in_layer[orders])

    # A scan's text has no ink, and says what its picture shows. Inked words say it themselves.
    is_word_seen = ~is_inkless
    unread = np.flatnonzero(is_inkless & is_on_picture)
    is_word_seen[unread] = ~inside(centres(words[unread]), words[~is_inkless]).any(axis=1)
    if is_doubtful.any():
        is_word_seen[is_doubtful] = _show_anything(page, view, words[is_doubtful])
    # What shows there may be other words, written on a patch over these.
    is_opaque = ~np.isnan(drawing.colours[:, 0])
    patched = np.flatnonzero((is_under_paint & is_opaque).any(axis=1) & is_word_seen)
    on_top = words[is_word_seen & ~is_inkless & ~is_covered & is_on_paint.any(axis=1)]
    replaced = patched[_overlap(_cores(words[patched]), _cores(on_top)).any(axis=1)]
    if len(replaced):
        # Where a word is written again on the patch, PDFium gives only the covered copy.
        copies = objects.boxes(silent_texts(glyphs, objects))
        copies = copies[copies[:, 3] > copies[:, 1]]
        is_word_seen[replaced] = _overlap(_cores(words[replaced]), copies).any(axis=1)
    return is_shown & is_word_seen[own]


def _cores(boxes: Floats) -> Floats:
    """A word's box may reach another line, or the edge of what covers it."""
    margins = (boxes[:, 2:] - boxes[:, :2]) * [0.1, 0.25]
    return np.hstack([boxes[:, :2] + margins, boxes[:, 2:] - margins])


def _overlap(boxes: Floats, others: Floats) -> Mask:
    """A row for each box, and a column for each of the others."""
    begins_before = boxes[:, None, :2] < others[:, 2:]
    ends_after = boxes[:, None, 2:] > others[:, :2]
    meet = begins_before & ends_after
    return meet[..., 0] & meet[..., 1]


def _show_anything(page: PdfPage, view: View, words: Floats) -> list[bool]:
    scale = _PIXELS / max(view.size)
    pixels = page.render(scale, grayscale=True, draw_annots=False).to_numpy()
    cores = _cores(View(view.page, 0).boxes(words) * scale)
    boxes = np.add(cores, [0, 0, 1, 1]).clip(0).astype(int)
    patches = (pixels[top:bottom, left:right] for left, top, right, bottom in boxes)
    return [patch.size > 0 and np.ptp(patch) > _CONTRAST for patch in patches]
