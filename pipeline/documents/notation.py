"""How every reader writes raised text, lowered text and the letters of symbol fonts.

Plain text has no baseline, so 10 with a raised 6 would read as 106. It is written 10⁶ where Unicode
has such characters, and otherwise as TeX does: x^{n}, V_{max}.
"""

import re

_LEVEL = "0123456789+-\u2212\u2013=()"
_RAISED = str.maketrans(_LEVEL, "⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻⁻⁻⁼⁽⁾")
_LOWERED = str.maketrans(_LEVEL, "₀₁₂₃₄₅₆₇₈₉₊₋₋₋₌₍₎")
# These mean the same on the baseline: the ends of ordinals, and marks that are no part of a number.
_SAME_WHEN_RAISED = re.compile(r"st|nd|rd|th|\[[^][]*\]|[*\u2217†‡§¶®©™°\u2032\u2033\u2019',]+")


def raised(text: str) -> str:
    if _SAME_WHEN_RAISED.fullmatch(text.strip()):
        return text
    return _shifted(text, _RAISED, "^")


def lowered(text: str) -> str:
    return _shifted(text, _LOWERED, "_")


def _shifted(text: str, characters: dict[int, int], sign: str) -> str:
    """The spaces around the text stay outside the notation."""
    core = text.strip()
    if not core:
        return text
    if all(ord(character) in characters for character in core):
        return text.translate(characters)
    return text.replace(core, f"{sign}{{{core}}}")
