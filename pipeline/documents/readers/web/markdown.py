"""HTML as Markdown, by markdownify. Tables are laid out here, since it ignores `rowspan`."""

import re
from collections.abc import Callable
from functools import partial
from string import ascii_lowercase
from textwrap import indent

from bs4 import PageElement, Tag
from markdownify import MarkdownConverter

from pipeline.documents import markdown, notation
from pipeline.documents.readers.web.tree import beside

# Elements of our own, for text that a page sets apart with no space. The second kind may be a part
# of a word, and so is parted only from another number.
APART = "x-apart"
DIGITS_APART = "x-digits-apart"
_KNOWN_BLOCKS = {
    *("html", "body", "article", "section", "div", "p", "blockquote", "pre", "figcaption"),
    *("h1", "h2", "h3", "h4", "h5", "h6", "ul", "ol", "li", "dl", "dt", "dd"),
    *("table", "caption", "thead", "tbody", "tfoot", "tr", "td", "th"),
}
# The library takes these for inline elements.
_OTHER_BLOCKS = {
    *("address", "aside", "center", "details", "fieldset", "figure", "footer", "form", "header"),
    *("hgroup", "legend", "main", "menu", "summary"),
}
BLOCKS = _KNOWN_BLOCKS | _OTHER_BLOCKS
_MARKED = ("b", "strong", "i", "em", "code", "kbd", "samp", "s", "del", "strike", "q")
_WIDEST_SPAN = 100
_ROMAN = {"m": 1000, "cm": 900, "d": 500, "cd": 400, "c": 100, "xc": 90, "l": 50, "xl": 40}
_ROMAN |= {"x": 10, "ix": 9, "v": 5, "iv": 4, "i": 1}
# Until an element's neighbours are known, control characters mark where a space may be needed.
_GAP = "\x00"
_DIGIT_GAP = "\x01"
_GAPS = _GAP + _DIGIT_GAP
_NEEDED_GAP = re.compile(
    r"""(?<=[^\s\x00\x01(]) \x01*+ \x00 [\x00\x01]*+ (?=[^\s.,;:!?)])  # between any two words
    | (?<=\d) [\x00\x01]++ (?=[.,]?\d)""",
    re.VERBOSE,
)


def to_markdown(content: Tag) -> str:
    # Old pages and emails place their columns with a table, which Markdown would put on one line.
    for table in content.select("table[role=presentation], table:has(table, h1, h2, h3, pre)"):
        for tag in table.find_all(["thead", "tbody", "tfoot", "tr", "td", "th"]):
            if tag.find_parent("table") is table:
                tag.name = "div"
        table.name = "div"
    for tag in reversed(content.find_all()):  # inner ones first
        if tag.name in _OTHER_BLOCKS and _runs_into_text(tag):
            tag.name = "div"
        elif tag.name in ("sup", "sub"):
            _write_shifted(tag)
        elif tag.name == "ol":
            _number_items(tag)
    text = _Converter().convert_soup(content).replace("\xa0", " ")
    return markdown.tidy(_NEEDED_GAP.sub(" ", text))


def _runs_into_text(block: Tag) -> bool:
    children = [child for child in block.children if isinstance(child, Tag) or child.text.strip()]
    if not children:
        return False
    for inner, backwards in (children[0], True), (children[-1], False):
        outer = beside(block, backwards=backwards)
        is_at_edge = not outer and block.parent and block.parent.name in BLOCKS
        if not (is_at_edge or _breaks_line(inner) or _breaks_line(outer)):
            return True
    return False


def _breaks_line(element: PageElement | None) -> bool:
    return isinstance(element, Tag) and (element.name in _KNOWN_BLOCKS or element.name == "br")


def _write_shifted(tag: Tag) -> None:
    if tag.find(BLOCKS):  # it was never closed
        return
    text = tag.get_text()
    inner = tag.find(tag.name)
    if inner and inner.get_text().strip() == text.strip():  # it was said twice
        return
    if _is_lone_link(tag):
        return
    shifted = notation.raised(text) if tag.name == "sup" else notation.lowered(text)
    if shifted != text:
        tag.string = shifted


def _is_lone_link(tag: Tag) -> bool:
    """Whether it is a letter that leads to or from a note, and touches no word."""
    link = tag.parent if tag.parent and tag.parent.name == "a" else tag
    if not (link.name == "a" or link.a) or not link.get_text().isalpha():
        return False
    before = link.previous_sibling
    return bool(before and before.get_text()[-1:].isspace())


def _number_items(ordered_list: Tag) -> None:
    """Gives each item an attribute `x-number`, such as 7, g or VII."""
    items = ordered_list.find_all("li", recursive=False)
    is_reversed = ordered_list.has_attr("reversed")
    number = _integer(ordered_list, "start", len(items) if is_reversed else 1)
    kind = str(ordered_list.get("type", ""))  # HTML's letter, or CSS's name
    for item in items:
        number = _integer(item, "value", number)
        written = _numeral(number, kind)
        item["x-number"] = written.upper() if kind.isupper() or "upper" in kind else written
        number += -1 if is_reversed else 1


