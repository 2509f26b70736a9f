"""What a reader sees in a page's fold-out sections, form fields, buttons and icons."""

import re

from bs4 import Tag

from pipeline.documents.readers.web.tree import beside, classes, is_alone, neighbour, texts_beside

_FOLDING = re.compile(r"accordion|collaps|faq|spoiler|(?<![a-z])tabs?[-_]*(?:pane|content)", re.I)
_POPUP, _MENU, _SWITCH = (
    re.compile(rf"(?<![a-z])(?:{names})(?![a-z])", re.IGNORECASE)
    for names in (
        "modal|dialog|popover|popup|tooltip|listbox|toast",
        "(?:sub)?menu|nav|navbar|navigation|dropdown|search",
        "menu|nav|navbar|sidebar|dropdown|tabs?|tabbed|accordion",
    )
)
_POINTERS = ("aria-controls", "data-target", "data-bs-target")
_TOGGLES = ("aria-expanded", "data-toggle", "data-bs-toggle")
_TOGGLING_SCRIPT = re.compile("toggle|show|open|expand|display|tab", re.IGNORECASE)
_QUOTED_ID = re.compile(r"""['"]#?([\w-]+)['"]""")

FIELDS = ("input", "select", "textarea")
_NOT_DATA = ("hidden", "password", "submit", "reset", "button", "image", "file", "color", "search")
_LABELS = ("td", "th", "dt", "h1", "h2", "h3", "h4", "h5", "h6", "summary", "legend")
_INLINE = ("a", "span", "b", "strong", "i", "em", "font", "picture")
_NO_DESCRIPTION = re.compile(
    r"\.(?:png|gif|svg|jpe?g|webp)$|\b(?:image|img|picture|photo|logo|icon|spacer|bullet)\b", re.I
)
_MOST_ICON_WORDS = 2  # a longer description tells of a picture, and stands for no text


class FoldOuts:
    """A page's accordions and tabs: their panels, and the controls that open them."""

    def __init__(self, page: Tag) -> None:
        tags = page.find_all()
        self._by_id = {str(tag["id"]): tag for tag in reversed(tags) if tag.has_attr("id")}
        self._controls: set[int] = set()
        self._panels: set[int] = set()
        self._popups: dict[int, bool] = {}  # since many controls may open one panel
        self._tabs: dict[int, list[Tag]] = {}  # by their panel's identity
        for tag in tags:
            if tag.attrs:
                self._note(tag)

    def is_control(self, tag: Tag) -> bool:
        return id(tag) in self._controls

    def is_panel(self, tag: Tag) -> bool:
        return id(tag) in self._panels

    def move_tabs_to_panels(self) -> None:
        """In a row of tabs, no label would say which panel it names."""
        for panel in self._by_id.values():
            tabs = self._tabs.get(id(panel), [])
            if len(tabs) == 1 and neighbour(tabs[0]) is not panel:
                label = Tag(name="div")
                label.string = tabs[0].get_text()
                tabs[0].clear()
                panel.insert(0, label)

    def _note(self, tag: Tag) -> None:
        is_named = _FOLDING.search(" ".join(classes(tag)))
        if (is_named or tag.get("role") == "tabpanel") and not is_popup(tag):
            self._panels.add(id(tag))
        if _opens_popup(tag):
            return
        is_tab = tag.get("role") == "tab" or _toggled_kind(tag) in ("tab", "pill")
        is_toggle = is_tab or any(map(tag.has_attr, _TOGGLES))
        is_toggle |= bool(is_named) and tag.name == "button"
        panels = self._targets(tag, is_toggle)
        if not panels and not is_toggle:
            return
        if not panels and not is_tab:
            following = neighbour(tag) or neighbour(tag.parent or tag)
            panels = [following] if following else []
        for panel in panels:
            if id(panel) not in self._popups:
                self._popups[id(panel)] = is_popup(panel)
            if self._popups[id(panel)]:
                return
        self._controls.add(id(tag))
        self._panels.update(map(id, panels))
        if is_tab and panels:
            self._tabs.setdefault(id(panels[0]), []).append(tag)

    def _targets(self, control: Tag, is_toggle: bool) -> list[Tag]:
        ids = [name for key in _POINTERS for name in str(control.get(key, "")).split()]
        if is_toggle:
            ids.append(str(control.get("href", "")))
        script = str(control.get("onclick", ""))
        if _TOGGLING_SCRIPT.search(script):
            ids += _QUOTED_ID.findall(script)
        targets = (self._by_id.get(name.removeprefix("#")) for name in ids if name)
        return list(filter(None, targets))


