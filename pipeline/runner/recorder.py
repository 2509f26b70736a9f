"""Writes what has become of rows into the index, and counts what this run did for them."""

from __future__ import annotations

from collections.abc import Callable

from pipeline.steps import Item
from pipeline.store import NewOutcome, Parent, Store


class Recorder:
    def __init__(self, index: Store) -> None:
        self._index = index
        self.answers_used = 0  # by the rows of this pass, and by those that were finished before
        self.answers_generated = 0  # of those
        self.attempted = self.attempted_failures = 0  # among the items that have ended
        self.on_end: Callable[[Item], None] | None = None
        self._parents: list[Parent] = []
        self._ended: list[NewOutcome] = []
        self._closed: list[int] = []

    @property
    def reused(self) -> int:
        return max(self.answers_used - self.answers_generated, 0)

    def begin_pass(self) -> int:
        """Returns how many rows are kept already."""
        self._index.outcomes.forget_unfinished()
        tally = self._index.outcomes.tally()
        self.answers_used = sum(count.requests for count in tally)
        return sum(count.rows for count in tally if count.status == "kept")

    def split(self, parent: Parent) -> None:
        self._parents.append(parent)

    def ended(self, item: Item) -> None:
        if self.on_end:
            self.on_end(item)
        self._ended.append(item.outcome())
        self.attempted += item.attempted
        self.attempted_failures += item.attempted and item.status == "failed"

    def closed(self, rank: int) -> None:
        self._closed.append(rank)

    def save(self) -> None:
        """In an order that leaves the index true wherever this is cut short."""
        self._index.outcomes.add_parents(self._parents)
        self._index.outcomes.add(self._ended)
        self._index.spool.finish(self._closed)
        self._parents, self._ended, self._closed = [], [], []
