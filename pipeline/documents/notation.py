"""How every reader writes raised text, lowered text and the letters of symbol fonts.

Plain text has no baseline, so 10 with a raised 6 would read as 106. It is written 10⁶ where Unicode
has such characters, and otherwise as TeX does: x^{n}, V_{max}.

A symbol font draws its own pictures in the places of letters, so 5 μg would read as 5 mg.
"""

# ruff: noqa: RUF001 (the tables hold Greek letters that look like Latin ones)

import re
import unicodedata
from functools import cache

_LEVEL = "0123456789+-\u2212\u2013=()"
_RAISED = str.maketrans(_LEVEL, "⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻⁻⁻⁼⁽⁾")
_LOWERED = str.maketrans(_LEVEL, "₀₁₂₃₄₅₆₇₈₉₊₋₋₋₌₍₎")
_SLASH_AND_LOWERED = re.compile("[/⁄][₀-₉]")
_FRACTION = re.compile(r"(\d|\b)([⁰¹²³⁴-⁹]{1,6})[/⁄]([₀-₉]+)")
# These mean the same on the baseline: the ends of ordinals, and marks that are no part of a number.
_SAME_WHEN_RAISED = re.compile(
    r"st|nd|rd|th|ST|ND|RD|TH|er|[èe]?re|[èe]me"
    r"|\[[^][]*\]|(?:\([a-h]\)[, ]*)+"  # later letters are indexes, as in x^{(i)}
    r"|TM|[*\u2217†‡§¶®©™°ºª\u2032\u2033\u2019',/]+"
)


# Each font's characters, as runs that start at the given codes. Of the fonts of pictures, these are
# the marks that carry meaning, each as the commonest character that looks like it.
_SYMBOL_FONTS = {
    "symbol": {
        0x21: "!∀#∃%&∋()*+,−./0123456789:;<=>?",
        0x40: "≅ΑΒΧΔΕΦΓΗΙϑΚΛΜΝΟΠΘΡΣΤΥςΩΞΨΖ[∴]⊥_",
        0x60: "‾αβχδεφγηιϕκλμνοπθρστυϖωξψζ{|}~",
        0xA0: "€ϒ′≤⁄∞ƒ♣♦♥♠↔←↑→↓°±″≥×∝∂•÷≠≡≈…⏐⎯↵",
        0xC0: "ℵℑℜ℘⊗⊕∅∩∪⊃⊇⊄⊂⊆∈∉∠∇®©™∏√⋅¬∧∨⇔⇐⇑⇒⇓",
        0xE0: "◊⟨®©™∑⎛⎜⎝⎡⎢⎣⎧⎨⎩⎪",
        0xF1: "⟩∫⌠⎮⌡⎞⎟⎠⎤⎥⎦⎫⎬⎭",
    },
    "wingdings": {
        0x28: "☎✆✉✉",
        0x43: "👍👎☜☞☝☟✋☺😐☹💣☠",
        0x6C: "●❍■☐☐☐☐◆◆◆❖◆☒",
        0x80: "⓪①②③④⑤⑥⑦⑧⑨⑩⓿❶❷❸❹❺❻❼❽❾❿",
        0xA1: "○○○◉◎○▪☐▲✦★",
        0xD7: "⮘➢⮙⮛←→↑↓←→↑↓↖↗↙↘←→↑↓↖↗↙↘⇦⇨⇧⇩⬄⇳⬁⬀⬃⬂",
        0xFB: "✗✓☒☑",
    },
    "wingdings2": {
        0x4F: "✗✓☒☑☒☒⊗⊗",
        0x69: "⓪①②③④⑤⑥⑦⑧⑨⑩⓿❶❷❸❹❺❻❼❽❾❿",
        0x98: "●○○○◉◉",
        0xA2: "■☐☐☐",
        0xCD: "✗✗✗✗✗✗✗",
        0xEA: "★",
    },
    "wingdings3": {
        0x21: "←→↑↓↖↗↙↘",
        0x31: "↔↕",
        0x66: "←→↑↓↖↗↙↘↔↕▲▼△▽◀▶◁▷",
        0x7C: "◀▶",
        0x81: "▲▼◀▶",
        0x85: "←→↑↓" * 8,
        0xD1: "←→↑↓↖↗↙↘" * 3,
    },
    "webdings": {0x33: "◀▶▲▼", 0x61: "✓", 0x63: "☐", 0x67: "■", 0x6E: "●", 0x72: "✗"},
    "zapfdingbats": {
        0x21: "✁✂✃✄☎✆✇✈✉☛☞✌✍✎✏✐✑✒✓✔✕✖✗✘",
        0x48: "★",
        0x6C: "●❍■☐☐☐☐▲▼◆❖",
        0xA8: "♣♦♥♠①②③④⑤⑥⑦⑧⑨⑩❶❷❸❹❺❻❼❽❾❿➀➁➂➃➄➅➆➇➈➉➊➋➌➍➎➏➐➑➒➓➔→↔↕➘➙➚➛➜➝➞➟➠➡➢➣➤",
    },
}
_ORNAMENT = "•"  # stands for any other picture
_PRIVATE_USE = 0xF000  # Windows gives a symbol font's characters at this offset too
# A PDF calls a font ABCDEF+SymbolMT or Wingdings-Regular.
_FONT_NAME = re.compile(rf"(?:\w+\+)?(?:itc)?({'|'.join(_SYMBOL_FONTS)})(?:mt|itc|std)?(?:[-,].*)?")


def raised(text: str) -> str:
    if _SAME_WHEN_RAISED.fullmatch(text.strip()):
        return text
    return _shifted(text, _RAISED, "^")


def lowered(text: str) -> str:
    return _shifted(text, _LOWERED, "_")


def with_level_fractions(text: str) -> str:
    """Raised digits over lowered ones are a fraction. A space keeps 1 3/8 from reading as 13/8."""

    def level(found: re.Match[str]) -> str:
        whole = found[1] and found[1] + " "
        return whole + unicodedata.normalize("NFKC", f"{found[2]}/{found[3]}")

    return _FRACTION.sub(level, text) if _SLASH_AND_LOWERED.search(text) else text


def _shifted(text: str, characters: dict[int, int], sign: str) -> str:
    """The spaces around the text stay outside the notation."""
    core = text.strip()
    if not core:
        return text
    if all(ord(character) in characters for character in core):
        return text.translate(characters)
    return text.replace(core, f"{sign}{{{core}}}")


def in_symbol_font(font: str, text: str) -> str:
    """Gives what a reader sees where `text` is set in `font`. Other fonts change nothing."""
    characters = _characters(font)
    return text.translate(characters) if characters else text


def is_symbol_font(font: str) -> bool:
    return bool(_characters(font))


@cache
def _characters(font: str) -> dict[int, str]:
    name = _FONT_NAME.fullmatch(font.lower().replace(" ", ""))
    if not name:
        return {}
    by_code = dict.fromkeys(range(0x21, 0x100), _ORNAMENT) | {0x20: " "}
    for first, run in _SYMBOL_FONTS[name[1]].items():
        by_code.update(enumerate(run, first))
    characters = {_PRIVATE_USE + code: seen for code, seen in by_code.items()}
    for code, seen in by_code.items():
        typed = bytes([code]).decode("cp1252", "ignore") or chr(code)
        if not typed.isspace():
            characters[ord(typed)] = seen
    return characters
