"""A row on its way through the steps."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields
from typing import NamedTuple, Protocol, cast

from pipeline.images.held import distinct
from pipeline.records import Image, Message, values
from pipeline.records.messages import images_of
from pipeline.records.rows import Exported, FileLine, Mark
from pipeline.records.values import Columns, Value, find_column
from pipeline.store import LARGE_BYTES, Event, Member, NewOutcome, Parent, Status
from pipeline.store.quotas import Share
from pipeline.store.redos import AskedCall
from pipeline.templates.compiled import Scope

COMPANIONS = ("reasoning", "messages", "calls")  # a step may add `NAME_reasoning` beside `NAME`

Place = tuple[str | int, ...]  # the keys that lead to a part of a value; none, for all of it
Cuts = dict[Place, str]  # where a value holds truncated text, with the cause and its remedy
Calls = tuple["AskedCall | list[Calls]", ...]  # a list has those of each member of a group


class Origin(NamedTuple):
    """The input row that an item came from."""

    position: int
    name: str  # under which it keeps its answers; see `store/names.py`
    columns: Columns
    tables: Mapping[str, Value]
    group: str  # the rows of one group go to the same split of the dataset
    error: str | None = None  # why it could not be read


class Branch(NamedTuple):
    """Which sample or piece an item is, in a split that is still open."""

    parent: Item
    split: int  # the number of the step that made it
    number: int
    of: int  # how many the split makes
    stored: Parent | None  # what the index holds of the parent, if these are its pieces


class Round(NamedTuple):
    """An item's way through one loop."""

    number: int
    sample: int  # `_meta.sample` before the loop
    columns_set: frozenset[str] = frozenset()


class Cost(NamedTuple):
    step: int
    prompt_tokens: int
    completion_tokens: int


@dataclass(slots=True)
class Account:
    """What is counted when an item ends. In a split, the first child takes it over."""

    costs: list[Cost] = field(default_factory=list)  # of each answer that it has used
    events: list[Event] = field(default_factory=list)  # for the funnel
    marks: list[Mark] = field(default_factory=list)  # for `gold` and `measure`


@dataclass(slots=True)
class Exchange:
    """A generating step's whole conversation, ending in its answer."""

    messages: list[Message]
    tools: list[Columns] | None
    reasonings: dict[int, str | None]  # by the index of each message that the model wrote
    openings: dict[int, str]  # of each of those, what the job wrote for the model to go on from
    cuts: Cuts  # in `messages`
    has_turns: bool  # whether the step's column is a list of the answers


class Contents(NamedTuple):
    """What a step may change of an item, as it was before the step."""

    added: Columns
    meta: Columns
    exchanges: dict[str, Exchange]
    cuts: Cuts


class _Columns(Columns):
    """`row`, which finds a column under another case too."""

    def __missing__(self, name: object) -> Value:
        if not isinstance(name, str) or (near := find_column(self, name)) is None:
            raise KeyError(name)
        return self[near]


