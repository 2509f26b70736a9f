"""Answers that many jobs read and add to at once, while each job has an index of its own."""

from __future__ import annotations

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager

from pipeline.records import keys
from pipeline.store import shared_file
from pipeline.store.answers import Answers, StoredRecord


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
            shared_file.check_miss(self._db, key)
        return found

    def has_any(self, *wanted: str) -> bool:
        return any(self.get(key) is not None for key in wanted)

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
