"""Answers that many jobs read and add to at once, while each job has an index of its own."""

from __future__ import annotations

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from filelock import FileLock

from pipeline.records import keys
from pipeline.store import database
from pipeline.store.answers import Answers


class SharedAnswers(Answers):
    """Keeps the counts of `redo` apart, so that one job's does not undo another's answers.

    A job that is new starts from the counts of the steps that it has in common with earlier ones.
    So what was redone stays redone when rows are added, or another step is edited.
    """

    def __init__(self, db: sqlite3.Connection, job: str, steps: dict[str, str]) -> None:
        """`job` is a hash of the job, and `steps` has one of each step by its label."""
        super().__init__(db, writable=True)
        self._job = keys.digest(["redone", job])
        self._steps = {label: keys.digest(["redone", step]) for label, step in steps.items()}

    @property
    def redone(self) -> dict[str, int]:
        if (own := self.get(self._job)) is not None:
            return own
        found = {label: self.get(key) for label, key in self._steps.items()}
        return {label: record["count"] for label, record in found.items() if record}

    @redone.setter
    def redone(self, counts: dict[str, int]) -> None:
        for label, count in counts.items() - self.redone.items():
            self.put(self._steps[label], {"count": count})
        self.put(self._job, counts)


@contextmanager
def connect(path: Path) -> Iterator[sqlite3.Connection]:
    """To a checkpoint that is made if need be. Each statement commits, so none holds it long."""
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            database.create(path)
        database.connect_to_read(path).close()  # which refuses a newer release's
        with closing(database.connect_to_write(path)) as db:
            database.migrate(db)
    with closing(database.connect_to_write(path)) as db:
        db.isolation_level = None
        # A commit then waits for no disk. It survives a kill, and a power cut loses only the last.
        db.execute("PRAGMA synchronous = NORMAL")
        yield db
