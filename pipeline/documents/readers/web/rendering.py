"""Makes a page's tree say what a reader sees, in plain elements that need no CSS."""

import re
from typing import NamedTuple

from bs4 import NavigableString, Tag

from pipeline.documents import notation
from pipeline.documents.readers.web import controls
from pipeline.documents.readers.web.formulas import write_formulas
from pipeline.documents.readers.web.markdown import APART, BLOCKS, DIGITS_APART
from pipeline.documents.readers.web.styles import UNFOLDS, Style, styles_of
from pipeline.documents.readers.web.tree import classes, rewrite, wrap_contents

_NEVER_SHOWN = {
    *("title", "meta", "link", "base", "script", "style", "noscript", "template", "datalist"),
    *("canvas", "iframe", "object", "audio", "video", "dialog", "xml"),
    *("desc", "defs", "symbol", "metadata"),  # of SVG
}
# A script shows a hidden <body>. The parser takes what follows the others for their content.
_NEVER_HIDDEN = ("html", "head", "body", "wbr", "embed", "source")
# The style sheets that define these are seldom saved with a page.
_HIDING_CLASS = re.compile(r"(?:(?:is|u|js|uk|w3|ng)-)?(?:hidden|hide|invisible)|d-none")
_SHOWN_WHEN_WIDE = re.compile(
    r"(?:d-(?:sm|md|lg|x+l)-|(?:sm|md|lg|2?xl):)(?:block|inline|flex|grid|table|contents|visible).*"
)
_SCREEN_READER_CLASS = re.compile(
    r"(?:\w+-+)?(?:sr-only|visually-?hidden|screen-?reader-(?:text|only)|show-for-sr|"
    r"element-invisible|assistive-text|offscreen)(?:-focusable)?"
)
_ZERO = re.compile(r"(?:0+\.?0*|\.0+)(?:[a-z]+|%)?")
_FAR_OFF = re.compile(r"-(?:999|\d{4,})\D.*")
_CLIPPED = re.compile(r"rect\((?:[\s,]*+[01](?:px)?){4}\s*\)|inset\((?:50|100)%\)")
_ANIMATED = re.compile("fade|anim|reveal|slide|data-w-id|data-aos")

_CHART_TEXT = ["text", "foreignobject"]
_STRUCK = ["s", "del", "strike"]
_LAID_OUT_APART = ("block", "flex", "grid", "table", "table-row", "table-cell", "list-item")
_SHIFTS = {"super": "sup", "sub": "sub"}
_SHIFTING_CLASSES = {
    **dict.fromkeys(("sup", "superscript", "align-super"), "sup"),
    **dict.fromkeys(("subscript", "align-sub"), "sub"),
}
_LENGTH = re.compile(r"[-+]?[\d.]*[1-9][\d.]*(?:[a-z]+|%)")
_LONGEST_SHIFTED = 12  # characters, of text that is only placed high or low
_FRACTIONS = {"frac", "sfrac", "tion", "fraction"}
_SLASHES = ("/", "\u2044")


class _Inherited(NamedTuple):
    is_invisible: bool = False
    has_no_size: bool = False
    font: str = ""
    is_struck: bool = False  # by an element that could not be struck out as a whole
    is_in_row: bool = False  # of a flex box or a grid, which lays out its children apart


def reduce_to_seen(page: Tag) -> None:
    if page.head and page.body:
        # With no <body> tag, the parser leaves a page's first elements in its head.
        page.body.insert(0, *page.head.contents)
    originals = page.find_all()  # held, so that no new element takes the identity of an old one
    styles = styles_of(page)
    write_formulas(page)
    fold_outs = controls.FoldOuts(page)
    _Renderer(styles, fold_outs, _content_wrappers(page)).visit(page, _Inherited())
    fold_outs.move_tabs_to_panels()
    originals.clear()


def _content_wrappers(page: Tag) -> set[int]:
    """The elements around the only <main> or <h1>, which a style sheet may hide while it loads."""
    found = page.find_all("main") or page.find_all("h1")
    if len(found) != 1:
        return set()
    around = found[0].self_and_parents if found[0].name == "main" else found[0].parents
    return {id(tag) for tag in around if isinstance(tag, Tag) and not _hides_itself(tag)}


