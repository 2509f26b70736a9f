"""Notices that an open checkpoint was deleted, moved or replaced, and saves it.

SQLite would go on writing to the open file, though no later run could find it.
"""

from __future__ import annotations

import os
import sqlite3
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from pipeline.feedback.errors import RunError
from pipeline.store.database import COMPANIONS
from pipeline.system.atomic import replace_file
from pipeline.system.permissions import make_private

_GONE = "was deleted, moved or replaced during the run."


class _NotRestored(RunError):
    """The next run will not find the answers."""


@contextmanager
def watched(db: sqlite3.Connection, path: Path) -> Iterator[Callable[[], None]]:
    """Yields a function to call after each commit, which raises `RunError` if the file is gone.

    However the block ends, a file that is gone is then saved, and the error says where.
    """
    db.execute("PRAGMA user_version").fetchall()  # which opens the log
    files = [path, Path(f"{path}-wal")]
    inodes = [_inode(file) for file in files]

    def is_gone() -> bool:
        return [_inode(file) for file in files] != inodes

    def check() -> None:
        if is_gone():
            raise RunError(f"{path} {_GONE}")

    try:
        yield check
    except _NotRestored:  # of an inner checkpoint, and no better news may take its place
        raise
    except BaseException:
        if is_gone():
            raise _rescue(db, path, inodes[0]) from None
        raise
    if is_gone():
        raise _rescue(db, path, inodes[0])


def _rescue(db: sqlite3.Connection, path: Path, inode: tuple[int, int] | None) -> RunError:
    cause = f"{path} {_GONE}"
    try:
        saved = _save(db, path, inode)
    except (OSError, sqlite3.Error) as error:
        return _NotRestored(
            f"{cause} Its answers could not be saved ({getattr(error, 'strerror', error)}), "
            "so they are lost, unless you can put the folder back."
        )
    if saved != path:
        return _NotRestored(
            f"{cause} Another is in its place, so this run's answers were saved as {saved}. "
            f"To go on from them, rename that to {path.name} while nothing is running."
        )
    return RunError(f"{cause} Its answers were saved there again: run the same command to go on.")


def _save(db: sqlite3.Connection, path: Path, inode: tuple[int, int] | None) -> Path:
    """Copy what is committed to `path`, or beside it if another file has taken that name."""
    db.rollback()
    make_private(path.parent)
    descriptor, name = tempfile.mkstemp(path.suffix, f"{path.stem}.rescued-", path.parent)
    os.close(descriptor)
    copy = Path(name)
    try:
        with closing(sqlite3.connect(copy)) as target:
            db.backup(target)
    except sqlite3.Error:
        copy.unlink(missing_ok=True)
        raise
    if _inode(path) not in (None, inode):
        return copy
    for suffix in COMPANIONS:
        Path(f"{path}{suffix}").unlink(missing_ok=True)
    replace_file(copy, path)
    return path


def _inode(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino
