"""Rewrites what is drawn in a Word file as text boxes, which anydoc reads."""

import re
from collections.abc import Iterable, Iterator

from lxml import etree

from pipeline.documents.readers.office import drawings
from pipeline.documents.readers.office.package import Element, Member, is_true, remove, tag
from pipeline.documents.readers.word.runs import text_element

_DRAWINGS = (tag("w:drawing"), tag("w:pict"), tag("w:object"))
_TEXT_BOX = tag("w:txbxContent")
_INVISIBLE = re.compile(r"visibility\s*:\s*hidden")
_FLOATING = re.compile(r"position\s*:\s*absolute")


def rewrite_drawings(member: Member, contents: dict[str, bytes]) -> list[str]:
    """Puts any other members that they need in `contents`. Returns what had to be left out."""
    root = member.xml
    remove(_hidden(root))
    omissions = []
    kinds = map(tag, ["dgm:relIds", "v:textpath", "a:txBody", "o:OLEObject", "w:control"])
    for element in list(root.iter(*drawings.CHARTS, *kinds)):
        if element.tag in drawings.CHARTS:
            omissions += _rewrite_chart(element, member)
        elif element.tag == tag("dgm:relIds"):
            if data := member.linked(element.get(tag("r:dm"))):
                contents[data.name] = _plain_smartart(data.xml)
            else:
                omissions.append(drawings.NO_SMARTART)
        elif element.tag == tag("v:textpath"):  # WordArt
            _add_text(element, element.get("string", "").splitlines())
        elif element.tag == tag("a:txBody"):
            _add_text(element, map(drawings.text_within, element.iter(tag("a:p"))))
        else:
            name = element.get("ProgID") or element.get(tag("w:name"))
            omissions.append(drawings.object_left_out(name))
    _move_out_of_sentences(root)
    return omissions


def _hidden(root: Element) -> Iterator[Element]:
    for element in root.iter("{*}docPr", "{*}cNvPr", tag("v:*")):
        if is_true(element.get("hidden")):
            yield element.getparent()
        elif _INVISIBLE.search(element.get("style", "")):
            yield element


def _rewrite_chart(element: Element, member: Member) -> list[str]:
    from pipeline.documents.readers.office.charts import read_chart  # openpyxl is slow to import

    chart = read_chart(member.linked(element.get(tag("r:id"))))
    box = _add(element, "w:txbxContent")
    _add(_add_paragraph(box, chart.title), "w:rPr", "w:b")
    for rows in chart.tables:
        table = _add(box, "w:tbl")
        for texts in rows:
            row = _add(table, "w:tr")
            for text in texts:
                _add_paragraph(_add(row, "w:tc"), text)
        _add(table[0], "w:trPr", "w:tblHeader")
    _add_paragraph(box, chart.notes)
    return chart.omissions


def _plain_smartart(data: Element) -> bytes:
    """anydoc lists a diagram's points as they are saved, and runs their paragraphs together."""
    plain = etree.Element(data.tag)
    for _, text in drawings.smartart_outline(data):
        _add(plain, "dgm:pt", "dgm:t").append(text_element(text))
    return etree.tostring(plain)


def _add_text(shape: Element, lines: Iterable[str]) -> None:
    for line in filter(None, lines):
        _add_paragraph(_add(shape, "w:txbxContent"), line)


def _move_out_of_sentences(root: Element) -> None:
    """A floating box may be anchored inside a word. It is read after that paragraph instead."""
    boxes = root.iter(_TEXT_BOX)
    holders = dict.fromkeys(next(box.iterancestors(*_DRAWINGS), None) for box in boxes)
    floating: dict[Element, list[Element]] = {}
    for drawing in holders:
        if drawing is not None and _is_floating(drawing):
            for paragraph in drawing.iterancestors(tag("w:p")):
                floating.setdefault(paragraph, []).append(drawing)
                break
    for paragraph, own in floating.items():
        movable = set(own)
        follows_text = False
        for content in paragraph.findall("{*}r/*"):
            if content.tag == tag("w:t") and (content.text or "").strip():
                follows_text = True
            elif follows_text and content in movable:
                _add(paragraph, "w:r").append(content)


def _is_floating(drawing: Element) -> bool:
    styles = "".join(shape.get("style", "") for shape in drawing)
    return drawing.find("{*}anchor") is not None or bool(_FLOATING.search(styles))


def _add_paragraph(parent: Element, text: str) -> Element:
    """Returns its run."""
    run = _add(parent, "w:p", "w:r")
    run.append(text_element(text))
    return run


def _add(parent: Element, *names: str) -> Element:
    """Adds each element inside the one before, and returns the last."""
    for name in names:
        parent = etree.SubElement(parent, tag(name))
    return parent
