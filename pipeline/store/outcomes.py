"""How each row ended under the current job, in input order."""

from __future__ import annotations

import sqlite3
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from pipeline import values
from pipeline.store.spool import decode

Status = Literal["kept", "filtered", "failed", "pending"]


class Count(NamedTuple):
    """The rows that began at step `born` and ended alike at `step`."""

    status: Status
    born: int
    step: int
    rows: int
    requests: int
    truncated: int


@dataclass(frozen=True, slots=True)
class Outcome:
    status: Status
    step: int
    reason: str | None
    columns: dict[str, Any]  # the input's, the steps', and `_meta`
    export: dict[str, Any]  # what the output format needs beside them


class Outcomes:
    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db

    def add(
        self, position: int, place: bytes, count: Count, reason: str | None, result: list[Any]
    ) -> None:
        """`result` is the columns that the steps added, and the export."""
        status, born, step, _, requests, truncated = count
        text = reason and reason.encode(errors="replace").decode()
        self._db.execute(  # OR FAIL spares SQLite a journal for the statement
            "INSERT OR FAIL INTO outcomes VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
            (position, place, status, born, step, requests, truncated, text, values.dumps(result)),
        )

    def tally(self) -> list[Count]:
        return [Count(*row) for row in self._db.execute("SELECT * FROM tally WHERE rows > 0")]

    def read(self, *statuses: Status) -> Iterator[Outcome]:
        marks = ", ".join("?" * len(statuses))
        for status, step, reason, result, blob in self._db.execute(
            f"""SELECT status, step, reason, result, columns
            FROM outcomes CROSS JOIN rows USING (position)
            WHERE status IN ({marks}) ORDER BY position, place""",
            statuses,
        ):
            added, export = decode(result)
            columns = decode(blob)
            columns.pop("_meta", None)
            yield Outcome(status, step, reason, columns | added, export)

    def forget_unfinished(self) -> None:
        """Drop what is known of queued rows, which are about to be walked from their start."""
        self._db.execute("DELETE FROM outcomes WHERE position IN (SELECT position FROM queue)")

    def clear(self) -> None:
        self._db.execute("DELETE FROM tally")
        self._db.execute("DELETE FROM outcomes")
