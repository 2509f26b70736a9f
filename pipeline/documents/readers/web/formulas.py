"""A page's formulas, each written once, as LaTeX between dollar signs.

A page often holds a formula two or three times: as TeX or MathML that is hidden, and as a picture
or a heap of positioned letters that is shown. In MathML, letters and signs stay as they are, so π
is not spelled out.
"""

import re

from bs4 import BeautifulSoup, Tag

from pipeline.documents.readers.web.tree import classes, is_alone, neighbour, rewrite

# What KaTeX, MathJax and MediaWiki put around all the forms of one formula.
_TYPESET = re.compile(
    r"katex(-display)?|mwe-math-element|mjx-container|MathJax(_(Display|SVG|SVG_Display|CHTML|MathML))?"
    r"|MJXc-display"
)
_TEX_ENCODING = re.compile(r"(application/)?(x-)?(la)?tex", re.IGNORECASE)
_SURELY_TEX = re.compile(r"^\$.+\$$|(?<![:\w])\\(?:[a-zA-Z]{2,}(?![\w.\\])|[(\[])|[\^_]\{|\\\w+\{")
_MATH_PICTURE = re.compile(
    r"(?<![a-z])(?:math|(?:la|mime|math)?tex|equation|formula|codecogs)(?![a-z])", re.IGNORECASE
)
_PROSE = re.compile(r"[^\W\d]{3}\s+[^\W\d]{3}|^[^\W\d]{4,}$|\.(?:png|gif|svg|jpe?g)$")
_WRAPPED = re.compile(r"\$+([^$]+)\$+|\\[(\[](.*)\\[)\]]|\{\\(?:display|text)style (.*)\}")
_TEX_COMMENT = re.compile(r"(?<!\\)%[ \t]*\n")
_FOR_SCREEN_READERS = re.compile("none|hidden|sr-only|assistive|a11y", re.IGNORECASE)
_UNREADABLE = "[formula]"

# Each MathML element's LaTeX, with a place for each of its children.
_LAYOUTS = {
    "mfrac": r"\frac{{{0}}}{{{1}}}",
    "mroot": r"\sqrt[{1}]{{{0}}}",
    "msup": "{0}^{{{1}}}",
    "msub": "{0}_{{{1}}}",
    "msubsup": "{0}_{{{1}}}^{{{2}}}",
    "mover": r"\overset{{{1}}}{{{0}}}",
    "munder": r"\underset{{{1}}}{{{0}}}",
    "munderover": "{0}_{{{1}}}^{{{2}}}",
}
_ACCENTS = {
    "hat": "^\u02c6\u0302",
    "overline": "\u00af\u203e\u2015\u0304\u0305_",
    "vec": "→\u20d7",
    "tilde": "~\u02dc\u0303",
    "dot": "\u02d9\u0307",
    "ddot": "\u00a8\u0308",
}
_ENCLOSURES = {"strike": "cancel", "box": "boxed", "radical": "sqrt", "top": "overline"}
_ALPHABETS = {"double-struck": "mathbb", "bold": "mathbf", "script": "mathcal"}
# Content MathML says what a formula means, as <apply><divide/>…</apply>.
_OPERATORS = {
    "plus": "+",
    "minus": "-",
    "times": r"\times ",
    "divide": "/",
    "power": "^",
    "eq": "=",
}
_UNSEEN = ("annotation", "annotation-xml", "mphantom", "none")
_TOKENS = ("mi", "mn", "mo", "ms", "mtext", "ci", "cn")
_ESCAPES = str.maketrans(
    {sign: f"\\{sign}" for sign in "{}%$#&_"}
    | {"\\": r"\backslash ", "\u2061": " ", "\u2062": "", "\u2063": "", "\u2064": ""}
)
_SCRIPTED = ("msup", "msub", "msubsup", "munderover")


def write_formulas(page: Tag) -> None:
    inside_formulas: set[int] = set()
    for tag in page.find_all():
        if id(tag) in inside_formulas:
            continue
        if "MathJax_Preview" in classes(tag) or _is_typeset(tag):
            inside_formulas.update(map(id, tag.find_all()))
            _write_typeset(tag)
        elif _name(tag) == "math":
            inside_formulas.update(map(id, tag.find_all()))
            _write_mathml(tag)
        elif _is_source(tag):
            _write(tag, _source(tag), is_display="mode=display" in str(tag["type"]))
        elif tag.name == "img" and _shows_formula(tag):
            _write(tag, str(tag["alt"]), is_display=False)


