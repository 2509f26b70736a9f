"""Rewrites Word's runs as the characters that a reader sees, and removes the hidden ones.

Python is far slower than anydoc, so it visits only the runs whose format may change their text.
"""

import unicodedata
from functools import cache
from itertools import groupby, islice
from typing import NamedTuple

from lxml import etree

from pipeline.documents.notation import in_symbol_font, is_symbol_font
from pipeline.documents.readers.office.package import Element, Member, is_true, remove, tag
from pipeline.documents.readers.office.runs import SHIFTS, shifted, with_range_hyphens

# anydoc would escape the underscore of V_{max}, so a noncharacter stands in for it until the end.
UNDERSCORE = "\ufdd0"

_PARAGRAPH = tag("w:p")
_RUNS = (tag("w:r"), tag("m:r"))
_TEXT = tag("w:t")
_IN_EQUATION = tag("m:")
_VALUE = tag("w:val")
_PROPERTIES = tag("w:rPr")
_FONTS = tag("w:rFonts")
_FORMATS = (tag("w:vanish"), tag("w:vertAlign"), tag("w:position"), _FONTS)
_STYLES = (tag("w:rStyle"), tag("w:pStyle"), tag("w:tblStyle"))
_BREAKS = tuple(map(tag, ["w:tab", "w:br", "w:cr", "w:footnoteReference", "m:oMath"]))
_CONTENT = (
    *map(tag, ["w:t", "m:t", "w:sym", "w:noBreakHyphen", "w:drawing", "w:pict", "w:object"]),
    *map(tag, ["w:footnoteReference", "w:endnoteReference"]),
)
_NOT_CONTENT = (_PROPERTIES, tag("w:fldChar"), tag("w:instrText"))
_POINTS_PER_UNIT = {"pt": 1, "mm": 2.835, "cm": 28.35, "in": 72, "pc": 12, "pi": 12}
_LEAST_SHIFT = 1.5  # in points. Less only lines text up

# The values of `vanish`, `vertAlign` and `position`, and the fonts `ascii` and `hAnsi`, where set.
_Settings = dict[str, str]


class _Shift(NamedTuple):
    direction: int = 0
    is_by_hand: bool = False  # moved by so many points, which is also done for layout


class Styles:
    def __init__(self, member: Member | None) -> None:
        self._styles: dict[str | None, Element] = {}
        self._settings: dict[str | None, _Settings] = {}
        self._of_tables: dict[Element | None, _Settings] = {}
        self.defaults: _Settings = {}
        self.usual_paragraph: str | None = None
        if member is None:
            return
        self.defaults = _settings(member.xml.find("{*}docDefaults/{*}rPrDefault/{*}rPr"))
        for style in member.xml.iterchildren(tag("w:style")):
            name = style.get(tag("w:styleId"), "")
            self._styles[name] = style
            if is_true(style.get(tag("w:default"))) and style.get(tag("w:type")) == "paragraph":
                self.usual_paragraph = name

    def settings(self, name: str | None) -> _Settings:
        if name not in self._settings:
            self._settings[name] = {}  # which ends a loop of styles that are based on each other
            if (style := self._styles.get(name)) is not None:
                inherited = self.settings(_value(style, "w:basedOn"))
                self._settings[name] = inherited | _settings(_child(style, "w:rPr"))
        return self._settings[name]

    def of_paragraph(self, paragraph: Element) -> _Settings:
        table = next(paragraph.iterancestors(tag("w:tbl")), None)
        if table not in self._of_tables:  # the search passes all of its rows
            table_style = _value(_child(table, "w:tblPr"), "w:tblStyle")
            self._of_tables[table] = self._apply(table_style, self.defaults)
        own_style = _value(_child(paragraph, "w:pPr"), "w:pStyle") or self.usual_paragraph
        return self._apply(own_style, self._of_tables[table])

    def of_run(self, properties: Element | None, of_paragraph: _Settings) -> _Settings:
        return self._apply(_value(properties, "w:rStyle"), of_paragraph) | _settings(properties)

    def _apply(self, name: str | None, below: _Settings) -> _Settings:
        """A style that hides text toggles it: over another that does, it shows the text again."""
        own = self.settings(name)
        if "vanish" not in own:
            return below | own
        return below | own | {"vanish": str(int(_is_hidden(own) != _is_hidden(below)))}


