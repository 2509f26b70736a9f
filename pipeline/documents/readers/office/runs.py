"""Office keeps text as runs, each in one format. This writes the formats that carry meaning."""

import re
from collections.abc import Iterable
from itertools import groupby
from typing import NamedTuple

from pipeline.documents import notation

SHIFTS = {"superscript": 1, "subscript": -1}

_SOFT_HYPHEN_IN_A_RANGE = re.compile(r"\xad(?<=\d\xad)(?=\d)")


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
    return without_soft_hyphens("".join(_written(stretch, is_alone) for stretch in stretches))


def shifted(text: str, shift: int, is_alone: bool) -> str:
    """`is_alone` says that the paragraph has no other text. A whole phrase is then small print."""
    if not shift or (is_alone and len(text.split()) > 1):
        return text
    return notation.raised(text) if shift > 0 else notation.lowered(text)


def without_soft_hyphens(text: str) -> str:
    """No number is hyphenated, so one that stands between digits is meant to be seen."""
    return _SOFT_HYPHEN_IN_A_RANGE.sub("-", text).replace("\xad", "")


def check_box(is_checked: bool) -> str:
    """These are the characters that Word's own check boxes are made of."""
    return "☒" if is_checked else "☐"


def _written(stretch: Run, is_alone: bool) -> str:
    text = shifted(stretch.text, stretch.shift, is_alone)
    core = text.strip()
    if stretch.is_struck and core:
        return text.replace(core, f"~~{core}~~")
    return text