def _is_typeset(tag: Tag) -> bool:
    return any(map(_TYPESET.fullmatch, [tag.name, *classes(tag)]))


def _is_source(tag: Tag | None) -> bool:
    """Whether it is the script in which MathJax 2 keeps a formula."""
    return bool(tag and tag.name == "script" and str(tag.get("type")).startswith("math/"))


def _source(script: Tag) -> str:
    source = script.get_text().strip().removeprefix("% <![CDATA[").removesuffix("%]]>")
    return _parsed(source) if "mml" in str(script["type"]) else source


def _parsed(markup: str) -> str:
    return _latex(BeautifulSoup(f"<body>{markup}", "lxml"))


def _write_typeset(tag: Tag) -> None:
    following = neighbour(tag)
    is_preview = "MathJax_Preview" in classes(tag)
    if _is_source(following) or (is_preview and following and _is_typeset(following)):
        rewrite(tag, "span", "")
        return
    is_display = tag.get("display") == "true" or "display" in " ".join(classes(tag)).lower()
    if tex := _tex_within(tag):
        _write(tag, tex, is_display or bool(tag.find("math", display="block")))
    elif tag.name == "mjx-container" or tag.select_one(".vlist, svg, [style*=absolute], .mjx-char"):
        # The letters are drawn, or stacked in an order that would make other numbers of them.
        rewrite(tag, "span", _UNREADABLE)


def _tex_within(typeset: Tag) -> str:
    if math := typeset.find("math"):
        return _tex(math)
    for tag in [typeset, *typeset.find_all()]:
        if tag.has_attr("data-mathml"):
            return _parsed(str(tag["data-mathml"]))
        if tex := tag.get("data-latex") or tag.get("alt"):
            return str(tex)
    return ""


def _write_mathml(math: Tag) -> None:
    """Where a picture beside it shows the same formula, that is the one that a reader sees."""
    wrapper = math
    while wrapper.parent and wrapper.parent.name in ("span", "div") and is_alone(wrapper):
        wrapper = wrapper.parent
    tex = _tex(math)
    is_display = math.get("display") == "block"
    for twin in neighbour(wrapper), neighbour(wrapper, backwards=True):
        if twin and _is_twin(twin, wrapper, tex):
            rewrite(wrapper, "span", "")
            _write(twin, tex, is_display)
            return
    _write(math, tex, is_display)


def _is_twin(tag: Tag, wrapper: Tag, tex: str) -> bool:
    if tag.name == "img" and _bare(str(tag.get("alt"))) == _bare(tex):
        return True
    is_picture = tag.name in ("img", "svg") or tag.get("aria-hidden") == "true"
    return is_picture and bool(_FOR_SCREEN_READERS.search(str(wrapper.attrs)))


def _tex(math: Tag) -> str:
    for annotation in math.find_all(encoding=_TEX_ENCODING):
        if annotation.get_text().strip():
            return annotation.get_text()
    described = str(math.get("alttext", ""))
    # Some publishers put the spoken words there, or "No alternative text available".
    if described and (_SURELY_TEX.search(described) or not _PROSE.search(described)):
        return described
    return _latex(math) if math.find() else math.get_text()


def _shows_formula(picture: Tag) -> bool:
    description = str(picture.get("alt", "")).strip()
    if _SURELY_TEX.search(description):
        return True
    names = [str(picture.get("src"))[:200], *classes(picture), *classes(picture.parent)]
    is_marked = _MATH_PICTURE.search(" ".join(names))
    return bool(description and is_marked and not _PROSE.search(description))


def _bare(tex: str) -> str:
    tex = " ".join(_TEX_COMMENT.sub("", tex).split())
    if wrapped := _WRAPPED.fullmatch(tex):
        return "".join(wrapped.groups("")).strip()
    return tex


def _write(tag: Tag, tex: str, is_display: bool) -> None:
    sign = "$$" if is_display else "$"
    tex = _bare(tex).removesuffix("\\")  # of a last space, which would escape the sign
    rewrite(tag, "div" if is_display else "span", f"{sign}{tex}{sign}" if tex else "")


