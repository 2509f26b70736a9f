"""Saved web pages, by Beautiful Soup: the content, without the site around it."""

import codecs
import re
import warnings
from collections import Counter
from collections.abc import Iterator

import lxml  # noqa: F401  (bs4 would miss it only while reading, and the file would be blamed)
import webencodings
from bs4 import BeautifulSoup, NavigableString, Tag, UnusualUsageWarning
from bs4.dammit import EncodingDetector

from pipeline.documents.parts import Page, Part, Rejected, Task
from pipeline.documents.readers.web.markdown import to_markdown
from pipeline.documents.readers.web.rendering import reduce_to_seen
from pipeline.documents.readers.web.tree import classes
from pipeline.system.encoding import encoding_of

# Where browsers decode a page otherwise than webencodings says.
_CODECS = {"gbk": "gb18030", "iso-2022-jp": "iso2022_jp_ext", "x-user-defined": "cp1252"}
_EURO_SIGNS = {"gb18030": b"\x80", "big5hkscs": b"\xa3\xe1"}
_AS_BROWSERS_DO = "pipeline-as-browsers-do"  # an error handler

_LANDMARKS = """nav, [role=navigation], [role=banner], [role=contentinfo], [role=search],
    [role=complementary], [role=dialog], [role=menu], [role=menubar],
    aside:not(main *, article *, section *, [class*=note], [role^=doc-], [role=note]),
    footer:not(main *, article *, section *, blockquote *, figure *, details *, fieldset *)"""
# What older pages call the same things, in a class or an id. The first kind must hold a link.
_NAVIGATION, _SMALL_PRINT = (
    re.compile(rf"(?:^|[\s_-])(?:{names})(?:$|[\s_-])", re.IGNORECASE)
    for names in (
        "nav|navbar|navbox|navigation|menu|breadcrumbs?|sidebar|toc|pagination|skip|editsection|"
        "headerlink",
        "footer|cookie-?(?:banner|bar|consent|notice)",
    )
)
# These are everyday words too, so links must make up some of the text.
_MAYBE_NAVIGATION = re.compile("menu|skip|navigation", re.IGNORECASE)
# These say what a block is beside or about, or that it is the foot of a table or a quotation.
_NO_SITE_NAME = re.compile(
    r"(?:has|with|no|tag|category)[_-].*|.*(?:table|chart|figure|quote|card|panel)[_-]*footer.*",
    re.IGNORECASE,
)
_SIGNED = ["article", "section", "blockquote", "figure"]  # whose footer is their own
_COPYRIGHT = re.compile("©|copyright|all rights reserved", re.IGNORECASE)
_NOT_LETTERS = re.compile(r"\W+")
_HEADING = re.compile("h[1-6]")
_LINK_SHARE = 0.8  # of a block's text. With more in links, it is a menu
_LEAST_LINK_SHARE = 0.25  # of the text of a block that is only called a menu
_CONTENT_SHARE = 0.5  # of a page's text outside links. A block with more is the content


def read(task: Task) -> Iterator[Part]:
    # It warns of XHTML, and of a page that holds only an address.
    with warnings.catch_warnings(action="ignore", category=UnusualUsageWarning):
        page = BeautifulSoup(_decoded(task), "lxml")
    title = _title(page)
    reduce_to_seen(page)
    holdings = _holdings(page)
    mains = [tag for tag in page.select("main, [role=main]") if holdings[id(tag)]["prose"]]
    content = max(mains, key=lambda tag: holdings[id(tag)]["prose"], default=page)
    has_heading, most = bool(content.h1), _CONTENT_SHARE * holdings[id(content)]["prose"]
    landmarks = {id(tag) for tag in content.select(_LANDMARKS)}
    for tag in content.find_all():
        held = holdings[id(tag)]
        is_site_part = id(tag) in landmarks or _is_site_part(tag, held)
        # The wrapper of the content itself may be called `has-sidebar`.
        if tag.name == "nav" or (is_site_part and held["prose"] <= most):
            tag.extract()
    text = to_markdown(content)
    if text and title and not has_heading:
        text = f"# {title}\n\n{text}"
    yield Page(None, text)


def _decoded(task: Task) -> str:
    data = task.path.read_bytes()
    named = _declared_codec(data) or task.encoding
    try:
        # A page that was saved again as UTF-8 often still declares its old encoding. ISO-2022 is
        # valid UTF-8 too, and shows itself by its escapes.
        is_escaped = "2022" in str(named) and b"\x1b$" in data
        text = data.decode(encoding_of(data, named, prefer_unicode=not is_escaped), _AS_BROWSERS_DO)
    except (UnicodeError, LookupError):
        raise Rejected(f"not valid {named or 'UTF-8'}; check `input.encoding`") from None
    if "\0" in text:
        raise Rejected("damaged, or not a web page: it holds a NUL byte")
    return text


