"""The checkpoint that many processes write to at once, while each job has an index of its own.

It has no digest, since no one process sees every commit, and it may be far larger than a call's
share of it. So each answer is checked as it is read, and a second index bears out each miss.
"""

from __future__ import annotations

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from pipeline.records import keys
from pipeline.store import checks, copies, database
from pipeline.store.answers import Answers, StoredRecord, is_sealed
from pipeline.store.salvage import Salvaged, salvage
from pipeline.system.permissions import make_private

_LOG_FRAMES = 4096  # few, since each call reads them
_INDEXES_AGREE = """SELECT
    (SELECT rowid FROM answers INDEXED BY sqlite_autoindex_answers_1 WHERE key = :key)
    IS (SELECT rowid FROM answers INDEXED BY second_index WHERE key = :key)"""


class SharedAnswers(Answers):
    def __init__(
        self, db: sqlite3.Connection, author: str, job: str, steps: dict[str, str]
    ) -> None:
        """Format 2 counted redos under `job`, a hash of the job, and for jobs yet to come under
        `steps`, which has a hash of each step by its label."""
        super().__init__(db, writable=True)
        self.author = author
        self._job = keys.digest(["redone", job])
        self._steps = {label: keys.digest(["redone", step]) for label, step in steps.items()}

    def get_either(self, one: str, other: str) -> dict[str, StoredRecord]:
        found = super().get_either(one, other)
        for key in {one, other} - {"", *found}:
            check_miss(self._db, key)
        return found

    def has_any(self, *wanted: str) -> bool:
        return any(self.get(key) is not None for key in wanted)

    def redos_of_format_2(self) -> tuple[dict[str, int], bool]:
        own = self.get(self._job)
        if own is not None:
            return own, True
        found = {label: self.get(key) for label, key in self._steps.items()}
        return {label: record["count"] for label, record in found.items() if record}, False

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        if self._db.in_transaction:
            yield
            return
        self._db.execute("BEGIN IMMEDIATE")
        with self._db:
            yield


@contextmanager
def connect(path: Path) -> Iterator[sqlite3.Connection]:
    """To a checkpoint that is made if need be. Each statement commits, so none holds it long."""
    with _lock(path):
        if not path.exists():
            database.create(path)
        db = _open(path)
        identity = path.stat().st_ino
    with closing(db):
        (last_before,) = db.execute("SELECT coalesce(max(rowid), 0) FROM answers").fetchone()
        try:
            yield db
        finally:
            with suppress(OSError, sqlite3.Error):
                if not path.exists():  # the cache was cleared during the call
                    make_private(path.parent)
                    _hand_over(db, last_before, path)
                elif path.stat().st_ino != identity:
                    _hand_over(db, last_before, path)


def check_miss(db: sqlite3.Connection, key: str) -> None:
    """A damaged index would have a stored answer generated again, and nobody told."""
    if db.execute(_INDEXES_AGREE, {"key": key}).fetchall() != [(1,)]:
        raise database.Damaged("the index of its answers has lost a key")


def salvage_if_damaged(path: Path) -> list[Salvaged]:
    """The damage may have been in another file, or another process may have seen to it."""
    with _lock(path):
        try:
            if path.exists():
                _open(path, thoroughly=True).close()
        except sqlite3.DatabaseError as error:
            if not database.is_damage(error):
                raise
            return [salvage(path)]
    return []


def _lock(path: Path) -> FileLock:
    return FileLock(path.with_suffix(".lock"))


def _open(path: Path, thoroughly: bool = False) -> sqlite3.Connection:
    # While a reader is open, closing the writer leaves a damaged log for salvage.
    with closing(database.connect_to_read(path)) as reader:
        if reader.execute("PRAGMA journal_mode").fetchall() != [("wal",)]:
            raise database.Damaged("its header names no write-ahead log")
        db = database.connect_to_write(path)
        try:
            checks.check_writable(db, path)
            with db:
                db.execute("BEGIN IMMEDIATE")
                checks.check_log(path)
            query = "SELECT 1 FROM sqlite_master WHERE name = 'second_index'"
            if thoroughly or not reader.execute(query).fetchall():
                checks.check_answers(reader)
            else:
                checks.check_pins(reader)
            database.migrate(db)
            db.execute("CREATE INDEX IF NOT EXISTS second_index ON answers (key)")
            copies.keep(db)
        except BaseException:
            db.close()
            raise
    db.isolation_level = None
    # A commit then waits for no disk. It survives a kill, and a power cut loses only the last.
    db.execute("PRAGMA synchronous = NORMAL")
    db.execute(f"PRAGMA wal_autocheckpoint = {_LOG_FRAMES}")
    return db


def _hand_over(db: sqlite3.Connection, last_before: int, path: Path) -> None:
    """The file was set aside or deleted, and this one's answers since then went with it."""
    rows = db.execute("SELECT key, record FROM answers WHERE rowid > ?", (last_before,))
    with connect(path) as new, new:
        new.execute("BEGIN IMMEDIATE")
        whole = (row for row in rows if is_sealed(*row))
        new.executemany("INSERT OR REPLACE INTO answers VALUES (?, ?)", whole)
