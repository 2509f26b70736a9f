"""A row on its way through the steps."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import cast

from pipeline.records import Message, values
from pipeline.records.rows import Exported, FileLine
from pipeline.records.values import Columns, Value, find_column
from pipeline.store import LARGE_BYTES, Candidate, Entry, Parent, Status


@dataclass(slots=True)
class Exchange:
    """A generating step's whole conversation, ending in its answer."""

    messages: list[Message]
    tools: list[Columns] | None
    reasoning: str | None


class _Columns(Columns):
    """`row`, which finds a column under another case too."""

    def __missing__(self, name: object) -> Value:
        if not isinstance(name, str) or (near := find_column(self, name)) is None:
            raise KeyError(name)
        return self[near]


@dataclass(slots=True, eq=False)
class Item:
    position: int  # of its input row
    place: bytes  # sorts items in input order: the position, then a number for each fork
    row: str  # the id of its input row
    source: Columns  # that row's columns, never changed
    shared: Columns  # those, and what steps added to its parents
    meta: Columns
    tables: Mapping[str, Value]
    group: str  # the items of one group share a split
    error: str | None = None  # why its input row could not be read
    added: Columns = field(default_factory=dict)
    parents: tuple[Parent, ...] = ()  # the rows that it is a piece of, outermost first
    samples: tuple[tuple[str, int], ...] = ()  # which sample of each step, where not the first
    exchanges: dict[str, Exchange] = field(default_factory=dict)
    export: Exported = field(default_factory=Exported)
    extremes: list[Candidate] = field(default_factory=list)  # its group's highest and lowest

    step: int = 0  # the one it is at
    block: int | None = None  # orders its calls among those of other items
    status: Status | None = None  # once it has ended
    reason: str | None = None
    first_step: int = 0  # at which the funnel counts it
    requests: int = 0
    truncated: bool = False
    costly: bool = False  # whether this run has generated for it, or waited out a time limit

    @property
    def id(self) -> str:
        return cast(str, self.meta["id"])

    @property
    def file(self) -> str:
        return cast(FileLine, self.meta["source"])["file"]

    @property
    def sample(self) -> int:
        return cast(int, self.meta["sample"])

    @property
    def identity(self) -> tuple[str, tuple[tuple[str, int], ...]]:
        """What stays the same when rows move, and when `n` or `repeat` is raised."""
        return self.id, self.samples

    @property
    def columns(self) -> Columns:
        return _Columns(self.shared | self.added | {"_meta": self.meta})

    def lookup(self, name: str) -> Value:
        if name == "_meta":
            return self.meta
        if name == "row":
            return self.columns
        if name in self.added:
            return self.added[name]
        if name in self.shared:
            return self.shared[name]
        return self.tables[name] if name in self.tables else self.columns[name]

    def entry(self) -> Entry:
        """What the index keeps of an item that has ended."""
        assert self.status
        counts = (self.status, self.first_step, self.step, self.requests, int(self.truncated))
        added = self.added | {"_meta": self.meta}
        parents = tuple([parent.place for parent in self.parents])
        return Entry(self.position, self.place, *counts, self.reason, added, self.export, parents)

    def fork(self, number: int) -> Item:
        """A copy for the next step. The first takes this item's place in the counts."""
        return Item(
            self.position,
            self.place + number.to_bytes(4),
            self.row,
            self.source,
            self.shared,
            dict(self.meta),
            self.tables,
            self.group,
            added=dict(self.added),
            parents=self.parents,
            samples=self.samples,
            exchanges=dict(self.exchanges),
            step=self.step + 1,
            first_step=self.step + 1 if number else self.first_step,
            requests=0 if number else self.requests,
            truncated=self.truncated,
            costly=self.costly,
        )

    def split(self, count: int) -> list[Item]:
        """Forks that each have an id of their own, and that share this item's columns."""
        shared, known = self.shared | self.added, self.parents[-1].large if self.parents else {}
        unmeasured = self.added if self.parents else shared
        sizes = {name: len(values.dumps(value)) for name, value in unmeasured.items()}
        large = known | {name: size for name, size in sizes.items() if size >= LARGE_BYTES}
        parents = (*self.parents, Parent(self.place, count, large, self.added))
        pieces = [self.fork(number) for number in range(count)]
        for number, piece in enumerate(pieces):
            piece.shared, piece.added, piece.parents = shared, {}, parents
            piece.meta["id"] = f"{self.id}/{number}"
        return pieces


@dataclass(slots=True)
class View:
    """An item as one step's templates see it."""

    item: Item
    identity: object
    extra: Columns

    def lookup(self, name: str) -> Value:
        return self.extra[name] if name in self.extra else self.item.lookup(name)
