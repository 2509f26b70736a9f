"""Answers that many jobs read and add to at once, while each job has an index of its own."""

from __future__ import annotations

import sqlite3

from pipeline.records import keys
from pipeline.store import shared_file
from pipeline.store.answers import Answers, StoredRecord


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

    def get_either(self, one: str, other: str) -> dict[str, StoredRecord]:
        found = super().get_either(one, other)
        for key in {one, other} - {"", *found}:
            shared_file.check_miss(self._db, key)
        return found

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
