"""Takes a checkpoint from one run folder to another."""

from __future__ import annotations

import errno
import shutil
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

from pipeline.store import database
from pipeline.store.store import CHECKPOINT
from pipeline.system.atomic import copy_file, link_or_copy, sync

LEFT_BEHIND = "moved"  # a folder in the run folder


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
    for suffix in database.COMPANIONS:  # a stale log would be replayed into the file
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
        database.connect_to_read(path).close()  # which refuses a newer release's
        with closing(database.connect_to_write(path)) as db:
            db.execute("PRAGMA wal_checkpoint(PASSIVE)")
