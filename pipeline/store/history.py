"""Every run's summary, pace and restarts, for `status` and the report."""

from __future__ import annotations

import json
import sqlite3
import time
from dataclasses import dataclass

from pipeline.feedback.summary import Summary, completion_tokens, new_summary


@dataclass(frozen=True, slots=True)
class RunRecord:
    id: int
    started: float  # Unix time
    updated: float
    job: str | None  # the fingerprint of the job and input that `summary` counts
    summary: Summary


@dataclass(frozen=True, slots=True)
class Sample:
    """A run's progress at one moment."""

    run: int
    time: float
    tokens: int  # completion tokens since the run began
    rows: int  # of the whole job, finished in any way
    restart: str | None  # why the engine was restarted just then


class History:
    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db

    def begin(self, summary: Summary) -> int:
        row = (time.time(), time.time(), json.dumps(summary))
        return self._db.execute("INSERT INTO runs VALUES (NULL, ?, ?, NULL, ?)", row).lastrowid or 0

    def update(self, run: int, job: str | None, summary: Summary) -> None:
        row = (time.time(), job, json.dumps(summary), run)
        self._db.execute("UPDATE runs SET updated = ?, job = ?, summary = ? WHERE id = ?", row)

    def sample(self, run: int, summary: Summary, restart: str | None = None) -> None:
        rows = summary["rows"]
        finished = rows["kept"] + rows["filtered"] + rows["failed"]
        row = (run, time.time(), completion_tokens(summary), finished, restart)
        self._db.execute("INSERT INTO log VALUES (?, ?, ?, ?, ?)", row)

    def last(self) -> RunRecord | None:
        return next(iter(self._select("ORDER BY id DESC LIMIT 1")), None)

    def runs(self) -> list[RunRecord]:
        return self._select("ORDER BY id")

    def _select(self, order: str) -> list[RunRecord]:
        rows = self._db.execute(f"SELECT * FROM runs {order}")
        return [  # an older release's summary lacks the newer keys
            RunRecord(run, start, end, job, new_summary("stopped") | json.loads(text))
            for run, start, end, job, text in rows
        ]

    def samples(self) -> list[Sample]:
        return [Sample(*row) for row in self._db.execute("SELECT * FROM log ORDER BY rowid")]
