"""PowerPoint files: each slide's title, its shapes from the top, and its notes."""

from collections.abc import Iterator
from typing import NamedTuple

from pipeline.documents import markdown
from pipeline.documents.parts import Omission, Page, Part, Task
from pipeline.documents.readers.office import drawings
from pipeline.documents.readers.office.charts import read_chart
from pipeline.documents.readers.office.package import (
    NAMESPACES,
    Element,
    Member,
    is_true,
    opened,
    tag,
)
from pipeline.documents.readers.office.runs import UNKNOWN_SYMBOL, has_unknown_symbol

_TITLES = ("title", "ctrTitle")
_LISTS = ("body", "obj")
_RUNNING = ("hdr", "ftr", "dt", "sldNum")
_SHAPES = (tag("p:sp"), tag("p:grpSp"), tag("p:graphicFrame"))
_HIDDEN = "hidden in the slide show, but read like any other slide"

_Position = tuple[int, int]  # from the top, and from the left


class _Placeholder(NamedTuple):
    position: _Position = (0, 0)
    list_styles: tuple[Element, ...] = ()


_Layout = dict[str, _Placeholder]  # by their index


def read(task: Task) -> Iterator[Part]:
    layouts: dict[str, _Layout] = {}
    with opened(task.path, "ppt/presentation.xml") as deck:
        for number, entry in enumerate(deck.xml.iterfind("p:sldIdLst/p:sldId", NAMESPACES), 1):
            member = deck.linked(entry.get(tag("r:id")))
            if member is None:
                raise ValueError(f"slide {number} is missing")
            layout = member.related("slideLayout")
            if layout and layout.name not in layouts:
                layouts[layout.name] = _placeholders(layout)
            slide = _Slide(member, layouts[layout.name] if layout else {})
            text = slide.text()
            for omission in dict.fromkeys(slide.omissions):
                yield Omission(number, omission)
            if text:
                yield Page(number, text)
            elif not slide.omissions:
                yield Omission(number, "left out, like any slide that has no text")


class _Slide:
    def __init__(self, member: Member, layout: _Layout) -> None:
        self._member = member
        self._layout = layout
        self.omissions: list[str] = []

    def text(self) -> str:
        for control in self._member.xml.iter(tag("p:control")):
            self.omissions.append(drawings.object_left_out(control.get("name")))
        shapes = self._member.xml.find("p:cSld/p:spTree", NAMESPACES)
        if shapes is None:
            raise ValueError(f"{self._member.name} is not a slide")
        text = markdown.tidy("\n\n".join([*self._blocks(shapes), _notes(self._member)]))
        if has_unknown_symbol(text):
            self.omissions.append(UNKNOWN_SYMBOL)
        if text and not is_true(self._member.xml.get("show", "1")):
            self.omissions.append(_HIDDEN)
        return text

    def _blocks(self, group: Element) -> Iterator[str]:
        shapes = filter(_is_shown, group.iterchildren(*_SHAPES))
        for shape in sorted(shapes, key=self._reading_order):
            if shape.tag == tag("p:grpSp"):
                yield from self._blocks(shape)
            elif shape.tag == tag("p:graphicFrame"):
                yield from self._frame(shape)
            elif _role(shape) not in _RUNNING:
                yield _text(shape, self._placeholder(shape))

    def _reading_order(self, shape: Element) -> tuple[bool, _Position]:
        position = _position(shape) or self._placeholder(shape).position
        return _role(shape) not in _TITLES, position

    def _placeholder(self, shape: Element) -> _Placeholder:
        return self._layout.get(_index(shape), _Placeholder())

    def _frame(self, frame: Element) -> Iterator[str]:
        for content in frame.iterfind("a:graphic/a:graphicData/*", NAMESPACES):
            if content.tag == tag("a:tbl"):
                yield markdown.table(_cells(content))
            elif content.tag in drawings.CHARTS:
                chart = read_chart(self._member.linked(content.get(tag("r:id"))))
                self.omissions += chart.omissions
                if chart.title:
                    yield f"**{chart.title}**"
                yield from map(markdown.table, chart.tables)
                yield chart.notes
            elif content.tag == tag("dgm:relIds"):
                if data := self._member.linked(content.get(tag("r:dm"))):
                    yield _bullets(drawings.smartart_outline(data.xml))
                else:
                    self.omissions.append(drawings.NO_SMARTART)
            else:
                self.omissions.append(drawings.object_left_out(content.get("progId")))


