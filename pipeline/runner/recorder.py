"""Writes what has become of rows into the index, and counts what this run did for them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from pipeline.runner.window import OpenRow
from pipeline.steps.item import Item
from pipeline.store import Event, NewOutcome, Parent, Store


class Recorder:
    def __init__(self, index: Store) -> None:
        self._index = index
        self.answers_used = 0  # by the rows of this pass, and by those that were finished before
        self.answers_generated = 0  # of those
        self.attempted = 0  # among the items that have ended
        self.attempted_failures = 0
        self.surplus = 0
        self.parents: list[Parent] = []
        self.outcomes: list[NewOutcome] = []
        self._closed: list[int] = []
        self._events = Counter[Event]()

    @property
    def reused(self) -> int:
        return max(self.answers_used - self.answers_generated, 0)

    def begin_pass(self) -> int:
        """Returns how many rows are kept already."""
        self._index.outcomes.forget_unfinished()
        self._events = self._index.outcomes.events()
        tally = self._index.outcomes.tally()
        self.answers_used = sum(count.requests for count in tally)
        return sum(count.rows for count in tally if count.status == "kept")

    def count_attempt(self, item: Item) -> None:
        """For the error rate, as an item ends."""
        if item.is_surplus:
            self.surplus += 1
        elif item.attempted:
            self.attempted += 1
            self.attempted_failures += item.status == "failed"

    def close(self, row: OpenRow) -> None:
        _add_row(self._events, row)
        self._closed.append(row.rank)

    def events(self, open_rows: Iterable[OpenRow]) -> Counter[Event]:
        """Those of every outcome so far."""
        events = self._events.copy()
        for row in open_rows:
            if row.events or row.costs:
                _add_row(events, row)
        return events

    def save(self) -> None:
        """In an order that leaves the index true wherever this is cut short."""
        self._index.outcomes.add_parents(self.parents)
        self._index.outcomes.add(self.outcomes)
        if self._closed:
            self._index.spool.finish(self._closed)
            self._index.outcomes.set_events(self._events)
        self.parents = []
        self.outcomes = []
        self._closed = []


def _add_row(events: Counter[Event], row: OpenRow) -> None:
    events.update(row.events)
    for step, prompt_tokens, completion_tokens in row.costs:
        events[step, "requests"] += 1
        events[step, "prompt_tokens"] += prompt_tokens
        events[step, "completion_tokens"] += completion_tokens