class _Renderer:
    def __init__(
        self, styles: dict[int, Style], fold_outs: controls.FoldOuts, wrappers: set[int]
    ) -> None:
        self._styles = styles
        self._fold_outs = fold_outs
        self._wrappers = wrappers

    def visit(self, tag: Tag, outer: _Inherited) -> bool:
        """Rewrites the element and all within it, and says whether it is shown."""
        style = self._styles.get(id(tag), {})
        if tag.name in _NEVER_SHOWN or self._is_hidden(tag, style):
            return False
        state = self._inherited(tag, style, outer)
        if tag.name in (*controls.FIELDS, "button", "img", "svg"):
            return not state.is_invisible and self._visit_widget(tag, state)
        if _FRACTIONS.intersection(classes(tag)):
            self._write_fraction(tag)
        if state.is_struck and not tag.find(BLOCKS):
            self._visit_children(tag, state._replace(is_struck=False))
            if tag.name not in _STRUCK and not tag.find(_STRUCK):
                wrap_contents(tag, "del")
        else:
            self._visit_children(tag, state)
        if self._fold_outs.is_control(tag) and tag.name == "a":
            tag.name = APART  # a question is no link to elsewhere
        if tag.name == "ol":
            styled = style.get("list-style-type") or style.get("list-style")
            tag["type"] = styled or tag.get("type") or ""
        if tag.name not in BLOCKS and (wrapper := _layout(tag, style, outer)):
            wrap_contents(tag, wrapper)
        return True

    def _visit_children(self, tag: Tag, state: _Inherited) -> None:
        position = 0
        for child in list(tag.children):
            if isinstance(child, Tag):
                if not self.visit(child, state):
                    child.extract(position)  # with no position, it would search
                    continue
            elif type(child) is NavigableString:
                seen = notation.in_symbol_font(state.font, child)
                if child.strip() and (state.is_invisible or state.has_no_size):
                    seen = " " if state.is_invisible else ""
                if seen != child:
                    child.extract(position)
                    tag.insert(position, seen)
            position += 1

    def _is_hidden(self, tag: Tag, style: Style) -> bool:
        if any(map(_SCREEN_READER_CLASS.fullmatch, classes(tag))):
            return not controls.is_tick_box(tag) and not controls.describes_icon(tag)
        is_undisplayed = _is_undisplayed(tag, style)
        if not is_undisplayed and not _is_out_of_sight(tag, style):
            return False
        if controls.is_tick_box(tag) and not _hides_itself(tag):
            # A form's box is often hidden so that its label can draw it anew.
            return is_undisplayed and not tag.find_parent(["form", "label"])
        return not self._comes_into_view(tag, style)

    def _comes_into_view(self, tag: Tag, style: Style) -> bool:
        if tag.name in _NEVER_HIDDEN or id(tag) in self._wrappers or self._fold_outs.is_panel(tag):
            return True
        if UNFOLDS not in style or _hides_itself(tag) or controls.is_popup(tag):
            return False
        return not any(map(_HIDING_CLASS.fullmatch, classes(tag)))

    def _inherited(self, tag: Tag, style: Style, outer: _Inherited) -> _Inherited:
        is_invisible = outer.is_invisible
        if style.get("visibility") == "visible":
            is_invisible = False
        elif style.get("visibility") in ("hidden", "collapse"):
            is_invisible |= not self._comes_into_view(tag, style)
        # A box with no font size closes the gaps between its children, which have their own.
        may_have_size = "font" in style or tag.has_attr("class") or tag.has_attr("size")
        has_no_size = outer.has_no_size and not may_have_size
        if "font-size" in style:
            has_no_size = _is_zero(style["font-size"])
        fonts = style.get("font-family") or str(tag.get("face", outer.font))
        lines = style.get("text-decoration", "") + style.get("text-decoration-line", "")
        return _Inherited(
            is_invisible=is_invisible,
            has_no_size=has_no_size,
            font=fonts.partition(",")[0].strip("'\" "),
            is_struck=outer.is_struck or "line-through" in lines or "line-through" in classes(tag),
            is_in_row=style.get("display", "").endswith(("flex", "grid")),
        )

    def _visit_widget(self, tag: Tag, state: _Inherited) -> bool:
        if tag.name == "button":
            if not self._fold_outs.is_control(tag) and not controls.stands_for_text(tag):
                return False
            self._visit_children(tag, state)
            tag.name = APART
        elif tag.name == "svg" and tag.get("aria-hidden") != "true" and tag.find(_CHART_TEXT):
            self._visit_children(tag, state)
            for part in tag.find_all(["text", "tspan", "foreignobject"]):
                # A <tspan> with no place of its own goes on with the word before it.
                if part.name != "tspan" or part.attrs.keys() & {"x", "y", "dy"}:
                    part.name = APART
            tag.name = APART
        elif tag.name in ("img", "svg"):
            text = controls.icon_text(tag)
            if not text and not _is_between_digits(tag):
                return False
            rewrite(tag, DIGITS_APART if len(text) == 1 else APART, text or " ")
        else:
            lines = controls.field_text(tag).splitlines()
            rewrite(tag, APART, lines[0] if lines else "")
            for line in lines[1:]:
                tag.extend([Tag(name="br"), line])
        return True

    def _write_fraction(self, tag: Tag) -> None:
        """Wikis stack a numerator over a denominator, and hide the signs that would part them."""
        numerator = tag.find(class_=["num", "numerator"], recursive=False)
        denominator = tag.find(class_=["den", "denominator"], recursive=False)
        if not numerator or not denominator:
            return
        for part in numerator, denominator:
            self._styles.pop(id(part), None)
            part.name = DIGITS_APART
            if re.search(r"[-+\u2212/\s]", part.get_text().strip()):
                part.insert(0, "(")
                part.append(")")
        between = numerator.next_sibling
        if isinstance(between, Tag) and between.get_text().strip() in _SLASHES:
            self._styles.pop(id(between), None)
            rewrite(between, "span", between.get_text())
        elif not between or between.get_text().strip() not in _SLASHES:
            numerator.append("/")


