"""Rewrites Word's form fields, content controls and phonetic guides as plain runs.

Most fields are saved with the text that they show. These are the ones that Word draws each time.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from lxml import etree

from pipeline.documents import notation
from pipeline.documents.readers.office.package import Element, is_true, remove, tag
from pipeline.documents.readers.office.runs import check_box
from pipeline.documents.readers.word.runs import text_element

_VALUE = tag("w:val")
_SYMBOL = re.compile(r'(0x[\da-f]+|\d{1,7})(?:.*?\\f\s*(?:"([^"]*)"|(\S+)))?', re.IGNORECASE)
# An innermost switch of an EQ field, such as \f(3,4) or \s\up6(2).
_SWITCH = re.compile(
    r"\\([fros])\s*(?:\\([a-z]{2})[-\d ]*)?\(((?:[^()\\]|\([^()\\]*\))*+)\)", re.IGNORECASE
)
_DEEPEST_SWITCH = 10
_COUNTERS = ("AUTONUM", "AUTONUMLGL", "AUTONUMOUT", "LISTNUM")
_NO_EQUATION = "an equation in an EQ field is left as its field code; retype it as an equation"


@dataclass
class _Field:
    start: Element
    code: str = ""
    has_result: bool = False


def rewrite_fields(root: Element) -> list[str]:
    """Returns what had to be left out."""
    _unwrap_controls(root)
    _unwrap_phonetic_guides(root)
    omissions = []
    for field, end in list(_fields(root)):
        if field.has_result:
            continue
        name, _, arguments = field.code.strip().partition(" ")
        name = name.upper()
        if name in _COUNTERS:
            omissions.append(f"the numbers that {name} fields count are left out")
        shown = _form_value(field)
        if shown is None:
            shown = _drawn(name, arguments.strip())
        if shown is None:
            continue
        if name == "EQ" and "\\" in shown.text:
            omissions.append(_NO_EQUATION)
        if end.tag == tag("w:fldSimple"):
            etree.SubElement(end, tag("w:r")).append(shown)
        else:
            end.addnext(shown)
    return omissions


def _unwrap_controls(root: Element) -> None:
    """anydoc passes over a table's rows if a control holds them, as a repeating section does."""
    for box in root.iter(tag("w14:checkbox")):
        state = box.find(tag("w14:checked"))
        is_checked = state is not None and is_true(state.get(tag("w14:val")))
        # A program that ticks a box may leave its character as it was.
        for text in box.getparent().getparent().iter(tag("w:t")):
            if text.text in (None, check_box(not is_checked)):
                text.text = check_box(is_checked)
    remove(root.iter(*map(tag, ["w:sdtPr", "w:sdtEndPr", "w:customXmlPr"])))
    etree.strip_tags(root, *map(tag, ["w:sdt", "w:sdtContent", "w:customXml"]))


def _unwrap_phonetic_guides(root: Element) -> None:
    """The small letters above a word follow it in brackets, as when Word saves plain text."""
    for guide in list(root.iter(tag("w:ruby"))):
        word = "".join(text.text or "" for text in guide.iterfind("{*}rubyBase//{*}t"))
        above = "".join(text.text or "" for text in guide.iterfind("{*}rt//{*}t"))
        guide.addnext(text_element(f"{word}({above})" if above else word))
        remove([guide])


def _fields(root: Element) -> Iterator[tuple[_Field, Element]]:
    """Yields each field with the element that ends it. Fields may nest, and span paragraphs."""
    begun: list[_Field] = []
    for element in root.iter(*map(tag, ["w:fldChar", "w:instrText", "w:fldSimple"])):
        kind = element.get(tag("w:fldCharType"))
        if kind == "begin":
            begun.append(_Field(element))
        elif element.tag == tag("w:fldSimple"):
            yield _Field(element, element.get(tag("w:instr"), ""), _has_text(element)), element
        elif not begun:
            continue
        elif kind == "separate":
            begun[-1].has_result = _is_followed_by_text(element)
        elif kind == "end":
            yield begun.pop(), element
        else:
            begun[-1].code += element.text or ""


def _has_text(element: Element) -> bool:
    return next(element.iter(tag("w:t"), tag("w:sym")), None) is not None


def _is_followed_by_text(separator: Element) -> bool:
    for following in separator.itersiblings(), separator.getparent().itersiblings():
        for sibling in following:
            for element in sibling.iter(tag("w:t"), tag("w:sym"), tag("w:fldChar")):
                return element.get(tag("w:fldCharType")) != "end"
    return True  # in the next paragraph


def _form_value(field: _Field) -> Element | None:
    box = field.start.find("{*}ffData/{*}checkBox")
    if box is not None:
        return text_element(check_box(is_true(_state(box, "checked"))))
    choices = field.start.find("{*}ffData/{*}ddList")
    if choices is not None:
        entries = choices.iterfind("{*}listEntry")
        by_index = {str(index): entry.get(_VALUE, "") for index, entry in enumerate(entries)}
        return text_element(by_index.get(_state(choices, "result"), ""))
    return None


def _state(control: Element, name: str) -> str:
    """A control that nobody has touched has only its default."""
    for each in name, "default":
        if (state := control.find(f"{{*}}{each}")) is not None:
            return state.get(_VALUE, "1")
    return "0"


def _drawn(name: str, arguments: str) -> Element | None:
    if name == "SYMBOL" and (symbol := _SYMBOL.match(arguments)):
        code = int(symbol[1], 16 if "x" in symbol[1].lower() else 10)
        font = symbol[2] or symbol[3] or ""
        return etree.Element(tag("w:sym"), {tag("w:font"): font, tag("w:char"): f"{code:x}"})
    if name in ("MACROBUTTON", "GOTOBUTTON"):
        return text_element(arguments.partition(" ")[2].strip())
    if name == "EQ":
        return text_element(_equation(arguments))
    return None


def _equation(code: str) -> str:
    """Writes fractions, roots, and raised, lowered or overlaid text. Other switches stay."""
    code = re.sub(r'\\\*\s*(?:"[^"]*"|\S+)', "", code).strip()  # these only set fonts
    for _ in range(_DEEPEST_SWITCH):
        code = _SWITCH.sub(_switch, code)
    return code


def _switch(match: re.Match[str]) -> str:
    operands = [operand.strip() for operand in re.split(";" if ";" in match[3] else ",", match[3])]
    match match[1].lower(), (match[2] or "").lower(), operands:
        case "f", _, [above, below]:
            return f"({_operand(above)}/{_operand(below)})"  # or a 2 before 3/4 would make 23/4
        case "r", _, [*degree, radicand]:
            return f"{notation.raised(''.join(degree))}√{_operand(radicand)}"
        case "s", "up", _:
            return notation.raised(match[3])
        case "s", "do", _:
            return notation.lowered(match[3])
        case "o", "ac" | "ad", [_, base]:  # a ring around a character, or a phonetic guide
            return base
    return match[0]


def _operand(text: str) -> str:
    return text if text.isdecimal() or len(text) == 1 else f"({text})"
