"""Writing to a terminal that may be gone, with text that may hold anything."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import click

from pipeline.feedback.wording import printable


def say(text: str = "", *, color: str | None = None, bold: bool = False, out: bool = False) -> None:
    """Write a line to stderr, or with `out` to stdout. A closed pipe is no reason to stop."""
    stream = sys.stdout if out else sys.stderr
    if stream is None:
        return
    encoding = stream.encoding or "utf-8"
    text = printable(text).encode(encoding, "backslashreplace").decode(encoding)
    if (color or bold) and not os.environ.get("NO_COLOR"):
        text = click.style(text, fg=color, bold=bold or None)
    try:
        click.echo(text, stream)
    except OSError:
        silence(stream.fileno())


def silence(descriptor: int) -> None:
    """Send what is still to be written nowhere, so that the flush at exit cannot fail."""
    with suppress(OSError), Path(os.devnull).open("w") as nowhere:
        os.dup2(nowhere.fileno(), descriptor)


def one_line(text: str, length: int) -> str:
    """A row's text, which must not pass for lines of ours."""
    text = text.replace("\n", "\\n").replace("\t", "\\t")
    return text if len(text) <= length else f"{text[: length // 2]} [...] {text[-length // 2 :]}"


def table(rows: list[list[str]]) -> Iterator[str]:
    """Names in the first column, and figures in the rest."""
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    for name, *cells in rows:
        yield "  ".join([name.ljust(first), *map(str.rjust, cells, widths)])


def near(path: str | Path) -> str:
    """A path as short as it can be from here."""
    with suppress(ValueError, OSError):
        return str(Path(path).relative_to(Path.cwd()))
    return str(path)
