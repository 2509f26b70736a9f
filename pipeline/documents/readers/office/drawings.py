"""The text of shapes and SmartArt, which slides, charts and Word files draw in the same way."""

import io
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from itertools import islice
from zipfile import ZipFile

import anydoc
from lxml import etree

from pipeline.documents.notation import in_symbol_font, is_symbol_font
from pipeline.documents.readers.office.package import NAMESPACES, Element, tag
from pipeline.documents.readers.office.runs import Run, joined

CHARTS = (tag("c:chart"), tag("cx:chart"))
NO_SMARTART = "a SmartArt diagram is left out, since the file has no copy of its text"

_LEAST_SHIFT = 5  # as a percentage of the font's size. Less only lines text up
_BY_FONT = re.compile("([\uf000-\uf0ff]+)|([^\uf000-\uf0ff]+)")
# PowerPoint saves an equation's variables as these letters, which LaTeX slants by itself.
_ITALIC_LETTER = re.compile("[\U0001d434-\U0001d467\U0001d6e2-\U0001d714\u210e]")


def object_left_out(program: str | None) -> str:
    named = f" ({program})" if program else ""
    return f"an embedded object or control{named} is left out"


def level(paragraph: Element) -> int:
    properties = paragraph.find(tag("a:pPr"))
    return 0 if properties is None else int(properties.get("lvl", 0))


def paragraph_text(paragraph: Element, list_styles: Sequence[Element] = ()) -> str:
    """`list_styles` are those that its shape inherits, the nearest first."""
    own = islice(paragraph.getparent(), 2)  # a box's list style comes before its paragraphs
    path = f"{{*}}lvl{level(paragraph) + 1}pPr/{{*}}defRPr"
    defaults = [each for style in (*own, *list_styles) for each in style.iterfind(path)]
    runs = []
    for child in paragraph:
        if child.tag in (tag("a:r"), tag("a:fld")):
            runs.append(_run(child, defaults))
        elif child.tag == tag("a:br"):
            runs.append(Run("\n"))
        elif child.tag == tag("a14:m"):
            runs.append(Run(_latex(child)))
    return joined(runs)


def text_within(element: Element) -> str:
    """Gives all the paragraphs within the element as one line."""
    return " ".join(" ".join(map(paragraph_text, element.iter(tag("a:p")))).split())


def smartart_outline(data: Element) -> list[tuple[int, str]]:
    """Gives each box's level and text, in the order of the outline that its author typed."""
    points = {point.get("modelId"): point for point in data.iter(tag("dgm:pt"))}
    links = [link for link in data.iter(tag("dgm:cxn")) if link.get("type", "parOf") == "parOf"]
    children: dict[str, list[str]] = defaultdict(list)
    for link in sorted(links, key=lambda link: int(link.get("srcOrd", 0))):
        # The arrows that lead to a box and away from it may have labels.
        children[link.get("srcId")] += map(link.get, ["parTransId", "destId", "sibTransId"])
    below = {child for each in children.values() for child in each}
    pending = [(0, name) for name in reversed(points) if name not in below]
    outline = []
    while pending:
        depth, name = pending.pop()
        if name not in points:
            continue
        if text := text_within(points.pop(name)):
            outline.append((depth, text))
            depth += 1
        pending += [(depth, child) for child in reversed(children[name])]
    return outline


def _run(run: Element, defaults: list[Element]) -> Run:
    attributes: dict[str, str] = {}
    fonts: dict[str, str] = {}
    for properties in *reversed(defaults), *run.iterchildren(tag("a:rPr")):
        attributes.update(properties.items())
        fonts.update((font.tag, font.get("typeface", "")) for font in properties)
    latin = fonts.get(tag("a:latin"), "")
    symbol = fonts.get(tag("a:sym"), "")  # which draws only the private-use characters
    if not is_symbol_font(symbol):
        symbol = latin
    text = "".join(
        in_symbol_font(symbol, private) + in_symbol_font(latin, other)
        for private, other in _BY_FONT.findall(run.findtext(tag("a:t"), ""))
    )
    is_struck = attributes.get("strike", "noStrike") != "noStrike"
    return Run(text, _shift(attributes.get("baseline") or "0"), is_struck)


def _shift(baseline: str) -> int:
    percent = float(baseline[:-1]) if baseline.endswith("%") else float(baseline) / 1000
    if abs(percent) < _LEAST_SHIFT:
        return 0
    return 1 if percent > 0 else -1


def _latex(equation: Element) -> str:
    """anydoc converts only whole files, so it is given a Word file that holds the equation."""
    content = "".join(etree.tostring(each, encoding="unicode") for each in equation)
    content = _ITALIC_LETTER.sub(lambda m: unicodedata.normalize("NFKC", m[0]), content)
    document = f'<w:document xmlns:w="{NAMESPACES["w"]}"><w:body>{content}</w:body></w:document>'
    file = io.BytesIO()
    with ZipFile(file, "w") as archive:
        archive.writestr("word/document.xml", document)
    lines = anydoc.to_document(file.getvalue(), "docx").blocks
    return " ".join(f"${line.text}$" for line in lines)
