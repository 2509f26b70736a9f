"""A job's checkpoint: one writer under a file lock, and any number of readers."""

from __future__ import annotations

import fcntl
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import IO

from pipeline.errors import RunError
from pipeline.store import database
from pipeline.store.answers import Answers
from pipeline.store.history import History
from pipeline.store.ledgers import Extremes, Seen
from pipeline.store.outcomes import Outcomes
from pipeline.store.spool import Facts, Spool

CHECKPOINT = "checkpoint.sqlite"
LOCK = "lock"
# A larger file is not read through at each start; its damage is found when a run meets it.
_CHECKED_BYTES = 256 * 1024**2


class Store:
    """The tables of one checkpoint. Nothing lasts until `commit`."""

    def __init__(self, db: sqlite3.Connection, writable: bool = True) -> None:
        self._db = db
        self.answers, self.history = Answers(db, writable), History(db)
        self.facts, self.spool, self.outcomes = Facts(db), Spool(db), Outcomes(db)
        self.seen, self.extremes = Seen(db), Extremes(db)

    def commit(self) -> None:
        self._db.commit()

    def compact(self) -> None:
        """Commit, and give the space of deleted rows back to the disk."""
        self._db.commit()
        self._db.executescript("VACUUM; PRAGMA wal_checkpoint(TRUNCATE);")

    @contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """Undo a change that is cut short. A signal may cut it, even inside a long statement."""
        self._db.commit()
        self._db.set_progress_handler(lambda: None, 100_000)  # any Python code runs the handlers
        try:
            yield
        except BaseException:
            self._db.set_progress_handler(None, 0)
            self._db.rollback()
            raise
        finally:
            self._db.set_progress_handler(None, 0)


@contextmanager
def writing(folder: Path) -> Iterator[Store]:
    """The checkpoint in a run folder, made if need be. The caller holds `locked`."""
    path = folder / CHECKPOINT
    if not path.exists():
        database.create(path)
    with closing(database.connect_to_read(path)) as reader:  # so that a refusal touches nothing
        if path.stat().st_size < _CHECKED_BYTES:
            (verdict,) = reader.execute("PRAGMA quick_check(1)").fetchone()
            if verdict != "ok":
                raise database.Damaged(verdict.splitlines()[-1])
    with closing(database.connect_to_write(path)) as db:
        yield Store(db)


@contextmanager
def reading(folder: Path) -> Iterator[Store]:
    """One unchanging view of the checkpoint, even during a run. Empty if there is none."""
    path = folder / CHECKPOINT
    db = database.connect_to_read(path) if path.exists() else database.connect_to_scratch()
    with closing(db):
        db.execute("BEGIN")
        yield Store(db, writable=False)


@contextmanager
def scratch() -> Iterator[Store]:
    with closing(database.connect_to_scratch()) as db:
        yield Store(db)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Be the only writer. The system frees the lock however the process ends."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / LOCK).open("a") as lock:
        patience = time.monotonic() + 0.3  # `is_live` holds it for an instant
        while not _take(lock, fcntl.LOCK_EX):
            if time.monotonic() > patience:
                raise RunError(f"This job is already running: {folder} is in use.")
            time.sleep(0.02)
        yield


def is_live(folder: Path) -> bool:
    try:
        with (folder / LOCK).open() as lock:
            return not _take(lock, fcntl.LOCK_SH)
    except OSError:
        return False


def _take(lock: IO[str], mode: int) -> bool:
    try:
        fcntl.flock(lock, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextmanager
def explained(folder: Path) -> Iterator[None]:
    """Turn the failures of a disk into messages."""
    try:
        yield
    except (OSError, sqlite3.Error) as error:
        raise RunError(explain(error, folder)) from error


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