def _placeholders(layout: Member) -> _Layout:
    """A placeholder is as its layout sets it, or else as the master sets its kind."""
    master = layout.related("slideMaster")
    on_master = master.xml.iter(tag("p:sp")) if master else []
    by_role = {_role(shape): _inherit(shape, _Placeholder()) for shape in on_master}
    placeholders: _Layout = {}
    for shape in layout.xml.iter(tag("p:sp")):
        if role := _role(shape):
            inherited = by_role.get("title" if role in _TITLES else "body", _Placeholder())
            placeholders.setdefault(_index(shape), _inherit(shape, inherited))
    return placeholders


def _inherit(shape: Element, inherited: _Placeholder) -> _Placeholder:
    own_styles = shape.iterfind("p:txBody/a:lstStyle", NAMESPACES)
    position = _position(shape) or inherited.position
    return _Placeholder(position, (*own_styles, *inherited.list_styles))


def _position(shape: Element) -> _Position | None:
    offset = shape.find("*/a:xfrm/a:off", NAMESPACES)
    if offset is None:
        offset = shape.find("p:xfrm/a:off", NAMESPACES)
    if offset is None:
        return None
    return int(float(offset.get("y", 0))), int(float(offset.get("x", 0)))


def _role(shape: Element) -> str:
    placeholder = shape.find("*/p:nvPr/p:ph", NAMESPACES)
    return "" if placeholder is None else placeholder.get("type", "obj")


def _index(shape: Element) -> str:
    placeholder = shape.find("*/p:nvPr/p:ph", NAMESPACES)
    return "" if placeholder is None else placeholder.get("idx", "0")


def _is_shown(shape: Element) -> bool:
    return not any(is_true(each.get("hidden")) for each in shape.iterfind("*/p:cNvPr", NAMESPACES))


def _text(shape: Element, placeholder: _Placeholder) -> str:
    lines = []
    for paragraph in shape.iter(tag("a:p")):
        if words := drawings.paragraph_text(paragraph, placeholder.list_styles).split():
            lines.append((drawings.level(paragraph), " ".join(words)))
    if _role(shape) in _TITLES:
        return " ".join(["#", *(text for _, text in lines)])
    if _role(shape) in _LISTS and len(lines) > 1:
        return _bullets(lines)
    return "\n".join(text for _, text in lines)


def _bullets(lines: list[tuple[int, str]]) -> str:
    deepest = 8  # PowerPoint's own
    return "\n".join(f"{'  ' * min(level, deepest)}- {text}" for level, text in lines)


def _cells(table: Element) -> Iterator[list[str]]:
    for row in table.iterchildren(tag("a:tr")):
        yield [_cell_text(cell) for cell in row.iterchildren(tag("a:tc"))]


def _cell_text(cell: Element) -> str:
    is_covered = is_true(cell.get("hMerge")) or is_true(cell.get("vMerge"))
    return "" if is_covered else drawings.text_within(cell)


def _notes(slide: Member) -> str:
    page = slide.related("notesSlide")
    shapes = filter(_is_shown, page.xml.iter(tag("p:sp")) if page else [])
    boxes = [shape for shape in shapes if _role(shape) in ("body", "")]
    paragraphs = (paragraph for box in boxes for paragraph in box.iter(tag("a:p")))
    text = "\n".join(map(drawings.paragraph_text, paragraphs)).strip()
    return text and f"Notes: {text}"