def rewrite_runs(root: Element, styles: Styles) -> None:
    shifts: dict[Element, dict[Element, _Shift]] = {}  # by paragraph, and then by run
    hidden_marks = []
    for paragraph, runs in _formatted_runs(root, styles).items():
        inherited = styles.of_paragraph(paragraph)
        is_any_hidden = _is_hidden(inherited)
        for run in runs:
            settings = styles.of_run(_child(run, "w:rPr"), inherited)
            if _is_hidden(settings):
                is_any_hidden = True
                remove(child for child in run if child.tag not in _NOT_CONTENT)
                continue
            _apply_fonts(run, settings)
            shift = _shift(settings)
            if shift.direction and run.getparent().tag.startswith(_IN_EQUATION):
                _shift_in_equation(run, shift)
            elif shift.direction:
                shifts.setdefault(paragraph, {})[run] = shift
        if is_any_hidden:
            holders = paragraph.iter(tag("m:oMath"), tag("w:hyperlink"))
            remove(each for each in holders if not _holds(each, *_CONTENT))
        if is_any_hidden or not runs:
            mark = _child(_child(paragraph, "w:pPr"), "w:rPr")
            if _is_hidden(styles.of_run(mark, inherited)):
                hidden_marks.append(paragraph)
    _spell_characters(root)
    _show_range_hyphens(root)
    for paragraph, by_run in shifts.items():
        _write_shifts(paragraph, by_run)
    _unify_equations(root)
    _remove_empty(hidden_marks)


def text_element(text: str) -> Element:
    element = etree.Element(_TEXT)
    element.text = _unescaped(text)
    return element


def _formatted_runs(root: Element, styles: Styles) -> dict[Element, dict[Element, None]]:
    """Gives the runs that may be hidden, shifted or in a symbol font, by their paragraph."""

    @cache
    def style_matters(name: str | None) -> bool:
        return _matters(styles.settings(name))

    @cache
    def format_matters(name: str, *attributes: tuple[str, str]) -> bool:
        return _matters(_setting(name, dict(attributes)))

    scopes = []
    if _matters(styles.defaults) or style_matters(styles.usual_paragraph):
        scopes.append(root)
    for element in root.iter(*_FORMATS, *_STYLES):
        name = element.tag
        if name in _STYLES:
            matters = style_matters(element.get(_VALUE))
        else:
            matters = format_matters(name, *element.items())
        if matters:
            scopes.append(element.getparent().getparent())
    found: dict[Element, dict[Element, None]] = {}
    for scope in scopes:
        if scope.tag == tag("w:pPr"):  # the format is that of the paragraph's mark
            found.setdefault(scope.getparent(), {})
            continue
        for element in [scope] if scope.tag in _RUNS else scope.iter(_PARAGRAPH, *_RUNS):
            if element.tag == _PARAGRAPH:
                found.setdefault(element, {})
            elif (paragraph := _paragraph_of(element)) is not None:
                found.setdefault(paragraph, {})[element] = None
    return found


def _matters(settings: _Settings) -> bool:
    fonts = settings.get("ascii", ""), settings.get("hAnsi", "")
    return (
        _is_hidden(settings) or _shift(settings).direction != 0 or any(map(is_symbol_font, fonts))
    )


def _settings(properties: Element | None) -> _Settings:
    settings: _Settings = {}
    if properties is not None:
        for element in properties:
            if element.tag in _FORMATS:
                settings |= _setting(element.tag, element.attrib)
    return settings


def _setting(name: str, attributes: dict[str, str]) -> _Settings:
    if name != _FONTS:
        return {name.partition("}")[2]: attributes.get(_VALUE, "1")}
    fonts = {}
    for slot in "ascii", "hAnsi":
        if font := attributes.get(tag(f"w:{slot}Theme")) or attributes.get(tag(f"w:{slot}")):
            fonts[slot] = font
    return fonts


def _is_hidden(settings: _Settings) -> bool:
    return is_true(settings.get("vanish"))


def _shift(settings: _Settings) -> _Shift:
    if direction := SHIFTS.get(settings.get("vertAlign", "")):
        return _Shift(direction)
    points = _points(settings.get("position", "0"))
    if abs(points) < _LEAST_SHIFT:
        return _Shift()
    return _Shift(1 if points > 0 else -1, is_by_hand=True)


def _points(length: str) -> float:
    try:
        if length[-2:] in _POINTS_PER_UNIT:
            return float(length[:-2]) * _POINTS_PER_UNIT[length[-2:]]
        return float(length) / 2
    except ValueError:
        return 0


def _apply_fonts(run: Element, settings: _Settings) -> None:
    """Word has one font for ASCII, and another for the other Latin characters."""
    for_ascii = settings.get("ascii", "")
    for_others = settings.get("hAnsi", "")
    if not is_symbol_font(for_ascii) and not is_symbol_font(for_others):
        return
    for element in run.iterchildren(_TEXT):
        seen = ""
        for character in element.text or "":
            if character.isascii():
                seen += in_symbol_font(for_ascii, character)
            elif "\uf000" <= character <= "\uf0ff" and is_symbol_font(for_ascii):
                seen += in_symbol_font(for_ascii, character)  # no other font has these
            else:
                seen += in_symbol_font(for_others, character)
        element.text = seen