@dataclass(slots=True, eq=False)
class Item:
    """One row on its way through the steps.

    An input row starts as one item. `n`, `explode` and `chunk` give it children.
    """

    origin: Origin
    sort_key: bytes  # for input order: the position, then a number for each split and round
    name: str  # its input row's, which for a piece is longer

    # What it holds.
    inherited: Columns  # the input's columns, under those of `layers`
    meta: Columns
    added: Columns = field(default_factory=dict)
    layers: tuple[Columns, ...] = ()  # what steps had added before each split into pieces
    exchanges: dict[str, Exchange] = field(default_factory=dict)
    cuts: Cuts = field(default_factory=dict)  # in its columns; replaced, and never changed
    export: Exported = field(default_factory=Exported)
    unedited: Columns | None = None  # what the columns that a review has changed held before

    # Where it is.
    step: int = 0
    route: tuple[Branch, ...] = ()  # through the open splits, outermost first
    rounds: tuple[Round, ...] = ()  # of the loops that it is in, outermost first
    samples: tuple[tuple[str, int], ...] = ()  # which sample of each step, where not the first
    ballot: Member | None = None  # while it waits for its group's verdict
    verdict: Value = None  # what its latest group decided, if it went on
    status: Status | None = None  # once it has ended
    reason: str | None = None
    share: Share | None = None  # of its value, under `target.by`
    abandoned: Columns | None = None  # what it had of an answer that ended it, for `--where`

    # What the run keeps track of.
    account: Account = field(default_factory=Account)
    size: int = 0  # about how many bytes its steps have made
    block: int = 0  # orders its calls among those of other items
    is_surplus: bool = False  # a `cap`, a `vote` or a target had enough without it
    calls: Calls = ()  # that led to it, if `--where` wants to know
    # Whether it counts towards the error rate: this run made a call for it, or waited out a limit.
    attempted: bool = False

    @property
    def id(self) -> str:
        return cast(str, self.meta["id"])

    @property
    def source(self) -> FileLine:
        return cast(FileLine, self.meta["source"])

    @property
    def file(self) -> str:
        return self.source["file"]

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

    @property
    def images_shown(self) -> list[Image]:
        """Those in its steps' conversations, each once."""
        if not self.exchanges:
            return []
        messages = (message for each in self.exchanges.values() for message in each.messages)
        return distinct(images_of(messages))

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
        tables = self.origin.tables
        return tables[name] if name in tables else self.columns[name]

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

    def contents(self) -> Contents:
        return Contents(dict(self.added), dict(self.meta), dict(self.exchanges), self.cuts)

    def restore(self, contents: Contents) -> None:
        self.added = dict(contents.added)
        self.meta = dict(contents.meta)
        self.exchanges = dict(contents.exchanges)
        self.cuts = contents.cuts

    def mark_truncated(self, column: str, cuts: Cuts) -> None:
        if cuts:
            self.cuts = self.cuts | {(column, *place): why for place, why in cuts.items()}

    def add_nulls(self, columns: list[str]) -> None:
        self.added |= {name: None for name in columns if not self.has(name)}

    def note(self, event: str | int) -> None:
        """Count something that happens to it at this step."""
        self.account.events.append((self.step, event))

    def child(self, number: int, of: int, stored: Parent | None = None) -> Item:
        """A copy, as one of those that this step splits it into."""
        child = Item(
            self.origin,
            extended(self.sort_key, number),
            self.name,
            self.inherited,
            dict(self.meta),
            added=dict(self.added),
            layers=self.layers,
            exchanges=dict(self.exchanges),
            cuts=self.cuts,
            step=self.step,
            route=(*self.route, Branch(self, self.step, number, of, stored)),
            rounds=self.rounds,
            samples=self.samples,
            share=self.share,
            block=self.block,
            calls=self.calls,
            attempted=self.attempted,
        )
        if number == 0:
            child.account = self.account
            self.account = Account()
        else:
            child.note("born")
        return child

    def become(self, other: Item) -> None:
        """Go on as one of its descendants, such as the winner of a vote."""
        size = self.size + other.size
        for each in fields(self):
            setattr(self, each.name, getattr(other, each.name))
        self.size = size

    def lineage(self, splits: Collection[int]) -> bytes:
        """Which row it is, counting only the splits that those steps made."""
        key = self.origin.position.to_bytes(8)
        for branch in self.route:
            if branch.split in splits:
                for number in (*branch.parent.round_numbers, branch.number):
                    key = extended(key, number)
        return key

    def as_parent(self, pieces: int, replacing: str) -> Parent:
        """What the index keeps of an item that is split into pieces, which share its columns."""
        parents = self._stored_parents()
        own = self._own_columns()
        sizes = dict(parents[-1].large) if parents else {}
        unmeasured = own if parents else self.inherited | self.added
        for name, value in unmeasured.items():
            sizes[name] = len(values.dumps(value))
        sizes.pop(replacing, None)
        large = {name: size for name, size in sizes.items() if size >= LARGE_BYTES}
        return Parent(self.sort_key, pieces, large, own)

    def outcome(self) -> NewOutcome:
        """What the index keeps of an item that has ended."""
        assert self.status
        own = {} if self.status == "merged" else self._own_columns()
        export = self.export.copy()
        if self.account.marks:
            export["marks"] = self.account.marks
        if images := self.images_shown:
            export["images"] = images
        if self.unedited:
            export["unedited"] = self.unedited
        return NewOutcome(
            self.origin.position,
            self.sort_key,
            self.status,
            self.step,
            len(self.account.costs),
            bool(self.cuts),
            self.reason,
            own | {"_meta": self.meta},
            export,
            tuple([parent.sort_key for parent in self._stored_parents()]),
        )

    def _stored_parents(self) -> list[Parent]:
        return [branch.stored for branch in self.route if branch.stored]

    def _own_columns(self) -> Columns:
        """What steps have added since the latest split into pieces that is still open."""
        shared = 0
        for branch in self.route:
            if branch.stored:
                shared = len(branch.parent.layers) + 1
        own: Columns = {}
        for layer in self.layers[shared:]:
            own |= layer
        return own | self.added


@dataclass(slots=True)
class View:
    """An item as one step's templates see it."""

    item: Item
    identity: object
    extra: Columns

    def lookup(self, name: str) -> Value:
        return self.extra[name] if name in self.extra else self.item.lookup(name)


class _OfItem(Scope, Protocol):
    @property
    def item(self) -> Item: ...


RowScope = Item | _OfItem  # what a template sees of a row: all of it, or a view


def item_of(scope: RowScope) -> Item:
    return scope if isinstance(scope, Item) else scope.item


def flattened(rows: list[Calls]) -> list[AskedCall]:
    """Each call once, in order. A row that has won a vote, or collected others, brings the calls of
    its whole group."""
    found: dict[AskedCall, None] = {}
    groups_seen = set()
    unread: list[AskedCall | list[Calls]] = [rows]  # a stack, since each round of a loop may nest
    while unread:
        each = unread.pop()
        if isinstance(each, AskedCall):
            found[each] = None
        elif id(each) not in groups_seen:
            groups_seen.add(id(each))
            unread += reversed([call for member in each for call in member])
    return list(found)


def extended(sort_key: bytes, number: int) -> bytes:
    """The key of a row's child or round, which sorts after that row and before the next."""
    return sort_key + number.to_bytes(4)


def lineage_keys(sort_key: bytes) -> list[bytes]:
    """The key, and then each that it extends."""
    return [sort_key[:end] for end in range(len(sort_key), 4, -4)]


def number_after(sort_key: bytes, descendant: bytes) -> int | None:
    """Which of a row's children leads to that descendant."""
    number = descendant[len(sort_key) : len(sort_key) + 4]
    return int.from_bytes(number) if number else None
