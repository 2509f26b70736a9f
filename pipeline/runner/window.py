"""Admission: which input rows are open, and whether there is room for another."""

from __future__ import annotations

from dataclasses import dataclass

from pipeline.steps import Item, Plan
from pipeline.store.spool import Spool

WINDOW_BYTES = 128 * 1024**2


@dataclass(slots=True)
class _OpenRow:
    rank: int
    size: int
    items: int = 0


class Window:
    def __init__(self, plan: Plan, spool: Spool) -> None:
        self._plan, self._queue = plan, spool.queued()
        self.queued = spool.count_queued()
        self.closed = len(spool) - self.queued
        self.items: set[Item] = set()
        self._rows: dict[int, _OpenRow] = {}
        self._bytes = 0

    @property
    def is_empty(self) -> bool:
        return not self.items and not self.queued

    @property
    def open_rows(self) -> int:
        return len(self._rows)

    @property
    def unfinished(self) -> int:
        """Rows with no outcome yet, counting each that `n` is going to make."""
        weights = self._plan.weights
        under_way = sum(1 if item.status else weights[item.step] for item in self.items)
        return self.queued * weights[0] + under_way

    def has_room(self, items: int, rows: float) -> bool:
        """Under these limits on open items and open input rows."""
        if not self.queued or (self.items and len(self.items) > items):
            return False
        return self._bytes < WINDOW_BYTES and self.open_rows < rows

    def admit(self) -> Item:
        """Open the next input row. Its item is yet to be added."""
        queued = next(self._queue)
        self.queued -= 1
        self._rows[queued.position] = _OpenRow(queued.rank, queued.size)
        self._bytes += queued.size
        return self._plan.first_item(queued)

    def add(self, item: Item) -> None:
        self.items.add(item)
        self._rows[item.position].items += 1

    def charge(self, item: Item, size: int) -> None:
        """The item's row holds so many more bytes, until it closes."""
        self._rows[item.position].size += size
        self._bytes += size

    def remove(self, item: Item) -> int | None:
        """If that closes its input row, the row's rank in the queue."""
        self.items.remove(item)
        row = self._rows[item.position]
        row.items -= 1
        if row.items:
            return None
        self._bytes -= self._rows.pop(item.position).size
        self.closed += 1
        return row.rank

    def clear(self) -> None:
        self.queued = 0
        self.items.clear()
