"""Writing to a terminal that may be gone, with text that may hold anything."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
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


def near(path: str | Path) -> str:
    """A path as short as it can be from here."""
    with suppress(ValueError, OSError):
        return str(Path(path).relative_to(Path.cwd()))
    return str(path)


def print_json(value: object) -> None:
    say(json.dumps(value), out=True)


@contextmanager
def stdout_reserved() -> Iterator[None]:
    """Send whatever a library or a model's own code prints to stderr."""
    saved = None
    with suppress(OSError):
        saved = os.dup(1)
        os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        if saved is not None:
            os.dup2(saved, 1)
            os.close(saved)
