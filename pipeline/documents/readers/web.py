"""Saved web pages, by Beautiful Soup: the content, without the site around it."""

import re
from collections.abc import Iterator

from bs4 import BeautifulSoup, Tag
from bs4.dammit import EncodingDetector

from pipeline.documents.parts import Page, Part, Rejected, Task
from pipeline.documents.readers.html_markdown import to_markdown
from pipeline.system.encoding import encoding_of

_UNSEEN = """head, script, style, noscript, template, svg, canvas, iframe, object, audio, video,
    img, button, select, textarea, dialog, .sr-only, .visually-hidden,
    [hidden]:not([hidden=until-found]), [style*="display:none"], [style*="display: none"]"""
_LANDMARKS = """nav, [role=navigation], [role=banner], [role=contentinfo], [role=search],
    [role=complementary], [role=dialog], [role=menu], [role=menubar],
    aside:not(main *, article *, section *),
    footer:not(article *, section *, blockquote *)"""
# What older pages call the same things, in a class or an id. The first kind must hold a link.
_NAVIGATION, _SMALL_PRINT = (
    re.compile(rf"(?:^|[\s_-])(?:{names})(?:$|[\s_-])", re.IGNORECASE)
    for names in (
        "nav|navbar|navbox|navigation|menu|breadcrumbs?|sidebar|toc|pagination|skip|editsection|"
        "headerlink",
        "footer|cookie-?(?:banner|bar|consent|notice)",
    )
)
_NOT_LETTERS = re.compile(r"\W+")
_HEADING = re.compile("h[1-6]")
_LINK_SHARE = 0.8  # of a block's text. With more in links, it is a menu
_CONTENT_SHARE = 0.5  # of a page's text outside links. A block with more is the content


def read(task: Task) -> Iterator[Part]:
    page = BeautifulSoup(_decoded(task), "lxml")
    title = " ".join(page.title.get_text().split()) if page.title else ""
    for tag in page.select(_UNSEEN):
        tag.extract()
    content = max(page.select("main, [role=main]"), key=_prose, default=page)
    if not _prose(content):
        content = page
    has_heading, most = bool(content.h1), _CONTENT_SHARE * _prose(content)
    for tag in content.select(_LANDMARKS):
        if tag.name == "nav" or _prose(tag) <= most:
            tag.extract()
    for tag in content.find_all(_is_site_part):
        if _prose(tag) <= most:  # a wrapper may be called `has-sidebar`
            tag.extract()
    text = to_markdown(content)
    if text and title and not has_heading:
        text = f"# {title}\n\n{text}"
    yield Page(None, text)


def _decoded(task: Task) -> str:
    data = task.path.read_bytes()
    named = EncodingDetector.find_declared_encoding(data, is_html=True) or task.encoding
    if named in ("iso-8859-1", "us-ascii"):  # browsers take both to mean this
        named = "cp1252"
    try:
        # A page that was saved again as UTF-8 often still declares its old encoding.
        text = data.decode(encoding_of(data, named, prefer_unicode=True))
    except (UnicodeError, LookupError):
        raise Rejected(f"not valid {named or 'UTF-8'}; check `input.encoding`") from None
    if "\0" in text:
        raise Rejected("damaged, or not a web page: it holds a NUL byte")
    return text


def _is_site_part(tag: Tag) -> bool:
    if tag.name == "header":  # the site's, unless it heads the content
        return not tag.find_parent(["main", "article", "section"]) and not tag.h1
    if tag.name in ("div", "ul", "p") and len(tag.find_all("a", href=True, limit=3)) == 3:
        is_menu = _prose(tag) < (1 - _LINK_SHARE) * _letters(tag.get_text())
        if is_menu and not tag.find_parent("table") and not tag.find(["h1", "table"]):
            return True
    # The id of a heading, or of its section, repeats its words, which may well be "Navigation".
    is_section = tag.name == "section" or _HEADING.fullmatch(tag.name)
    names = " ".join([*tag.get_attribute_list("class"), "" if is_section else str(tag.get("id"))])
    is_navigation = _NAVIGATION.search(names) and (tag.has_attr("href") or tag.a)
    return bool(is_navigation or _SMALL_PRINT.search(names)) and not tag.h1


def _prose(tag: Tag) -> int:
    """How much of its text is outside links."""
    linked = sum(_letters(link.get_text()) for link in tag.find_all("a", href=True))
    return _letters(tag.get_text()) - linked


def _letters(text: str) -> int:
    return len(_NOT_LETTERS.sub("", text))
