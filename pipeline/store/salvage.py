"""Sets a damaged checkpoint aside, and carries what can be read into a new one."""

from __future__ import annotations

import mmap
import re
import sqlite3
import sys
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import chain
from pathlib import Path

from pipeline.store.answers import is_sealed
from pipeline.store.database import COMPANIONS, connect_to_write, connect_unchecked, create
from pipeline.system.atomic import replace_file

# SQLite lays a row's columns end to end: here a key, then the sealed record.
_RECORD = re.compile(rb"([0-9a-f]{32})([0-9a-f]{8}\{[^\x00-\x1f]*\}\n)")


def salvage(path: Path) -> tuple[Path, int]:
    """Where the damaged file now is, and how many answers were saved from it."""
    rescue = path.with_name(f"{path.stem}.rescue")
    create(rescue)
    # The new file is whole before the old one moves, so a full disk here loses nothing.
    with closing(connect_to_write(rescue)) as db:
        records = chain(_scan(path), _scan(Path(f"{path}-wal")), _read(path, "answers"))
        whole = (record for record in records if len(record) == 2 and is_sealed(*record))
        db.executemany("INSERT OR REPLACE INTO answers VALUES (?, ?)", whole)
        models = (row for row in _read(path, "models") if len(row) == 3 and row[2])
        db.executemany("INSERT OR REPLACE INTO models VALUES (?, ?, ?)", models)
        db.commit()
        (count,) = db.execute("SELECT count(*) FROM answers").fetchone()
    aside = _free_name(path)
    for suffix in (*COMPANIONS, ""):
        with suppress(FileNotFoundError):
            Path(f"{path}{suffix}").rename(f"{aside}{suffix}")
    replace_file(rescue, path)
    return aside, count


def _free_name(path: Path) -> Path:
    aside = path.with_name(f"{path.stem}.damaged-{time.strftime('%Y%m%d-%H%M%S')}{path.suffix}")
    while aside.exists():
        aside = aside.with_stem(f"{aside.stem}+")
    return aside


def _read(path: Path, table: str) -> Iterator[tuple[object, ...]]:
    """The rows that SQLite can still reach, stepping over each page that it cannot."""
    with closing(connect_unchecked(path)) as db:
        if sys.version_info >= (3, 12):  # Apple turns this on, which disables the pragma below
            db.setconfig(sqlite3.SQLITE_DBCONFIG_DEFENSIVE, False)
        db.text_factory = lambda data: data.decode(errors="replace")
        start = misses = 0
        while start < 2**40:
            try:
                db.execute("PRAGMA writable_schema = ON")  # lets a truncated file be opened
                query = f"SELECT rowid, * FROM {table} WHERE rowid >= ?"
                for rowid, *row in db.execute(query, (start,)):
                    start, misses = max(start, rowid + 1), 0
                    yield tuple(row)
                return
            except (sqlite3.DatabaseError, UnicodeDecodeError, MemoryError):
                start, misses = start + 1 + int(1.1**misses) // 10, misses + 1


def _scan(path: Path) -> Iterator[tuple[str, str]]:
    """Records in the raw bytes. This needs no header and no tree, but misses any that is longer
    than a page."""
    if not path.exists() or not path.stat().st_size:
        return
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        start = 0
        while found := _RECORD.search(data, start):
            key, record, start = found[1], found[2], found.end()
            yield key.decode(), record.decode(errors="replace")
