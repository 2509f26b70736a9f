"""What steps that compare rows know of the whole job, kept on disk so that memory stays flat.

Both ledgers give the same answers when a row is entered a second time, as it is after a resume.
"""

from __future__ import annotations

import sqlite3
from dataclasses import dataclass

from pipeline import values


class Seen:
    """Hashes of the texts that `dedup` let through, each leading to the first row that had it."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db

    def matches(self, hashes: list[int], before: bytes) -> list[tuple[str, bytes]]:
        """The id and sketch of each earlier row that owns one of the hashes."""
        marks = ", ".join("?" * len(hashes))
        query = f"""SELECT place, row, sketch FROM marks JOIN owners ON id = owner
            WHERE hash IN ({marks})"""
        found = sorted(set(self._db.execute(query, hashes)))
        return [(row, sketch) for place, row, sketch in found if place < before]

    def add(self, hashes: list[int], place: bytes, row: str, sketch: bytes) -> None:
        insert = "INSERT INTO owners VALUES (NULL, ?, ?, ?)"
        owner = self._db.execute(insert, (place, row, sketch)).lastrowid
        marks = [(value, owner) for value in hashes]
        self._db.executemany("INSERT OR IGNORE INTO marks VALUES (?, ?)", marks)

    def clear(self) -> None:
        self._db.execute("DELETE FROM marks")
        self._db.execute("DELETE FROM owners")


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
