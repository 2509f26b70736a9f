"""The failures of a disk, as messages."""

from __future__ import annotations

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pipeline.feedback.errors import RunError
from pipeline.store import database
from pipeline.store.store import CHECKPOINT, reading


@contextmanager
def explained(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, sqlite3.Error) as error:
        raise RunError(explain(error, folder)) from error


def find_damage(path: Path) -> sqlite3.DatabaseError | None:
    try:
        with reading(path.parent, path.name):
            return None
    except sqlite3.DatabaseError as error:
        if not database.is_damage(error):
            raise
        return error


def explain(error: OSError | sqlite3.Error, folder: Path) -> str:
    if database.is_damage(error):
        return f"{folder / CHECKPOINT} is damaged. `pipeline run` keeps what can be read from it."
    cause = getattr(error, "strerror", None) or str(error)
    if "I/O error" in cause:
        cause += " (is the disk full, or on a network?)"
    return (
        f"Cannot use {getattr(error, 'filename', None) or folder}: {cause}. "
        "Finished rows are safe: put that right and run the same command again."
    )