def _declared_codec(data: bytes) -> str | None:
    label = EncodingDetector.find_declared_encoding(data, is_html=True, search_entire_document=True)
    encoding = webencodings.lookup(label or "")
    if encoding and encoding.name.startswith("utf-"):
        return None  # valid Unicode is read as such anyway
    if encoding and encoding.name != "replacement":  # which stands for those that browsers refuse
        label = _CODECS.get(encoding.name, encoding.codec_info.name)
    try:
        return codecs.lookup(label or "").name
    except (LookupError, ValueError):
        return None


def _decode_unassigned(error: UnicodeError) -> tuple[str, int]:
    """Decodes the few bytes that browsers know and Python's codecs leave unassigned."""
    if not isinstance(error, UnicodeDecodeError):
        raise error
    pair = error.object[error.start : error.start + 2]
    euro = _EURO_SIGNS.get(error.encoding)
    if euro and pair.startswith(euro):
        return "€", error.start + len(euro)
    if error.encoding == "charmap" and 0x80 <= pair[0] < 0xA0:
        return "", error.end  # a control character
    first = {"euc_jp": 0xA1, "iso2022_jp_ext": 0x21}.get(error.encoding)
    if first and len(pair) == 2 and all(0 <= byte - first < 94 for byte in pair):
        # Windows added ① and 髙 to JIS's table of 94 by 94, which Shift_JIS numbers in rows of 188.
        row, cell = divmod((pair[0] - first) * 94 + pair[1] - first, 188)
        lead = row + (0x81 if row < 0x1F else 0xC1)
        trail = cell + (0x40 if cell < 0x3F else 0x41)
        return bytes([lead, trail]).decode("cp932"), error.start + 2
    raise error


codecs.register_error(_AS_BROWSERS_DO, _decode_unassigned)


def _title(page: Tag) -> str:
    title = page.title
    is_the_pages = title and not title.find_parent("svg")
    return " ".join(title.get_text().split()) if title and is_the_pages else ""


def _holdings(page: Tag) -> dict[int, Counter[str]]:
    """What each element holds, by its identity: `letters`, `prose` (the letters in no link),
    `links`, and elements by name. Children are counted first, so this takes one pass."""
    holdings: dict[int, Counter[str]] = {}
    for tag in reversed([page, *page.find_all()]):
        texts = (child for child in tag.children if type(child) is NavigableString)
        letters = sum(len(_NOT_LETTERS.sub("", text)) for text in texts)
        held = holdings[id(tag)] = Counter({"letters": letters, "prose": letters, tag.name: 1})
        for child in tag.children:
            held.update(holdings.get(id(child)))
        if tag.name == "a" and tag.has_attr("href"):
            held["prose"], held["links"] = 0, held["links"] + 1
    return holdings


def _is_site_part(tag: Tag, held: Counter[str]) -> bool:
    if held["h1"]:
        return False
    if tag.name == "header":
        # A site has one banner. A later header with a heading opens a post or a panel.
        has_heading = any(held[f"h{level}"] for level in range(2, 7))
        if has_heading and tag.find_previous(["header", "h1", "p"]):
            return False
        return not tag.find_parent(["main", "article", "section"])
    if tag.name == "footer" and not tag.find_parent(_SIGNED):
        return bool(_COPYRIGHT.search(tag.get_text())) or _is_mostly_links(held)
    if _is_mostly_links(held) and tag.name in ("div", "ul", "p") and not held["table"]:
        # A sentence may name many things that have pages of their own.
        is_sentence = tag.name == "p" and held["prose"] and tag.get_text().rstrip().endswith(".")
        if not is_sentence and not tag.find_parent("table"):
            return True
    return _is_named_as_site_part(tag, held)


def _is_mostly_links(held: Counter[str]) -> bool:
    return held["links"] >= 3 and held["prose"] < (1 - _LINK_SHARE) * held["letters"]


def _is_named_as_site_part(tag: Tag, held: Counter[str]) -> bool:
    # The id of a heading, or of its section, repeats its words, which may well be "Navigation".
    is_section = tag.name == "section" or _HEADING.fullmatch(tag.name)
    own_names = [*classes(tag), "" if is_section else str(tag.get("id", ""))]
    names = " ".join(name for name in own_names if not _NO_SITE_NAME.fullmatch(name))
    if _SMALL_PRINT.search(names):
        return tag.name != "tfoot" and not tag.find_parent(["tfoot", "figure", "blockquote"])
    if held["prose"] > (1 - _LEAST_LINK_SHARE) * held["letters"]:
        names = _MAYBE_NAVIGATION.sub("", names)
    return bool(held["links"] and _NAVIGATION.search(names))
