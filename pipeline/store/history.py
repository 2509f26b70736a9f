"""Every run's summary, pace and restarts, for `status` and the report."""

from __future__ import annotations

import json
import sqlite3
import time
import zlib
from collections.abc import Mapping
from dataclasses import dataclass

from pipeline.feedback.summary import Summary, completion_tokens, new_summary
from pipeline.store.database import Damaged, decode_json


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
        row = (time.time(), time.time(), _encode(summary))
        return self._db.execute("INSERT INTO runs VALUES (NULL, ?, ?, NULL, ?)", row).lastrowid or 0

    def update(self, run: int, job: str | None, summary: Summary) -> None:
        row = (time.time(), job, _encode(summary), run)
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
        return [
            RunRecord(run, start, end, job, _decode(text)) for run, start, end, job, text in rows
        ]

    def samples(self) -> list[Sample]:
        return [Sample(*row) for row in self._db.execute("SELECT * FROM log ORDER BY rowid")]


def _encode(summary: Summary) -> str:
    """With a checksum of its own, since `status` reads no more of the file than it needs."""
    return json.dumps({**summary, "checksum": _checksum(summary)})


def _decode(text: str) -> Summary:
    """An older release's summary lacks the checksum, and the newer keys."""
    stored = decode_json(text)
    checksum = stored.pop("checksum", None)
    if checksum is not None and checksum != _checksum(stored):
        raise Damaged("a run's summary fails its checksum")
    return new_summary("stopped") | stored


def _checksum(summary: Mapping[str, object]) -> int:
    """A key that is empty says the same as one that is absent."""
    filled = {key: value for key, value in summary.items() if value}
    return zlib.crc32(json.dumps(filled).encode())
