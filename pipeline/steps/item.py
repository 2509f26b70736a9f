"""A row on its way through the steps."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, cast

import numpy as np

from pipeline.records import Message, values
from pipeline.records.rows import Exported, FileLine, Mark
from pipeline.records.values import Columns, Value, find_column
from pipeline.store import LARGE_BYTES, UNDECIDED, NewOutcome, Parent, Status, Verdict

COMPANIONS = ("reasoning", "messages", "calls")  # a step may add `NAME_reasoning` beside `NAME`
_POSITION_BYTES, _FORK_BYTES = 8, 4

Place = tuple[str | int, ...]  # the keys that lead to a part of a value; none, for all of it
Cuts = dict[Place, str]  # where a value holds truncated text, with the cause and its remedy
Route = tuple[tuple[int, int], ...]  # each splitting step, with the sample or piece taken there


class Round(NamedTuple):
    """An item's way through one loop."""

    number: int
    sample: int  # `_meta.sample` before the loop
    columns_set: frozenset[str] = frozenset()


@dataclass(slots=True)
class Exchange:
    """A generating step's whole conversation, ending in its answer."""

    messages: list[Message]
    tools: list[Columns] | None
    reasonings: dict[int, str | None]  # by the index of each message that the model wrote
    cuts: Cuts  # in `messages`


class _Columns(Columns):
    """`row`, which finds a column under another case too."""

    def __missing__(self, name: object) -> Value:
        if not isinstance(name, str) or (near := find_column(self, name)) is None:
            raise KeyError(name)
        return self[near]


