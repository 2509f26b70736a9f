"""What steps that compare rows know of the whole job, kept on disk so that memory stays flat.

Both ledgers give the same answers when a row is entered a second time, as it is after a resume.
"""

from __future__ import annotations

import sqlite3
from dataclasses import dataclass

from pipeline.records import values


class Seen:
    """What `dedup` has met: each text's hash, and the MinHash bands of those it let through."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self._db, self._cursor = db, db.cursor()

    def claim(self, text: int, place: bytes, row: str) -> str | None:
        """Enter a text's hash. Returns the row that had it first, if that is another."""
        insert = "INSERT OR IGNORE INTO firsts VALUES (?, ?, ?)"
        if self._cursor.execute(insert, (text, place, row)).rowcount:
            return None
        query = "SELECT place, row FROM firsts WHERE hash = ?"
        first, its_row = self._db.execute(query, (text,)).fetchone()
        return None if first == place else its_row

    def is_new(self, number: int) -> bool:
        """Enter any other hash that is to be met only once."""
        insert = "INSERT OR IGNORE INTO firsts (hash) VALUES (?)"
        return bool(self._cursor.execute(insert, (number,)).rowcount)

    def similar(self, bands: list[int], before: bytes) -> list[tuple[str, bytes]]:
        """The id and text of each earlier row that was first in one of the bands. Remembering
        only the first keeps the work for a row bounded, however alike all rows are."""
        query = f"""SELECT place, row, text FROM bands JOIN texts ON id = owner
            WHERE hash IN ({", ".join("?" * len(bands))})"""
        found = sorted(set(self._db.execute(query, bands)))
        return [(row, text) for place, row, text in found if place < before]

    def add(self, bands: list[int], place: bytes, row: str, text: bytes) -> None:
        insert = "INSERT INTO texts VALUES (NULL, ?, ?, ?)"
        owner = self._db.execute(insert, (place, row, text)).lastrowid
        pairs = [(band, owner) for band in bands]
        self._db.executemany("INSERT OR IGNORE INTO bands VALUES (?, ?)", pairs)

    def clear(self) -> None:
        for table in ("firsts", "bands", "texts"):
            self._db.execute(f"DELETE FROM {table}")


@dataclass(frozen=True, slots=True)
class Candidate:
    """A row's standing in its group. Of equal scores, the earlier place wins at either end."""

    score: float
    place: bytes
    text: str = ""


class Extremes:
    """The highest and lowest candidate of each group that `by` names."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db

    def add(self, step: int, group: str, candidate: Candidate) -> None:
        rest = (candidate.place, values.dumps(candidate.text))
        self._db.executemany(
            """INSERT INTO candidates VALUES (?, ?, ?, ?, ?, ?)
            ON CONFLICT (step, name, is_highest) DO UPDATE
            SET rank = excluded.rank, place = excluded.place, text = excluded.text
            WHERE (excluded.rank, excluded.place) < (rank, place)""",
            [(step, group, 1, -candidate.score, *rest), (step, group, 0, candidate.score, *rest)],
        )

    def get(self, step: int, group: str) -> list[Candidate]:
        """The highest, then the lowest."""
        query = """SELECT is_highest, rank, place, text FROM candidates
            WHERE step = ? AND name = ? ORDER BY is_highest DESC"""
        return [
            Candidate(-rank if is_highest else rank, place, values.loads(text))
            for is_highest, rank, place, text in self._db.execute(query, (step, group))
        ]

    def clear(self) -> None:
        self._db.execute("DELETE FROM candidates")
