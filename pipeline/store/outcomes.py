"""How each row ended under the current job, in input order."""

from __future__ import annotations

import sqlite3
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from pipeline.records import values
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


class Entry(NamedTuple):
    """An outcome as it is written, without its input row."""

    position: int
    place: bytes
    status: Status
    born: int
    step: int
    requests: int
    truncated: int
    reason: str | None
    added: dict[str, Any]
    export: dict[str, Any]


@dataclass(slots=True)
class Outcome:
    status: Status
    step: int
    reason: str | None
    columns: dict[str, Any]  # the input's, the steps', and `_meta`
    export: dict[str, Any]  # what the output format needs beside them


class Outcomes:
    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db

    def add(self, entries: Iterable[Entry]) -> None:
        """An entry that is there already is skipped."""
        self._db.executemany(
            "INSERT OR IGNORE INTO outcomes VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
            (
                (
                    *entry[:-3],
                    entry.reason and entry.reason.encode(errors="replace").decode(),
                    values.dumps(entry[-2:]),
                )
                for entry in entries
            ),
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
