"""Where rows wait for earlier ones. Answers come in any order; decisions must not depend on it."""

from __future__ import annotations

import heapq
import math

from pipeline.runner.window import OpenRow, Task
from pipeline.steps.base import Step
from pipeline.steps.groups import GroupStep
from pipeline.steps.plan import Plan
from pipeline.store import Event, NewOutcome

MOST_RELEASED = 256  # at once


class Line:
    """The tasks that have yet to get past one step, in input order."""

    def __init__(self, step: int) -> None:
        self.step = step
        self._keys: list[bytes] = []  # a heap, which may hold those of tasks that have left
        self._tasks: dict[bytes, Task] = {}

    def join(self, task: Task) -> None:
        heapq.heappush(self._keys, task.key)
        self._tasks[task.key] = task

    def leave(self, task: Task) -> None:
        self._tasks.pop(task.key, None)

    def first(self) -> Task | None:
        while self._keys:
            task = self._tasks.get(self._keys[0])
            if task and task.step <= self.step:
                return task
            self._tasks.pop(heapq.heappop(self._keys), None)
        return None


class Gate(Line):
    """Gives tasks their turns at a step that `is_ordered`."""

    def __init__(self, step: Step) -> None:
        super().__init__(step.number)
        self._ordered = step
        self._due: list[Task] = []

    def release(self, flush: bool) -> list[Task]:
        """The tasks that must go on next. Only a `flush` releases less than the step's batch."""
        while (task := self.first()) and task.turn and task.step == self.step:
            self.leave(task)
            self._due.append(task)
        if not self._due or (len(self._due) < self._ordered.batch_size and not flush):
            return []
        batch = self._due[:MOST_RELEASED]
        del self._due[:MOST_RELEASED]
        self._ordered.look_ahead([task.turn for task in batch if task.turn])
        for task in batch:
            task.turn = None
        return batch


Ending = tuple[NewOutcome, list[Event], OpenRow]


class Target(Line):
    """A job's `target`. It takes outcomes in input order, so that the same rows always count."""

    def __init__(self, plan: Plan, wanted: int, kept: int) -> None:
        super().__init__(len(plan.steps))
        self._wanted = wanted
        self.kept = kept
        self.held: list[tuple[bytes, Ending]] = []  # a heap
        chooses = any(isinstance(step, GroupStep) for step in plan.steps)
        self._best_yield = 1 if chooses else plan.weights[0]
        self._most_kept = plan.weights[0] if plan.final_weights else math.inf  # of an input row

    @property
    def is_reached(self) -> bool:
        return self.kept >= self._wanted

    def has_room_for(self, rows: int) -> bool:
        """Whether so many input rows fit even if all are kept, so that their order is moot."""
        return self.kept + rows * self._most_kept <= self._wanted

    def rows_wanted(self, closed: int) -> float:
        """As many input rows as should reach it, and few until their yield is known."""
        row_yield = (self.kept + self._best_yield) / (closed + 1)
        return min((self._wanted - self.kept) / row_yield, 64 + 2 * closed)

    def hold(self, ending: Ending) -> None:
        heapq.heappush(self.held, (ending[0].sort_key, ending))

    def release(self) -> Ending | None:
        """The earliest outcome, if no task can have an earlier one."""
        first = self.first()
        if not self.held or (first and first.item.sort_key <= self.held[0][0]):
            return None
        return heapq.heappop(self.held)[1]