def _name(element: Tag) -> str:
    """Its name without a prefix, since Word and journals write <mml:math>."""
    return element.name.rpartition(":")[2]


def _latex(element: Tag) -> str:
    name = _name(element)
    children = [child for child in element.children if isinstance(child, Tag)]
    if name in _UNSEEN:
        return ""
    if name == "mspace":
        return r"\ "
    if name in _TOKENS or (not children and element.get_text().strip()):
        return _token(element)
    if name in ("semantics", "maction"):
        return _latex(children[0]) if children else ""
    parts = [_latex(child) for child in children]
    if name in _LAYOUTS:
        return _laid_out(element, children, parts)
    if name == "msqrt":
        return rf"\sqrt{{{_row(parts)}}}"
    if name == "menclose":
        notation = str(element.get("notation"))
        commands = [command for word, command in _ENCLOSURES.items() if word in notation]
        return rf"\{commands[0]}{{{_row(parts)}}}" if commands else _row(parts)
    if name == "mfenced":
        separator = str(element.get("separators", ",")).strip()[:1]
        opening = str(element.get("open", "(")).translate(_ESCAPES)
        closing = str(element.get("close", ")")).translate(_ESCAPES)
        return opening + (separator.join(parts) if separator else _row(parts)) + closing
    if name == "mtable":
        return r"\begin{matrix} " + r" \\ ".join(parts) + r" \end{matrix}"
    if name in ("mtr", "mlabeledtr"):
        return " & ".join(parts)
    if name == "mmultiscripts" and parts:
        names = [*map(_name, children), "mprescripts"]
        before = names.index("mprescripts")
        return _scripts(parts[before + 1 :]) + parts[0] + _scripts(parts[1:before])
    if name == "apply" and parts:
        return _applied(children, parts)
    return _row(parts)


def _token(element: Tag) -> str:
    text = re.sub(r"\s+", " ", element.get_text(" ")).translate(_ESCAPES)
    if _name(element) in ("mtext", "ms"):
        return rf"\text{{{text}}}" if text.strip() else r"\ "
    if alphabet := _ALPHABETS.get(str(element.get("mathvariant"))):
        return rf"\{alphabet}{{{text.strip()}}}"
    if len(text.strip()) > 1 and text.strip().isalpha():  # a name, such as sin
        return rf"\operatorname{{{text.strip()}}}"
    return text if text.endswith("\\backslash ") else text.strip()


def _row(parts: list[str]) -> str:
    """Joins them so that two numbers do not become one."""
    row = [""]
    for part in filter(None, parts):
        if row[-1][-1:].isdigit() and part[0].isdigit():
            row.append(r"\,")
        row.append(part)
    return "".join(row)


def _laid_out(element: Tag, children: list[Tag], parts: list[str]) -> str:
    name = _name(element)
    first, second, third, *_ = [*parts, "", "", ""]
    if name == "mfrac" and re.fullmatch(r"0[.0]*[a-z]*", str(element.get("linethickness"))):
        return rf"{{{first} \atop {second}}}"
    if name == "mover" and len(children) == 2:
        for command, marks in _ACCENTS.items():
            if children[1].get_text().strip() in set(marks):
                return rf"\{command}{{{first}}}"
    if name in _SCRIPTED and children and _name(children[0]) not in _TOKENS:
        first = f"{{{first}}}"
    return _LAYOUTS[name].format(first, second, third)


def _scripts(parts: list[str]) -> str:
    """They come in pairs, of a lowered one and a raised one."""
    pairs = zip(parts[::2], parts[1::2], strict=False)
    return "".join(f"{{}}_{{{low}}}^{{{high}}}" for low, high in pairs).replace("_{}", "")


def _applied(children: list[Tag], parts: list[str]) -> str:
    function = _name(children[0])
    if function not in _OPERATORS:
        return rf"\operatorname{{{parts[0] or function}}}({', '.join(parts[1:])})"
    operands = [
        f"({part})" if _name(child) == "apply" else part
        for child, part in zip(children[1:], parts[1:], strict=True)
    ]
    if function == "power":
        operands[1:] = [f"{{{part}}}" for part in parts[2:]]
    if len(operands) == 1:
        return _OPERATORS[function] + operands[0]
    return _OPERATORS[function].join(operands)
