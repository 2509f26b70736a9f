"""The Markdown that the readers share."""

import re
from collections.abc import Iterable

from pipeline.documents import notation

_RULE = r"\|(?: *:?-{3,}:? *\|)+"
_TIDYING = [
    (re.compile(pattern, re.MULTILINE), replacement)
    for pattern, replacement in (
        (r"[\x00-\x08\x0b-\x1f\xad\ufeff]", ""),  # control characters and soft hyphens
        (r"(?<![ \t])[ \t]+$", ""),
        (r"^#+$|^```\w*\n+```$", ""),  # a heading or a code block that held only a picture
        # A table that marks no row as its header nearly always starts with one.
        (rf"(?<!\|\n)^\|(?: *\|)+\n({_RULE})\n(\|.*)$", r"\2\n\1"),
        (r"\n{3,}", "\n\n"),
    )
]


def tidy(text: str) -> str:
    for pattern, replacement in _TIDYING:
        text = pattern.sub(replacement, text)
    return notation.with_level_fractions(text.strip())


def table(rows: Iterable[Iterable[str]]) -> str:
    cells = [[" ".join(cell.split()).replace("|", r"\|") for cell in row] for row in rows]
    cells[1:1] = [["---"] * len(header) for header in cells[:1]]
    return "\n".join(f"| {' | '.join(row)} |" for row in cells)
