"""Tells the engine when no later step of an open row wants the KV that it holds for a request."""

from __future__ import annotations

from pipeline.executor import Executor
from pipeline.records import Request
from pipeline.runner.window import Task
from pipeline.steps.item import Item


class Holds:
    """The answered requests that had a `reuse`, by the task that may still make use of each."""

    def __init__(self, executor: Executor[Task]) -> None:
        self._executor = executor
        self._held: dict[Task, dict[str, int]] = {}  # each request's key, with its `until`

    def note_answer(self, task: Task, request: Request, was_sent: bool) -> None:
        if request.reuse and was_sent:
            holder = task.parent if request.reuse.is_for_samples and task.parent else task
            self._held.setdefault(holder, {})[request.key] = request.reuse.until
        self._release(task, task.item.step)

    def note_unwanted(self, task: Task) -> None:
        """Once one sample is not asked, no later one is."""
        if task.parent:
            self._release(task.parent, task.item.step)

    def _release(self, task: Task, step: int) -> None:
        held = self._held.get(task, {})
        for key, until in list(held.items()):
            if until <= step:
                del held[key]
                self._executor.release(key)

    def note_end(self, task: Task, results: list[Item]) -> None:
        """A parent takes over for a child that goes on, and for a sample, which has siblings."""
        held = self._held.pop(task, None)
        if not held:
            return
        parent = task.parent
        is_sample = parent and parent.children and not parent.children.fork.stored
        if parent and (is_sample or any(not item.status for item in results)):
            self._held.setdefault(parent, {}).update(held)
        else:
            for key in held:
                self._executor.release(key)