def _integer(tag: Tag, attribute: str, default: int) -> int:
    found = re.match(r"\s*([-+]?[0-9]{1,9})", str(tag.get(attribute)))
    return int(found[1]) if found else default


def _numeral(number: int, kind: str) -> str:
    letters = ""
    if kind in ("a", "A") or "alpha" in kind or "latin" in kind:
        while number > 0:
            number, letter = divmod(number - 1, len(ascii_lowercase))
            letters = ascii_lowercase[letter] + letters
    elif (kind in ("i", "I") or "roman" in kind) and 0 < number < 4000:
        for numeral, value in _ROMAN.items():
            count, number = divmod(number, value)
            letters += numeral * count
    return letters or str(number)


def _between(gap: str, text: str) -> str:
    core = text.strip()
    return text.replace(core, f"{gap}{core}{gap}", 1) if core else text


_Conversion = Callable[[Tag, str, set[str]], str]


def _with_gaps_outside(convert: _Conversion, el: Tag, text: str, parent_tags: set[str]) -> str:
    """A space just inside ** would undo it."""
    core = text.strip(_GAPS)
    before, _, after = text.partition(core) if core else (text, "", "")
    return before + convert(el, core, parent_tags) + after


class _Converter(MarkdownConverter):
    """The library converts an element's children first, so cells are known before their table.

    Its type stub leaves out the methods that are extended here.
    """

    def __init__(self) -> None:
        super().__init__(
            heading_style="atx",
            bullets="-",
            strip=["a"],
            wrap=True,  # with no width, this joins the lines of the page's source
            wrap_width=None,
            escape_underscores=False,
            escape_asterisks=False,
        )
        self._cells: dict[int, str] = {}  # by identity, since tags compare by their content

    def get_conv_fn(self, tag_name: str) -> _Conversion | None:
        convert = super().get_conv_fn(tag_name)  # type: ignore[misc]
        return partial(_with_gaps_outside, convert) if tag_name in _MARKED else convert

    def convert_x_apart(self, el: Tag, text: str, parent_tags: set[str]) -> str:
        return _between(_GAP, text)

    def convert_x_digits_apart(self, el: Tag, text: str, parent_tags: set[str]) -> str:
        return _between(_DIGIT_GAP, text)

    def convert_hN(self, n: int, el: Tag, text: str, parent_tags: set[str]) -> str:
        if "_inline" in parent_tags:  # in a cell
            return _between(_GAP, text)
        return super().convert_hN(n, el, text, parent_tags)  # type: ignore[misc]

    def convert_del(self, el: Tag, text: str, parent_tags: set[str]) -> str:
        if "_noformat" in parent_tags:  # in code
            return _between(_DIGIT_GAP, text)
        return super().convert_del(el, text, parent_tags)  # type: ignore[misc]

    convert_s = convert_strike = convert_del

    def convert_sup(self, el: Tag, text: str, parent_tags: set[str]) -> str:
        return text  # the library would drop one that holds only a space

    convert_sub = convert_sup

    def convert_rt(self, el: Tag, text: str, parent_tags: set[str]) -> str:
        """A reading that is printed above its word follows it, in brackets."""
        before = el.find_previous_sibling()
        has_brackets = before and before.name == "rp" and before.get_text().strip() in "(\uff08["
        return text if has_brackets or not text.strip() else f"({text.strip()})"

    def convert_li(self, el: Tag, text: str, parent_tags: set[str]) -> str:
        if not el.has_attr("x-number") or not text.strip():
            return super().convert_li(el, text, parent_tags)  # type: ignore[misc]
        marker = f"{el['x-number']}. "
        return marker + indent(text.strip(), " " * len(marker)).lstrip() + "\n"

    def convert_td(self, el: Tag, text: str, parent_tags: set[str]) -> str:
        self._cells[id(el)] = text
        return f"{text} "

    convert_th = convert_td

    def convert_tr(self, el: Tag, text: str, parent_tags: set[str]) -> str:
        return f"{text}\n"

    def convert_table(self, el: Tag, text: str, parent_tags: set[str]) -> str:
        rows = [row.find_all(["td", "th"]) for row in el.find_all("tr")]
        grid: list[dict[int, str]] = [{} for _ in rows]
        for top, cells in enumerate(rows):
            left = 0
            for cell in cells:
                while left in grid[top]:
                    left += 1
                for row in grid[top : top + _span(cell, "rowspan")]:
                    row |= dict.fromkeys(range(left, left + _span(cell, "colspan")), "")
                    row[left] = self._cells.get(id(cell), "")
        width = max((column + 1 for row in grid for column in row), default=0)
        if width < 2:  # a box around some text
            return f"\n\n{text}\n\n"
        lines = ([row.get(column, "") for column in range(width)] for row in grid)
        table = markdown.table(line for line in lines if "".join(line).strip())
        caption = el.caption.get_text() if el.caption else ""
        return f"\n\n{caption.strip()}\n\n{table}\n\n"


def _span(cell: Tag, attribute: str) -> int:
    value = str(cell.get(attribute)).strip()[:9]
    return min(max(int(value), 1), _WIDEST_SPAN) if value.isdecimal() else 1
