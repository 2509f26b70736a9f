"""What was filled in or typed onto a page. A PDF keeps that apart from the page's own text."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator

import numpy as np
from pypdfium2 import PdfPage, raw

from pipeline.documents.readers.pdf.geometry import Box, View
from pipeline.documents.readers.pdf.spans import Span, span_at

_UNSEEN = raw.FPDF_ANNOT_FLAG_HIDDEN | raw.FPDF_ANNOT_FLAG_NOVIEW
_TICKED = (raw.FPDF_FORMFIELD_CHECKBOX, raw.FPDF_FORMFIELD_RADIOBUTTON)
_CHOSEN = (raw.FPDF_FORMFIELD_COMBOBOX, raw.FPDF_FORMFIELD_LISTBOX)
_SIZE = 9  # points, at most


def entries_of(page: PdfPage, view: View, beside: list[Span]) -> Iterator[Span]:
    """Each on the line of the text beside it, which is most often its label."""
    for number in range(raw.FPDFPage_GetAnnotCount(page)):
        annotation = raw.FPDFPage_GetAnnot(page, number)
        text = " ".join(_text(page, annotation).split())
        place = raw.FS_RECTF()
        raw.FPDFAnnot_GetRect(annotation, place)
        raw.FPDFPage_CloseAnnot(annotation)
        if text:
            corners = np.array([[place.left, place.bottom, place.right, place.top]])
            yield _placed(text, Box(*view.boxes(corners)[0]), beside)


def _placed(text: str, box: Box, beside: list[Span]) -> Span:
    size = min(max(box.height, 1), _SIZE)
    baseline = box.top + min(box.height / 2 + size / 3, 1.5 * size)
    level = [span for span in beside if abs(span.baseline - baseline) < 0.8 * size]
    label = min(
        level, key=lambda span: max(span.left - box.right, box.left - span.right), default=None
    )
    right = min(box.right - 1, box.left + 1 + len(text) * size / 2)
    if label is None:
        return span_at(text, box.left + 1, right, baseline, size, 0)
    return span_at(text, box.left + 1, right, label.baseline, label.size, label.order)


def _text(page: PdfPage, annotation: raw.FPDF_ANNOTATION) -> str:
    kind = raw.FPDFAnnot_GetSubtype(annotation)
    if raw.FPDFAnnot_GetFlags(annotation) & _UNSEEN:
        return ""
    if kind == raw.FPDF_ANNOT_FREETEXT:
        return _string(raw.FPDFAnnot_GetStringValue, annotation, b"Contents")
    if kind != raw.FPDF_ANNOT_WIDGET:
        return ""
    form = page.formenv.raw if page.formenv else None
    field = raw.FPDFAnnot_GetFormFieldType(form, annotation)
    if field in _TICKED:
        state = _string(raw.FPDFAnnot_GetStringValue, annotation, b"AS")
        is_ticked = state != "Off" if state else raw.FPDFAnnot_IsChecked(form, annotation)
        return "☒" if is_ticked else "☐"
    if field in _CHOSEN:
        options = range(raw.FPDFAnnot_GetOptionCount(form, annotation))
        chosen = [at for at in options if raw.FPDFAnnot_IsOptionSelected(form, annotation, at)]
        if chosen:
            labels = (_string(raw.FPDFAnnot_GetOptionLabel, form, annotation, at) for at in chosen)
            return ", ".join(labels)
    if field < 0:  # of a form whose pages were copied without its list of fields
        return _string(raw.FPDFAnnot_GetStringValue, annotation, b"V")
    if raw.FPDFAnnot_GetFormFieldFlags(form, annotation) & raw.FPDF_FORMFLAG_TEXT_PASSWORD:
        return ""
    return _string(raw.FPDFAnnot_GetFormFieldValue, form, annotation)


def _string(function: Callable[..., int], *arguments: object) -> str:
    length = function(*arguments, None, 0)
    text = (ctypes.c_ushort * (length // 2))()
    function(*arguments, text, length)
    return bytes(text)[:-2].decode("utf-16-le", "replace")
