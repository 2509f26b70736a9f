"""A checkpoint that leaves its place: moved to another run folder, or taken from under a run."""

from __future__ import annotations

import errno
import os
import shutil
import sqlite3
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from pipeline.feedback.errors import RunError
from pipeline.store.database import CHECKPOINT, COMPANIONS, connect_to_read, connect_to_write
from pipeline.system.atomic import copy_file, link_or_copy, replace_file, sync
from pipeline.system.permissions import make_private

LEFT_BEHIND = "moved"  # a folder in the run folder

_GONE = "was deleted, moved or replaced during the run."


def move_checkpoint(source: Path, folder: Path) -> None:
    """The caller holds both locks. A kill at any point leaves a whole checkpoint in one of them.

    The file is also left in `source / LEFT_BEHIND`, since the new folder may be a trial that the
    user deletes. On one disk that is a second name, which takes no room and stays up to date.
    """
    old = source / CHECKPOINT
    _empty_log(old)
    spare = source / LEFT_BEHIND / CHECKPOINT
    shutil.rmtree(spare.parent, ignore_errors=True)
    spare.parent.mkdir()

    # Links share their locks, so a reader that has the files open is not disturbed.
    for suffix in COMPANIONS:  # a stale log would be replayed into the file
        (folder / f"{CHECKPOINT}{suffix}").unlink(missing_ok=True)
    companions = [file for file in source.glob("*.sqlite*") if file != old]
    for file in companions:
        (folder / file.name).unlink(missing_ok=True)
        link_or_copy(file, folder / file.name)
    sync(folder)

    link_or_copy(old, spare)
    try:
        old.rename(folder / CHECKPOINT)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        copy_file(old, folder / CHECKPOINT)
        old.unlink()
    sync(folder)
    for file in companions:
        file.unlink(missing_ok=True)
    shutil.rmtree(folder / LEFT_BEHIND, ignore_errors=True)  # from when it last left there


def _empty_log(path: Path) -> None:
    """Write what a killed run left in the log into the file, so that the file alone has it all."""
    with suppress(sqlite3.DatabaseError):  # a damaged one moves as it is, and the run salvages it
        connect_to_read(path).close()  # which refuses a newer release's
        with closing(connect_to_write(path)) as db:
            db.execute("PRAGMA wal_checkpoint(PASSIVE)")


class _NotRestored(RunError):
    """The next run will not find the answers."""


@contextmanager
def watched(db: sqlite3.Connection, path: Path) -> Iterator[Callable[[], None]]:
    """Yields a function to call after each commit, which raises `RunError` if the file is gone.

    SQLite would go on writing to a file that was deleted, though no later run could find it.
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