@dataclass(slots=True, eq=False)
class Item:
    """One row on its way through the steps.

    An input row starts as one item. `n`, `explode` and `chunk` replace it with several.
    """

    position: int  # of its input row
    sort_key: bytes  # for input order: the position, then a number for each fork
    row_name: str  # under which its input row keeps its answers; see `store/names.py`
    name: str  # its own, which for a piece is longer
    input_columns: Columns  # never changed
    inherited: Columns  # those, and what steps added to its parents
    meta: Columns
    tables: Mapping[str, Value]
    group: str  # the items of one group share a split
    error: str | None = None  # why its input row could not be read
    added: Columns = field(default_factory=dict)
    parents: tuple[Parent, ...] = ()  # the rows that it is a piece of, outermost first
    samples: tuple[tuple[str, int], ...] = ()  # which sample of each step, where not the first
    forks: tuple[int, ...] = ()  # the step at which each number in `sort_key` was added
    route: Route = ()
    decided: tuple[tuple[int, object], ...] = ()  # each step that joined a group of it, and which
    rounds: tuple[Round, ...] = ()  # of the loops that it is in, outermost first
    exchanges: dict[str, Exchange] = field(default_factory=dict)
    export: Exported = field(default_factory=Exported)
    verdict: Verdict = UNDECIDED  # of the group step that it is at
    embedded: tuple[str, np.ndarray] | None = None  # its text and vector, for the `dedup` ahead
    is_collecting: bool = False  # whether it is a row that waits for its own pieces

    step: int = 0  # the one it is at
    block: int | None = None  # orders its calls among those of other items
    status: Status | None = None  # once it has ended
    reason: str | None = None
    first_step: int = 0  # at which the funnel counts it
    requests: int = 0
    marks: tuple[Mark, ...] = ()
    cuts: Cuts = field(default_factory=dict)  # in its columns; replaced, and never changed
    # Whether it counts towards the error rate: this run made a call for it, or waited out a limit.
    attempted: bool = False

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
    def round_numbers(self) -> list[int]:
        return [each.number for each in self.rounds]

    @property
    def identity(self) -> tuple[object, ...]:
        """What stays the same when rows move, and when `n`, `repeat` or `rounds` is raised."""
        return self.name, self.samples, *self.round_numbers

    @property
    def variables(self) -> Columns:
        """What it has beside its columns."""
        own: Columns = {"_meta": self.meta}
        return own | {"round": self.rounds[-1].number} if self.rounds else own

    @property
    def names(self) -> list[str]:
        """Of its columns."""
        return [*self.inherited, *self.added]

    @property
    def columns(self) -> Columns:
        return _Columns(self.inherited | self.added | self.variables)

    def lookup(self, name: str) -> Value:
        if name == "_meta":
            return self.meta
        if name == "row":
            return self.columns
        if name == "round" and self.rounds:
            return self.rounds[-1].number
        if name in self.added:
            return self.added[name]
        if name in self.inherited:
            return self.inherited[name]
        return self.tables[name] if name in self.tables else self.columns[name]

    def has(self, column: str) -> bool:
        return column in self.added or column in self.inherited

    def clear(self, column: str) -> None:
        """Forget what came with a column that is about to be set anew."""
        companions = [f"{column}_{each}" for each in COMPANIONS if self.has(column)]
        for name in companions:
            if name in self.inherited:
                self.added[name] = None
            else:
                self.added.pop(name, None)
        if isinstance(self.meta.get(column), dict) and column not in ("source", "input"):
            del self.meta[column]
        self.exchanges.pop(column, None)
        cleared = {column, *companions}
        self.cuts = {place: why for place, why in self.cuts.items() if place[0] not in cleared}
        self.rounds = tuple(r._replace(columns_set=r.columns_set | {column}) for r in self.rounds)

    def mark_truncated(self, column: str, cuts: Cuts) -> None:
        if cuts:
            self.cuts = self.cuts | {(column, *place): why for place, why in cuts.items()}

    def ancestor(self, step: int) -> bytes:
        """The sort key of the item that reached that step, and became this one."""
        return self.sort_key[: _POSITION_BYTES + _FORK_BYTES * bisect_left(self.forks, step)]

    def lineage(self, splits: Collection[int]) -> bytes:
        """Its sort key, as if it had forked only at those steps."""
        starts = range(_POSITION_BYTES, len(self.sort_key), _FORK_BYTES)
        forks = zip(self.forks, starts, strict=True)
        numbers = (self.sort_key[at : at + _FORK_BYTES] for step, at in forks if step in splits)
        return self.sort_key[:_POSITION_BYTES] + b"".join(numbers)

    def outcome(self) -> NewOutcome:
        """What the index keeps of an item that has ended."""
        assert self.status
        counts = (self.status, self.first_step, self.step, self.requests, bool(self.cuts))
        is_row = self.status not in ("skipped", "merged")
        added = (self.added if is_row else {}) | {"_meta": self.meta}
        export = self.export | {"marks": list(self.marks)} if self.marks else self.export
        parents = tuple([parent.sort_key for parent in self.parents])
        return NewOutcome(
            self.position, self.sort_key, *counts, self.reason, added, export, parents
        )

    def jump(self, number: int, step: int) -> Item:
        """A copy for a later step, from which the funnel counts it."""
        return Item(
            self.position,
            self.sort_key + number.to_bytes(_FORK_BYTES),
            self.row_name,
            self.name,
            self.input_columns,
            self.inherited,
            dict(self.meta),
            self.tables,
            self.group,
            added=dict(self.added),
            parents=self.parents,
            samples=self.samples,
            forks=(*self.forks, self.step),
            route=self.route,
            decided=self.decided,
            rounds=self.rounds,
            exchanges=dict(self.exchanges),
            step=step,
            first_step=step,
            cuts=self.cuts,
            attempted=self.attempted,
        )

    def fork(self, number: int) -> Item:
        """A copy for the next step. The first takes this item's place in the counts."""
        child = self.jump(number, self.step + 1)
        child.route += ((self.step, number),)
        if not number:
            child.first_step, child.requests = self.first_step, self.requests
            child.marks = self.marks
        return child

    def split(self, names: list[str], replacing: str) -> list[Item]:
        """Forks that each have an id of their own, and that share this item's other columns."""
        count = len(names)
        inherited, known = (
            self.inherited | self.added,
            self.parents[-1].large if self.parents else {},
        )
        unmeasured = self.added if self.parents else inherited
        sizes = known | {name: len(values.dumps(value)) for name, value in unmeasured.items()}
        large = {n: size for n, size in sizes.items() if size >= LARGE_BYTES and n != replacing}
        parents = (*self.parents, Parent(self.sort_key, count, large, self.added))
        pieces = [self.fork(number) for number in range(count)]
        for number, piece in enumerate(pieces):
            piece.inherited, piece.added, piece.parents = inherited, {}, parents
            piece.meta["id"] = f"{self.id}/{number}"
            piece.name = f"{self.name}/{names[number]}"
        return pieces


@dataclass(slots=True)
class View:
    """An item as one step's templates see it."""

    item: Item
    identity: object
    extra: Columns

    def lookup(self, name: str) -> Value:
        return self.extra[name] if name in self.extra else self.item.lookup(name)
