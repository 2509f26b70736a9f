"""The text of a workbook's cells, which depends on its shared strings and its styles.

openpyxl's own reader refuses a workbook for a flaw in any fill, name or property, though Excel
opens it. So only what bears on a cell's text is read here.
"""

from collections.abc import Iterator
from typing import NamedTuple

from lxml import etree
from openpyxl.styles.numbers import BUILTIN_FORMATS
from openpyxl.utils.datetime import from_ISO8601
from openpyxl.utils.escape import unescape

from pipeline.documents.notation import in_symbol_font
from pipeline.documents.readers.office.numbers import date_text, number_text
from pipeline.documents.readers.office.package import Element, Member, is_true
from pipeline.documents.readers.office.runs import SHIFTS, Run, joined

# Chinese, Japanese and Korean editions have built-in dates and times of their own.
_BUILT_IN = (
    BUILTIN_FORMATS
    | dict.fromkeys([*range(27, 37), *range(50, 59)], "yyyy-mm-dd")
    | dict.fromkeys([32, 33], "h:mm:ss")
)


class _Font(NamedTuple):
    name: str = ""
    shift: int = 0
    is_struck: bool = False


class _Style(NamedTuple):
    number_format: str = "General"
    font: _Font = _Font()


# A string is plain, or else runs. A run with no font of its own has the cell's.
_String = str | list[tuple[str, _Font | None]]


class Cells:
    def __init__(self, book: Member) -> None:
        strings = book.related("sharedStrings")
        self._strings = [_string(item) for item in streamed(strings, "si")] if strings else []
        styles = book.related("styles")
        self._styles = _styles(styles.xml) if styles else {}
        settings = book.xml.iterfind("{*}workbookPr")
        self._counts_from_1904 = any(is_true(each.get("date1904")) for each in settings)

    def text(self, cell: Element) -> str:
        style = self._styles.get(cell.get("s", "0"), _Style())
        inline = next(cell.iterchildren("{*}is"), None)
        if inline is not None:
            return _written(_string(inline), style.font)
        saved = _child_text(cell, "{*}v")
        if not saved:
            return ""
        match cell.get("t", "n"):
            case "n":
                return number_text(saved, style.number_format, self._counts_from_1904)
            case "s":
                return _written(self._strings[int(saved)], style.font)
            case "b":
                return "TRUE" if is_true(saved.lower()) else "FALSE"
            case "d":
                return date_text(from_ISO8601(saved), style.number_format)
            case "e":
                return saved
            case _:
                return _written(saved, style.font)


def streamed(member: Member, *names: str) -> Iterator[Element]:
    """Yields the elements of these names, and holds only one at a time."""
    tags = [f"{{*}}{name}" for name in names]
    with member.open() as file:
        for _, element in etree.iterparse(file, tag=tags, resolve_entities=False):
            yield element
            element.clear()
            while element.getprevious() is not None:
                del element.getparent()[0]


def _styles(root: Element) -> dict[str, _Style]:
    formats = {str(number): code for number, code in _BUILT_IN.items()}
    for custom in root.iterfind("{*}numFmts/{*}numFmt"):
        formats[custom.get("numFmtId")] = custom.get("formatCode", "")
    fonts = {str(at): _font(font) for at, font in enumerate(root.iterfind("{*}fonts/{*}font"))}
    return {
        str(at): _Style(formats.get(xf.get("numFmtId"), ""), fonts.get(xf.get("fontId"), _Font()))
        for at, xf in enumerate(root.iterfind("{*}cellXfs/{*}xf"))
    }


def _font(properties: Element) -> _Font:
    values = {etree.QName(each).localname: each.get("val", "1") for each in properties.iter("{*}*")}
    name = values.get("rFont") or values.get("name", "")
    return _Font(name, SHIFTS.get(values.get("vertAlign", ""), 0), is_true(values.get("strike")))


def _string(item: Element) -> _String:
    """The phonetic guide that Japanese input leaves in `rPh` is no part of the text."""
    plain = _child_text(item, "{*}t")
    runs = [
        (_child_text(run, "{*}t"), next(map(_font, run.iterchildren("{*}rPr")), None))
        for run in item.iterchildren("{*}r")
    ]
    return [(plain, None), *runs] if runs else plain


def _child_text(element: Element, name: str) -> str:
    return "".join([child.text or "" for child in element.iterchildren(name)])


def _written(string: _String, cell_font: _Font) -> str:
    pieces = [(string, None)] if isinstance(string, str) else string
    runs = [_run(text, font or cell_font) for text, font in pieces if text]
    if all(run.is_struck for run in runs):  # the value stands, as in a list of things done
        runs = [run._replace(is_struck=False) for run in runs]
    return joined(runs)


def _run(saved: str, font: _Font) -> Run:
    text = unescape(saved).replace("\r\n", "\n").replace("\r", "\n")
    # An emoji may be escaped as its two halves.
    text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return Run(in_symbol_font(font.name, text), font.shift, font.is_struck)
