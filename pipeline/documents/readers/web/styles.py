"""The CSS that a page gives its elements, inline or in its own <style>, on a wide screen."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from typing import NamedTuple
from xml.etree.ElementTree import Element, SubElement

import cssselect2
import tinycss2
from bs4 import Tag
from cssselect2 import parser
from cssselect2.compiler import CompiledSelector
from tinycss2.ast import AtRule, Node, QualifiedRule

from pipeline.documents.readers.web.tree import classes

Style = dict[str, str]  # values by property, in lower case

UNFOLDS = "x-unfolds"  # a property of our own, for an element that a rule shows after a click

# Only these bear on what is read.
_PROPERTY = re.compile(
    r"""(?<![\w-]) (?: display | visibility | opacity | position | left | top | bottom | float
    | clip(?:-path)? | (?:max-)?height | overflow(?:-y)? | padding-(?:top|bottom)
    | transition | transform | animation | font(?:-size|-family)? | vertical-align
    | text-decoration(?:-line)? | list-style(?:-type)? ) (?![\w-])""",
    re.VERBOSE | re.IGNORECASE,
)
_CLICKED = re.compile(
    r"(?::checked|:target|\.(?:is-)?(?:open|expanded|active)|\[aria-expanded=.?true.?\])(?![\w-])"
)
_SHOWING = ("display", "visibility", "opacity", "height", "max-height")
_HIDING = ("none", "hidden", "0")
_SLOW_SELECTOR = re.compile(r":has\(|-of-type|\sof\s")  # these search around every element
_NEAR_SIBLINGS = 20  # as many as `a ~ b` looks back over

_SCREEN_WIDTH = 1280
_PIXELS_IN_EM = 16
_WIDTH_QUERY = re.compile(r"\(((?:min-|max-)width:|width[<>]=?)(\d+)[.\d]*(r?em|px)\)")

_PLAIN_RULE = re.compile(
    r"""(?<![^{};/]) ([^{};/]++) \{ ((?: [^{}"']++ | "[^"\n]*+" | '[^'\n]*+' )*+) \}""", re.VERBOSE
)
_EMBEDDED_FILE = re.compile(r"base64,[\w+/=]+")
_IN_BRACKETS = re.compile(r"\(.*\)|\[[^][]*\]")
_CLASS_OR_ID = re.compile(r"(?<!\\)[.#][\w-]++(?!\\)")


class _Declaration(NamedTuple):
    name: str
    value: str
    is_important: bool = False


class _Element(cssselect2.ElementWrapper):
    """The library's own keeps a list of all earlier siblings in each element."""

    @property
    def previous_siblings(self) -> list[cssselect2.ElementWrapper]:
        siblings = [self]
        while siblings[-1].previous and len(siblings) <= _NEAR_SIBLINGS:
            siblings.append(siblings[-1].previous)
        return siblings[1:]


def styles_of(page: Tag) -> dict[int, Style]:
    """What is declared for each element, by its identity. Nothing is inherited."""
    tags = page.find_all()
    from_sheets = dict(_Sheets(tags).matched(page, tags))
    return {
        id(tag): _cascaded(from_sheets.get(id(tag), ()), str(tag.get("style", ""))) for tag in tags
    }


@lru_cache(4096)
def _cascaded(from_sheets: tuple[_Declaration, ...], inline: str) -> Style:
    """A property's last value wins, unless an earlier one is !important."""
    declarations = [*from_sheets, *_declarations(_without_files(inline))]
    declarations.sort(key=lambda declaration: declaration.is_important)
    return {name: value for name, value, _ in declarations}


class _Sheets:
    """A page's rules. A site builder writes hundreds like `#part-9 p`, so each is filed under the
    rarest name that it needs around an element, and is tried only there."""

    def __init__(self, tags: list[Tag]) -> None:
        self._counts = Counter(name for tag in tags for name in _names(tag))
        self._matchers: defaultdict[str, cssselect2.Matcher] = defaultdict(cssselect2.Matcher)
        self._order = 0
        for rule in _rules(_parsed_sheets(tags, set(self._counts))):
            # A browser too skips a rule that it does not understand.
            with suppress(cssselect2.SelectorError, NotImplementedError, SyntaxError, TypeError):
                self._add_rule(rule)

    def matched(self, page: Tag, tags: list[Tag]) -> Iterator[tuple[int, tuple[_Declaration, ...]]]:
        """Each element's identity, and what is declared for it, from weak to strong."""
        if not self._matchers:
            return
        scopes = {id(page): frozenset([""])}  # the names that rules are filed under, by element
        for tag, element in zip(tags, _elements(page, tags), strict=True):
            around = scopes[id(tag.parent)]
            found = sorted(each for name in around for each in self._matchers[name].match(element))
            yield id(tag), tuple(declaration for *_, block in found for declaration in block)
            own = [name for name in _names(tag) if name in self._matchers]
            scopes[id(tag)] = around.union(own) if own else around

    def _add_rule(self, rule: QualifiedRule) -> None:
        selectors = tinycss2.serialize(rule.prelude)
        if _SLOW_SELECTOR.search(selectors):
            return
        block = list(_declarations(rule.content))
        self._add(rule.prelude, block)
        if any(name in _SHOWING and value not in _HIDING for name, value, _ in block):
            for selector in filter(_CLICKED.search, selectors.split(",")):
                self._add(_CLICKED.sub("", selector), [_Declaration(UNFOLDS, "yes")])

    def _add(self, selectors: str | list[Node], block: list[_Declaration]) -> None:
        for selector in parser.parse(selectors):
            if not selector.pseudo_element:
                scope = min(_outer_names(selector), key=self._counts.__getitem__, default="")
                matcher = self._matchers[scope]
                matcher.order = self._order = self._order + 1
                matcher.add_selector(CompiledSelector(selector), block)


def _names(tag: Tag) -> list[str]:
    """Its classes and its id, as a selector writes them."""
    names = [f".{name}" for name in classes(tag)]
    return [*names, f"#{tag['id']}"] if tag.has_attr("id") else names


def _outer_names(selector: parser.Selector) -> Iterator[str]:
    node = selector.parsed_tree
    while isinstance(node, parser.CombinedSelector):
        is_around = node.combinator in (" ", ">")
        node = node.left
        compound = node.right if isinstance(node, parser.CombinedSelector) else node
        for simple in compound.simple_selectors if is_around else ():
            if isinstance(simple, parser.ClassSelector):
                yield f".{simple.class_name}"
            elif isinstance(simple, parser.IDSelector):
                yield f"#{simple.ident}"


def _elements(page: Tag, tags: list[Tag]) -> Iterator[_Element]:
    """A copy of each, since the library reads only an ElementTree."""
    copies = {id(page): Element("document")}
    for tag in tags:
        attributes = {name: " ".join(tag.get_attribute_list(name)) for name in tag.attrs}
        copy = copies[id(tag)] = SubElement(copies[id(tag.parent)], tag.name, attributes)
        copy.text = "text" if tag.contents else ""  # for :empty
    for top in copies[id(page)]:
        yield from _Element.from_html_root(top).iter_subtree()


def _declarations(block: str | list[Node]) -> Iterator[_Declaration]:
    for node in tinycss2.parse_blocks_contents(block):
        if node.type == "declaration" and _PROPERTY.fullmatch(node.name):
            tokens = (token for token in node.value if token.type not in ("comment", "error"))
            value = tinycss2.serialize(tokens).strip().lower()
            yield _Declaration(node.lower_name, value, node.important)
        elif node.type == "at-rule" and _applies(node):
            yield from _declarations(node.content)


def _rules(nodes: Iterable[Node]) -> Iterator[QualifiedRule]:
    for node in nodes:
        if node.type == "qualified-rule":
            yield node
        elif node.type == "at-rule" and _applies(node):
            yield from _rules(tinycss2.parse_rule_list(node.content))


def _applies(rule: AtRule) -> bool:
    if not rule.content:
        return False
    condition = tinycss2.serialize(rule.prelude)
    if rule.lower_at_keyword == "media":
        return _is_for_screen(condition)
    return rule.lower_at_keyword in ("layer", "supports") and "not" not in condition.split()


def _is_for_screen(media: str) -> bool:
    for query in media.lower().split(","):
        terms = [term.replace(" ", "") for term in re.findall(r"\([^()]*\)|\w+", query)]
        is_met = all(_is_met(term) for term in terms if term not in ("not", "only", "and"))
        if is_met != ("not" in terms):
            return True
    return False


def _is_met(media_term: str) -> bool:
    query = _WIDTH_QUERY.fullmatch(media_term)
    if not query:
        return media_term in ("all", "screen")
    comparison, number, unit = query.groups()
    width = float(number) * (1 if unit == "px" else _PIXELS_IN_EM)
    is_least = comparison.startswith(("min", "width>"))
    return width <= _SCREEN_WIDTH if is_least else width >= _SCREEN_WIDTH


def _parsed_sheets(tags: list[Tag], names: set[str]) -> Iterator[Node]:
    """A page may hold a whole framework, which would take longer to parse than its text does.
    So the rules that plainly do nothing here are cut out first."""
    for tag in tags:
        if tag.name != "style" or tag.find_parent(["noscript", "template"]):
            continue
        if _is_for_screen(str(tag.get("media", ""))):
            sheet = _without_files(tag.get_text())
            for _ in range(2):  # the second time, for each @media that is now empty
                sheet = _PLAIN_RULE.sub(partial(_if_used, names), sheet)
            yield from tinycss2.parse_stylesheet(sheet)


def _if_used(names: set[str], rule: re.Match[str]) -> str:
    selectors, block = rule.groups()
    if not _PROPERTY.search(block):
        return ""
    for selector in _IN_BRACKETS.sub("", _CLICKED.sub("", selectors)).split(","):
        if names.issuperset(_CLASS_OR_ID.findall(selector)):
            return rule[0]
    return ""


def _without_files(css: str) -> str:
    return _EMBEDDED_FILE.sub("", css)