def _toggled_kind(tag: Tag) -> str:
    """Bootstrap's word for what it opens, such as `collapse` or `modal`."""
    return str(tag.get("data-toggle") or tag.get("data-bs-toggle") or "")


def _opens_popup(tag: Tag) -> bool:
    if tag.get("aria-haspopup") not in (None, "false") or tag.name in FIELDS:
        return True
    return bool(_POPUP.search(_toggled_kind(tag)) or _MENU.search(_toggled_kind(tag)))


def is_popup(tag: Tag) -> bool:
    """Whether it opens over the page, or is the site's menu. A café's menu has no links."""
    names = " ".join([tag.name, str(tag.get("role", "")), str(tag.get("id", "")), *classes(tag)])
    if _POPUP.search(names):
        return True
    return bool(_MENU.search(names) and not tag.p and tag.find(["a", "input", "button"]))


def is_tick_box(tag: Tag) -> bool:
    return tag.name == "input" and str(tag.get("type")).lower() in ("checkbox", "radio")


def field_text(field: Tag) -> str:
    if is_tick_box(field):
        # Without scripts, a box is how a page keeps a menu or a tab open.
        names = " ".join(classes(field))
        is_loose_toggle = "toggle" in names and not field.find_parent(["form", "label"])
        if is_loose_toggle or _SWITCH.search(names) or field.get("role") == "button":
            return ""
        return "[x]" if field.has_attr("checked") else "[ ]"
    if field.name == "textarea":
        return field.get_text().strip()
    if field.name == "select":
        return ", ".join(map(_option_text, _chosen(field)))
    return "" if str(field.get("type")).lower() in _NOT_DATA else str(field.get("value", ""))


def _chosen(select: Tag) -> list[Tag]:
    options = select.find_all("option")
    chosen = [option for option in options if option.has_attr("selected")]
    if not select.has_attr("multiple"):
        chosen = chosen[-1:] or options[:1]
    # An option with an empty value only asks for a choice.
    return [option for option in chosen if option.get("value") != ""]


def _option_text(option: Tag) -> str:
    return " ".join(str(option.get("label") or option.get_text()).split())


def stands_for_text(button: Tag) -> bool:
    """Whether it is all that a cell or a heading holds, or has a sentence's words on both sides."""
    button = _with_wrappers(button)
    return _fills(button, _LABELS) or texts_beside(button) == 2


def icon_text(picture: Tag) -> str:
    """Its description, where that is a part of the text: a tick in a table, an emoji, a letter."""
    title = picture.find("title", recursive=False)
    label = picture.get("alt") or picture.get("aria-label") or (title and title.get_text()) or ""
    text = str(label).strip()
    if not text or len(text.split()) > _MOST_ICON_WORDS or _NO_DESCRIPTION.search(text):
        return ""
    picture = _with_wrappers(picture)
    is_sign = len(text) == 1 or not re.search(r"[^\W\d]", text)
    return text if (is_sign and texts_beside(picture)) or _fills(picture, ("td", "th")) else ""


def describes_icon(tag: Tag) -> bool:
    """Whether it is a cell's only text, beside an icon, as "Yes" is beside a tick."""
    cell = tag.parent
    if not cell or cell.name != "td" or (beside(tag) and beside(tag, backwards=True)):
        return False
    icon = neighbour(tag) or neighbour(tag, backwards=True)
    return bool(icon and not icon.get("alt") and cell.get_text().strip() == tag.get_text().strip())


def _with_wrappers(tag: Tag) -> Tag:
    while tag.parent and tag.parent.name in _INLINE and is_alone(tag):
        tag = tag.parent
    return tag


def _fills(tag: Tag, parents: tuple[str, ...]) -> bool:
    return bool(tag.parent and tag.parent.name in parents and is_alone(tag))
