"""Where rows wait for earlier ones. Answers come in any order; decisions must not depend on it."""

from __future__ import annotations

import heapq

from pipeline.runner.window import Task
from pipeline.steps.base import Step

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

    def may_pass(self, task: Task) -> bool:
        """Whether the first in line may take its turn now."""
        return True

    def release(self, flush: bool) -> list[Task]:
        """The tasks that must go on next. Only a `flush` releases less than the step's batch."""
        while (task := self.first()) and task.turn and task.step == self.step:
            if not self.may_pass(task):
                break
            self.leave(task)
            self._due.append(task)
        if not self._due or (len(self._due) < self._ordered.batch_size and not flush):
            return []
        batch = self._due[:MOST_RELEASED]
        del self._due[:MOST_RELEASED]
        self._ordered.look_ahead([task.turn for task in batch if task.turn and not task.ending])
        for task in batch:
            task.turn = None
        return batch
