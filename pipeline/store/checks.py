"""What can be checked of a file that has no digest. Each check raises `Damaged`."""

from __future__ import annotations

import os
import sqlite3
from pathlib import Path

from pipeline.store import copies, database, wal
from pipeline.store.answers import is_sealed
from pipeline.store.database import Damaged


def check_answers(db: sqlite3.Connection) -> None:
    """Reads the whole file. After this every answer is whole, and is found by its key."""
    _check_trees(db, "integrity_check(1)")
    for key, record in db.execute("SELECT key, record FROM answers"):
        if not is_sealed(key, record):
            raise Damaged("an answer fails its checksum")
    check_pins(db)


def check_pins(db: sqlite3.Connection) -> None:
    _check_trees(db, "integrity_check(models)")
    if not all(map(copies.is_plausible, copies.originals(db))):
        raise Damaged("a pin cannot be read")
    if database.format_of(db) >= 3:
        _check_trees(db, "integrity_check(copies)")
        copies.check(db)


def check_log(path: Path) -> None:
    """No process may be writing."""
    with wal.log_of(path) as log:
        if log.drops_commits():
            raise Damaged("its write-ahead log fails a checksum")


def check_writable(db: sqlite3.Connection, path: Path) -> None:
    """One byte of the header can tell SQLite that the file is only to be read."""
    try:
        db.execute("DELETE FROM models WHERE false")
        db.commit()
    except sqlite3.OperationalError as error:
        files = path.parent.glob(f"{path.name}*")
        is_permitted = all(os.access(file, os.W_OK) for file in files)
        if error.sqlite_errorcode == sqlite3.SQLITE_READONLY and is_permitted:
            raise Damaged("its header forbids writing") from error
        raise


def _check_trees(db: sqlite3.Connection, pragma: str) -> None:
    (verdict,) = db.execute(f"PRAGMA {pragma}").fetchone()
    if verdict != "ok":
        raise Damaged(verdict.splitlines()[-1])