def _hides_itself(tag: Tag) -> bool:
    """Whether its own attributes do, and not only a style sheet."""
    if tag.get("hidden") not in (None, "until-found") or tag.has_attr("popover"):
        return True
    return "display:none" in str(tag.get("style", "")).lower().replace(" ", "")


def _is_undisplayed(tag: Tag, style: Style) -> bool:
    if _hides_itself(tag) or tag.get("display") == "none":  # the second is SVG's
        return True
    names = classes(tag)
    if any(map(_SHOWN_WHEN_WIDE.fullmatch, names)):
        return False
    return style.get("display") == "none" or any(map(_HIDING_CLASS.fullmatch, names))


def _is_out_of_sight(tag: Tag, style: Style) -> bool:
    """Whether it is off the screen, flat or transparent."""
    if style.get("position") in ("absolute", "fixed", "relative") and (
        any(_FAR_OFF.fullmatch(style.get(side, "")) for side in ("left", "top"))
        or any(_CLIPPED.fullmatch(style.get(name, "")) for name in ("clip", "clip-path"))
    ):
        return True
    is_flat = (
        (_is_zero(style.get("height")) or _is_zero(style.get("max-height")))
        and "hidden" in (style.get("overflow"), style.get("overflow-y"))
        and all(_is_zero(style.get(f"padding-{side}", "0")) for side in ("top", "bottom"))
    )
    if not is_flat and not _is_zero(style.get("opacity")):
        return False
    # What is animated is about to fade in, or to slide open.
    moves = style.keys() & {"transition", "transform", "animation"}
    return not moves and not _ANIMATED.search(str(tag.attrs))


def _is_zero(value: str | None) -> bool:
    return bool(value and _ZERO.fullmatch(value))


def _is_between_digits(tag: Tag) -> bool:
    before, after = tag.previous_sibling, tag.next_sibling
    if not before or not after:
        return False
    return before.get_text()[-1:].isdigit() and after.get_text()[:1].isdigit()


def _layout(tag: Tag, style: Style, outer: _Inherited) -> str | None:
    """The element that says how an inline one is set off from the text around it."""
    if tag.name in ("sup", "sub") or not tag.contents:
        return None
    if shift := _shift(tag, style):
        return shift
    display = style.get("display", "")
    if display in _LAID_OUT_APART:
        return APART
    is_floating = style.get("float") in ("left", "right") or style.get("position") == "absolute"
    if display.startswith("inline-") or is_floating or outer.is_in_row or tag.name == "label":
        return DIGITS_APART
    return None


def _shift(tag: Tag, style: Style) -> str | None:
    alignment = style.get("vertical-align", "")
    if alignment in _SHIFTS:
        return _SHIFTS[alignment]
    for name in classes(tag):
        if name in _SHIFTING_CLASSES:
            return _SHIFTING_CLASSES[name]
    # Filings and word processors move small letters instead. So do icons, but they touch no word.
    if "font-size" not in style:
        return None
    direction = _direction(style)
    if not direction or not tag.previous_sibling or len(tag.get_text()) > _LONGEST_SHIFTED:
        return None
    return direction if tag.previous_sibling.get_text()[-1:].strip() else None


def _direction(style: Style) -> str | None:
    alignment = style.get("vertical-align", "")
    if alignment in ("top", "text-top"):
        return "sup"
    rise = alignment
    if style.get("position") == "relative":
        if _LENGTH.fullmatch(style.get("top", "")):
            return "sup" if style["top"].startswith("-") else "sub"
        rise = style.get("bottom", alignment)
    if not _LENGTH.fullmatch(rise):
        return None
    return "sub" if rise.startswith("-") else "sup"
