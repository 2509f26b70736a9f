"""A row on its way through the steps."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from pipeline.records import Message
from pipeline.records.values import find_column
from pipeline.store import Candidate, Entry, Status


@dataclass(slots=True)
class Exchange:
    """A generating step's whole conversation, ending in its answer."""

    messages: list[Message]
    tools: list[dict[str, Any]] | None
    reasoning: str | None


class _Columns(dict[str, Any]):
    """`row`, which finds a column under another case too."""

    def __missing__(self, name: Any) -> Any:
        if not isinstance(name, str) or (near := find_column(self, name)) is None:
            raise KeyError(name)
        return self[near]


@dataclass(slots=True, eq=False)
class Item:
    position: int  # of its input row
    place: bytes  # sorts items in input order: the position, then a number for each fork
    source: dict[str, Any]  # the input row's columns, shared and never changed
    meta: dict[str, Any]
    tables: dict[str, Any]
    group: str  # the items of one group share a split
    error: str | None = None  # why its input row could not be read
    added: dict[str, Any] = field(default_factory=dict)
    samples: tuple[tuple[str, int], ...] = ()  # which sample of each step, where not the first
    exchanges: dict[str, Exchange] = field(default_factory=dict)
    export: dict[str, Any] = field(default_factory=dict)
    extremes: list[Candidate] = field(default_factory=list)  # its group's highest and lowest

    step: int = 0  # the one it is at
    status: Status | None = None  # once it has ended
    reason: str | None = None
    born: int = 0  # the step at which the funnel first counts it
    requests: int = 0
    truncated: bool = False
    generated: bool = False  # whether it waited for the model in this run

    @property
    def identity(self) -> tuple[str, tuple[tuple[str, int], ...]]:
        """What stays the same when rows move, and when `n` or `repeat` is raised."""
        return self.meta["id"], self.samples

    @property
    def columns(self) -> dict[str, Any]:
        return _Columns(self.source | self.added | {"_meta": self.meta})

    def lookup(self, name: str) -> Any:
        if name == "_meta":
            return self.meta
        if name == "row":
            return self.columns
        for names in (self.added, self.source, self.tables):
            if name in names:
                return names[name]
        return self.columns[name]

    def entry(self) -> Entry:
        """What the index keeps of an item that has ended."""
        assert self.status
        counts = (self.status, self.born, self.step, self.requests, int(self.truncated))
        added = self.added | {"_meta": self.meta}
        return Entry(self.position, self.place, *counts, self.reason, added, self.export)

    def fork(self, number: int) -> Item:
        """A copy for the next step. The first takes this item's place in the counts."""
        return Item(
            self.position,
            self.place + number.to_bytes(4),
            self.source,
            dict(self.meta),
            self.tables,
            self.group,
            added=dict(self.added),
            samples=self.samples,
            exchanges=dict(self.exchanges),
            step=self.step + 1,
            born=self.step + 1 if number else self.born,
            requests=0 if number else self.requests,
            truncated=self.truncated,
            generated=self.generated,
        )


@dataclass(slots=True)
class View:
    """An item as one step's templates see it."""

    item: Item
    identity: Any
    extra: dict[str, Any]

    def lookup(self, name: str) -> Any:
        return self.extra[name] if name in self.extra else self.item.lookup(name)