def _spell_characters(root: Element) -> None:
    """Turns the characters that are saved as elements into text."""
    for element in list(root.iter(tag("w:noBreakHyphen"), tag("w:sym"))):
        text = "-"
        if element.tag == tag("w:sym"):
            text = _symbol(element.get(tag("w:font"), ""), element.get(tag("w:char"), ""))
        element.attrib.clear()
        element.tag = _TEXT
        element.text = text


def _symbol(font: str, hexadecimal: str) -> str:
    try:
        code = int(hexadecimal, 16)
        if 0 <= code < 0x100 and is_symbol_font(font):
            code += 0xF000
        character = in_symbol_font(font, chr(code))
    except (ValueError, OverflowError):
        return "\ufffd"
    is_allowed_in_xml = unicodedata.category(character) not in ("Cc", "Cs", "Cn")
    return character if is_allowed_in_xml else "\ufffd"


def _show_range_hyphens(root: Element) -> None:
    """The digits around a soft hyphen may be in other runs."""
    holders = (element for element in root.iter(_TEXT) if "\xad" in (element.text or ""))
    for paragraph in set(map(_paragraph_of, holders)):
        if paragraph is None:
            continue
        elements = [element for element in paragraph.iter(_TEXT) if element.text]
        characters = iter(with_range_hyphens("".join(element.text for element in elements)))
        for element in elements:
            element.text = "".join(islice(characters, len(element.text)))


def _write_shifts(paragraph: Element, shifts: dict[Element, _Shift]) -> None:
    """Editing splits runs anywhere, so the first of a stretch takes the text of all."""
    level = _Shift()

    def shift_of(element: Element) -> _Shift:
        return shifts.get(element.getparent(), level) if element.tag == _TEXT else level

    pieces = [each for each in paragraph.iter(_TEXT, *_BREAKS) if each.text or each.tag != _TEXT]
    stretches = []
    for shift, alike in groupby(pieces, shift_of):
        elements = list(alike)
        text = "".join([element.text or "" for element in elements])
        if text.strip():
            stretches.append((shift, elements, text))
    is_alone = len(stretches) == 1
    for shift, elements, text in stretches:
        if shift.is_by_hand and is_alone:  # such as a drop capital
            continue
        written = shifted(text, shift.direction, is_alone or shift.is_by_hand)
        if written != text:
            elements[0].text = _unescaped(written)
            remove(elements[1:])


def _shift_in_equation(run: Element, shift: _Shift) -> None:
    """Word shifts only an equation's ordinary text in this way, and not its variables."""
    is_ordinary = run.tag == tag("w:r") or _holds(run, tag("m:nor"))
    if is_ordinary and not shift.is_by_hand:
        outer, inner = ("m:sSup", "m:sup") if shift.direction > 0 else ("m:sSub", "m:sub")
        script = etree.Element(tag(outer))
        run.addprevious(script)
        etree.SubElement(script, tag(inner)).append(run)


def _unify_equations(root: Element) -> None:
    """In an equation, anydoc passes over Word's own runs and text, and over what is inserted."""
    for equation in root.iter(tag("m:oMath")):
        etree.strip_tags(equation, tag("w:ins"), tag("w:moveTo"))
        for element in equation.iter(tag("w:r"), _TEXT):
            element.tag = tag("m:t" if element.tag == _TEXT else "m:r")


def _remove_empty(paragraphs: list[Element]) -> None:
    """One whose mark is hidden too takes no line and no number, and a row of such takes no room."""
    empty = [paragraph for paragraph in paragraphs if not _holds(paragraph, *_CONTENT)]
    rows = {row for paragraph in empty for row in paragraph.iterancestors(tag("w:tr"))}
    remove(empty)
    remove(row for row in rows if not _holds(row, _PARAGRAPH))


def _unescaped(text: str) -> str:
    return text.replace("_{", UNDERSCORE + "{")


def _paragraph_of(run: Element) -> Element | None:
    ancestor = run.getparent()
    while ancestor is not None and ancestor.tag != _PARAGRAPH:
        ancestor = ancestor.getparent()
    return ancestor


def _holds(element: Element, *names: str) -> bool:
    return next(element.iter(*names), None) is not None


def _child(element: Element | None, name: str) -> Element | None:
    return None if element is None else next(element.iterchildren(tag(name)), None)


def _value(element: Element | None, name: str) -> str | None:
    child = _child(element, name)
    return None if child is None else child.get(_VALUE)
