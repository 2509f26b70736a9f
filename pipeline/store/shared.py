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
from pipeline.store.rescue import watched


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

    def redos_of_format_2(self) -> tuple[dict[str, int], bool]:
        if (own := self.get(self._job)) is not None:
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
        with watched(db, path):
            yield db
