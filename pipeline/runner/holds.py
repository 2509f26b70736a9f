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

    def note_answer(self, task: Task, request: Request, sent_key: str | None) -> None:
        """Rows that ask the same share one request, whose key only the first of them is given."""
        if request.reuse and sent_key:
            self._held.setdefault(task, {})[sent_key] = request.reuse.until
        held = self._held.get(task, {})
        for key, until in list(held.items()):
            if until <= task.item.step:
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
