"""Office keeps text as runs, each in one format. This writes the formats that carry meaning."""

import re
from collections.abc import Iterable
from itertools import groupby
from typing import NamedTuple

from pipeline.documents import notation

SHIFTS = {"superscript": 1, "subscript": -1}

UNKNOWN_SYMBOL = "a symbol is from a font that is not known, and is kept as its private-use code"

_SYMBOL_CODE = re.compile("[\uf021-\uf0ff]")
_SOFT_HYPHEN_IN_A_RANGE = re.compile(r"\xad(?<=\d\xad)(?=\d)")
_WORDS = re.compile(r"[^\W\d]{3}|\S\s+\S")


class Run(NamedTuple):
    text: str
    shift: int = 0  # 1 for raised text, and -1 for lowered text
    is_struck: bool = False


def joined(runs: Iterable[Run]) -> str:
    """Neighbours of one format are written as one, since editing splits runs anywhere."""
    stretches = [
        Run("".join(run.text for run in alike), *look)
        for look, alike in groupby((run for run in runs if run.text), key=lambda run: run[1:])
    ]
    is_alone = sum(not stretch.text.isspace() for stretch in stretches) == 1
    text = "".join(_written(stretch, is_alone) for stretch in stretches)
    return with_range_hyphens(text).replace("\xad", "")


def shifted(text: str, shift: int, may_be_layout: bool) -> str:
    """People shift whole paragraphs for small print. With `may_be_layout`, words stay level."""
    if not shift or (may_be_layout and _WORDS.search(text)):
        return text
    return notation.raised(text) if shift > 0 else notation.lowered(text)


def with_range_hyphens(text: str) -> str:
    """No number is hyphenated, so a soft hyphen between digits is meant to be seen."""
    return _SOFT_HYPHEN_IN_A_RANGE.sub("-", text)


def has_unknown_symbol(text: str) -> bool:
    """Those of the known fonts have been replaced by what they draw."""
    return bool(_SYMBOL_CODE.search(text))


def check_box(is_checked: bool) -> str:
    """These are the characters that Word's own check boxes are made of."""
    return "☒" if is_checked else "☐"


def _written(stretch: Run, is_alone: bool) -> str:
    text = shifted(stretch.text, stretch.shift, is_alone)
    core = text.strip()
    if stretch.is_struck and core:
        return text.replace(core, f"~~{core}~~")
    return text
