"""A job's checkpoint, opened for its one writer or for any number of readers."""

from __future__ import annotations

import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from datetime import datetime
from pathlib import Path

from pipeline.store import database
from pipeline.store.answers import Answers
from pipeline.store.facts import Facts
from pipeline.store.history import History
from pipeline.store.ledgers import Groups, Quotas
from pipeline.store.outcomes import Outcomes
from pipeline.store.rescue import watched
from pipeline.store.row_names import RowNames
from pipeline.store.seen import Neighbours, Seen
from pipeline.store.spool import Spool
from pipeline.system.atomic import replace_file

CHECKPOINT = "checkpoint.sqlite"
# A larger file is not read through at each start; its damage is found when a run meets it.
_CHECKED_BYTES = 256 * 1024**2


class Store:
    """The tables of one checkpoint. Nothing lasts until `commit`."""

    def __init__(
        self,
        db: sqlite3.Connection,
        writable: bool = True,
        after_commit: Callable[[], None] = lambda: None,
    ) -> None:
        self._db = db
        self._after_commit = after_commit
        self.answers, self.history = Answers(db, writable), History(db)
        self.facts, self.spool, self.outcomes = Facts(db), Spool(db), Outcomes(db)
        self.seen, self.neighbours = Seen(db), Neighbours(db)
        self.quotas, self.groups = Quotas(db), Groups(db)
        self.row_names = RowNames(db)

    def commit(self) -> None:
        self._db.commit()
        self._after_commit()

    def pin_date(self, anew: bool = False) -> str:
        """When the job began, in local time."""
        if anew or not self.facts.date:
            runs = [] if anew else self.history.runs()
            began = datetime.fromtimestamp(runs[0].started if runs else time.time())
            self.facts.date = began.astimezone().isoformat(timespec="seconds")
        return self.facts.date

    def compact(self) -> None:
        """Commit, and give the space of deleted rows back to the disk."""
        self._db.commit()
        self._db.executescript("VACUUM; PRAGMA wal_checkpoint(TRUNCATE);")

    @contextmanager
    def transaction(self) -> Iterator[None]:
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
        database.migrate(db)
        with watched(db, path) as check:
            yield Store(db, after_commit=check)


def copy_answers(answers: Answers, path: Path) -> None:
    """Write a checkpoint that has these answers and nothing else, whole or not at all."""
    temporary = path.with_suffix(".copy")
    database.create(temporary)
    with closing(database.connect_to_write(temporary)) as db:
        Answers(db, writable=True).merge(answers)
        db.commit()
    for suffix in database.COMPANIONS:
        Path(f"{path}{suffix}").unlink(missing_ok=True)
    replace_file(temporary, path)


@contextmanager
def reading(folder: Path, name: str = CHECKPOINT) -> Iterator[Store]:
    """One unchanging view of the checkpoint, even during a run. Empty if there is none."""
    path = folder / name
    db = database.connect_to_read(path) if path.exists() else database.connect_to_scratch()
    with closing(db):
        db.execute("BEGIN")
        yield Store(db, writable=False)


@contextmanager
def scratch() -> Iterator[Store]:
    with closing(database.connect_to_scratch()) as db:
        yield Store(db)
