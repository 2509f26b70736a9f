"""What is open at one time: which rows, their tasks, and whether there is room for more."""

from __future__ import annotations

import heapq
from collections.abc import Iterator
from dataclasses import dataclass, field

from pipeline.records.calls import Call, Invocation
from pipeline.steps.base import Demand, Fork, Offer, Routine, Turn, Unwanted
from pipeline.steps.item import Cost, Item
from pipeline.store import Event, Queued
from pipeline.store.spool import Spool

WINDOW_BYTES = 128 * 1024**2
ITEM_BYTES = 1024  # what any item takes, beside its columns
TASK_BYTES = 4096  # an item with its coroutine; counted only where `capacity` does not bound them
# Rows that are open may go on to this many times the limits at which new ones are admitted.
SLACK_TASKS = 2
SLACK_BYTES = 1.5
LEAST_CALLS = 256  # which the earliest row may have under way in a full window, so that it ends
FIRST_GUESS_BYTES = 512 * 1024  # for a result of the user's code, until some have come


@dataclass(slots=True)
class OpenRow:
    """An input row, until all that came of it is recorded."""

    position: int
    rank: int  # in the queue
    size: int
    holds: int = 1  # its task, and its outcomes that wait for a `target`
    events: list[Event] = field(default_factory=list)
    costs: list[Cost] = field(default_factory=list)


@dataclass(slots=True, eq=False)
class Task:
    """An item and its coroutine. It waits for a call, its turn, a demand or its children."""

    key: bytes  # in the order that the rows were admitted, and then in input order
    row: OpenRow
    item: Item
    routine: Routine[list[Item]]
    parent: Task | None = None
    number: int = 0  # among its parent's children
    size: int = 0  # the bytes that the window counts for it
    call: Call | None = None
    turn: Turn | None = None
    children: Children | None = None
    offers: dict[Demand, Offer] = field(default_factory=dict)  # that it waits for, or is meeting
    ending: Unwanted | None = None  # once it is known that nothing will come of it

    @property
    def inherited_ending(self) -> Unwanted | None:
        """Its own, or that of a row that it was split from."""
        return self.ending or (self.parent.inherited_ending if self.parent else None)

    @property
    def is_row(self) -> bool:
        """Whether it counts as one, which a question that a row asks does not."""
        siblings = self.parent.children if self.parent else None
        return not siblings or siblings.fork.are_rows

    @property
    def step(self) -> int:
        """Where it stands in a gate's line. A parent leaves its children's steps to them, so it
        stands after those, or they would wait for it at a gate while it waits for them."""
        return self.children.fork.until + 1 if self.children else self.item.step


@dataclass(slots=True)
class Children:
    """How far a task's `Fork` has got."""

    fork: Fork
    made: int = 0
    finished: int = 0
    size: int = 0  # of their results
    results: dict[int, list[Item]] = field(default_factory=dict)  # by the child's number


class Window:
    def __init__(self, spool: Spool) -> None:
        self._queue = spool.queued()
        self.queued = spool.count_queued()
        self.closed = len(spool) - self.queued
        self.rows: dict[int, OpenRow] = {}  # by position, the earliest admitted first
        self.tasks: set[Task] = set()
        self._parked: list[tuple[bytes, Task]] = []  # a heap of those that wait for room
        self.held_back = 0  # the tasks that wait for a demand
        self._bytes = 0
        self._calls = 0  # under way
        self._invocations = 0  # among those
        self._result_bytes: float = FIRST_GUESS_BYTES

    @property
    def is_empty(self) -> bool:
        return not self.rows and not self.queued

    def items(self) -> Iterator[Item]:
        """Those that are made, and have yet to end."""
        for task in self.tasks:
            if task.children and task.children.fork.are_rows:
                gathered = (item for items in task.children.results.values() for item in items)
                yield from (item for item in gathered if not item.status)
            elif task.is_row and not task.item.status:
                yield task.item

    def unfinished(self, weights: list[int]) -> int:
        """How many rows have yet to end, counting each that `n` is going to make."""
        rows = self.queued * weights[0]
        rows += sum(weights[item.step] for item in self.items())
        for task in self.tasks:
            if (children := task.children) and children.fork.are_rows:
                rows += (children.fork.children - children.made) * weights[task.item.step]
        return rows

    def may_admit(self, capacity: int) -> bool:
        if not self.queued or self._parked:
            return False
        return not self.rows or (len(self.tasks) <= capacity and self._used < WINDOW_BYTES)

    def admit(self) -> tuple[OpenRow, Queued]:
        queued = next(self._queue)
        self.queued -= 1
        row = self.rows[queued.position] = OpenRow(queued.position, queued.rank, queued.size)
        self._bytes += row.size
        return row, queued

    def close(self, row: OpenRow) -> None:
        del self.rows[row.position]
        self._bytes -= row.size
        self.closed += 1

    def may_go_on(self, task: Task, capacity: int) -> bool:
        """Whether a task may start, or call the user's code. Either can take much memory."""
        if self._has_room(capacity):
            return True
        if task.row is not next(iter(self.rows.values())):
            return False
        return not self._calls or self._calls + self.held_back < min(capacity, LEAST_CALLS)

    def is_unparking(self, capacity: int) -> bool:
        """Whether there is room for a task that waits for some."""
        return bool(self._parked) and self._has_room(capacity)

    def _has_room(self, capacity: int) -> bool:
        running = len(self.tasks) - len(self._parked)
        return running <= SLACK_TASKS * capacity and self._used < SLACK_BYTES * WINDOW_BYTES

    def park(self, task: Task) -> None:
        heapq.heappush(self._parked, (task.key, task))

    @property
    def first_parked(self) -> bytes | None:
        """The key of the earliest task that waits for room."""
        return self._parked[0][0] if self._parked else None

    def may_unpark(self, capacity: int) -> bool:
        return bool(self._parked) and self.may_go_on(self._parked[0][1], capacity)

    def unpark(self) -> Task:
        return heapq.heappop(self._parked)[1]

    def sent(self, call: Call) -> None:
        self._calls += 1
        self._invocations += isinstance(call, Invocation)

    def answered(self, call: Call, size: int) -> None:
        self._calls -= 1
        if isinstance(call, Invocation):
            self._invocations -= 1
            self._result_bytes = max(size, 0.9 * self._result_bytes)

    def measure(self, task: Task) -> None:
        """Count what its item has grown by."""
        self._bytes += task.item.size - task.size
        task.size = task.item.size

    def hold_results(self, parent: Task, size: int) -> None:
        """Count what a child has returned, until its parent goes on."""
        assert parent.children
        parent.children.size += size
        self._bytes += size

    def drop_results(self, parent: Task) -> None:
        """Its children have all returned, and it goes on."""
        assert parent.children
        self._bytes -= parent.children.size
        parent.children = None

    def remove(self, task: Task) -> None:
        self.tasks.remove(task)
        self._bytes -= task.size

    def clear(self) -> None:
        self.queued = 0
        self.rows.clear()
        self.tasks.clear()
        self._parked.clear()
        self.held_back = 0

    @property
    def _used(self) -> float:
        expected = self._invocations * self._result_bytes
        return self._bytes + expected + self.held_back * TASK_BYTES
