"""The first so many rows of each value, in input order: what a `cap` and `target.by` count.

The ledger is on disk, so that memory stays flat. It gives the same answer when a row is entered a
second time, as it is after a resume.
"""

from __future__ import annotations

import sqlite3
from bisect import bisect_left, bisect_right, insort
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

_BEFORE_ALL_ROWS = bytes(8)


class Quotas:
    """The rows that a `cap` or a target has let through, each with its rank in its value.

    A name begins with the step's number. Its entry of rank 0, if it has one, holds the value.
    """

    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db

    def taken(self, name: str, sort_key: bytes) -> tuple[int, bytes]:
        """How many earlier rows were let through, and the sort key of the latest."""
        query = """SELECT rank, place FROM quotas WHERE name = ? AND place < ?
            ORDER BY place DESC LIMIT 1"""
        return self._db.execute(query, (name, sort_key)).fetchone() or (0, b"")

    def claim(self, name: str, sort_key: bytes, most: int) -> bool:
        before, _ = self.taken(name, sort_key)
        if before < most:
            insert = "INSERT OR REPLACE INTO quotas VALUES (?, ?, ?)"
            self._db.execute(insert, (name, sort_key, before + 1))
        return before < most

    def note_value(self, name: str, value: str) -> None:
        place = _BEFORE_ALL_ROWS + value.encode(errors="replace")
        self._db.execute("INSERT OR IGNORE INTO quotas VALUES (?, ?, 0)", (name, place))

    def counts(self, step: int) -> Iterator[tuple[str, int]]:
        """Each value that was noted at that step, with its rows, the rarest first."""
        query = """SELECT min(place), max(rank) FROM quotas WHERE name GLOB ?
            GROUP BY name ORDER BY 2, 1"""
        for place, rows in self._db.execute(query, (f"{step} *",)):
            yield place.removeprefix(_BEFORE_ALL_ROWS).decode(), rows

    def clear(self, step: int | None = None) -> None:
        self._db.execute("DELETE FROM quotas WHERE name GLOB ?", (f"{step} *" if step else "*",))


class Quota:
    """Counts the rows of each value that have come as far as one step."""

    def __init__(self, ledger: Quotas, step: int, most: int, reason: str) -> None:
        self.ledger = ledger
        self.step = step
        self.most = most
        self.reason = reason
        # The sort keys of the rows that have come, and wait for their turn to be counted.
        self.arrived = defaultdict["Share", list[bytes]](list)

    def share(self, key: str, value: str) -> Share:
        return Share(self, f"{self.step} {key}", value)

    def counts(self) -> Iterator[tuple[str, int]]:
        """Each value that has been noted, with its rows."""
        return self.ledger.counts(self.step)


@dataclass(frozen=True, slots=True)
class Share:
    """One value's part of a quota. It is a `Demand` for rows of that value."""

    quota: Quota
    name: str
    value: str = field(compare=False)  # as the user is shown it

    @property
    def step(self) -> int:
        return self.quota.step

    @property
    def reason(self) -> str:
        return f"{self.quota.reason}: {self.value}"

    def missing(self, sort_key: bytes) -> int:
        quota = self.quota
        taken, latest = quota.ledger.taken(self.name, sort_key)
        # After a resume, a row that has come may be in the ledger already.
        arrived = quota.arrived.get(self, [])
        uncounted = bisect_left(arrived, sort_key) - bisect_right(arrived, latest)
        return quota.most - taken - uncounted

    def arrive(self, sort_key: bytes) -> None:
        insort(self.quota.arrived[self], sort_key)

    def leave(self, sort_key: bytes) -> None:
        arrived = self.quota.arrived[self]
        arrived.remove(sort_key)
        if not arrived:
            del self.quota.arrived[self]

    def note_value(self) -> None:
        self.quota.ledger.note_value(self.name, self.value)

    def claim(self, sort_key: bytes) -> bool:
        """Whether there is room. Rows must claim it in input order."""
        return self.quota.ledger.claim(self.name, sort_key, self.quota.most)
