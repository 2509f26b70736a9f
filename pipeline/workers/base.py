"""The interface of a worker, and what the workers that have a thread of their own share."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from queue import SimpleQueue
from typing import Protocol

from pipeline.records import Usage
from pipeline.system.threads import Closed, drain
from pipeline.workers.messages import Command, Event

ENGINE_CAPACITY = 4096  # the requests that one engine should have to choose from
CLOSING_SECONDS = 1.0
_COUNTS = ("prompt", "prompt_computed", "completion", "drafted", "draft_accepted", "steps")


class Worker(Protocol):
    """Holds an engine, and answers each submitted request once, unless it is withdrawn."""

    @property
    def usage(self) -> Usage:
        """Totals over every restart and machine."""

    @property
    def capacity(self) -> int:
        """How many unanswered requests keep it busy. It may change during a run."""

    def send(self, command: Command) -> None:
        """Never waits, and may come before `Ready`. Commands take effect in order."""

    def poll(self, timeout: float) -> list[Event]:
        """What has happened, waiting up to `timeout` seconds for something to.

        Raises `JobError` or `RunError` once it cannot go on, after all earlier events.
        """

    def close(self) -> None:
        """Stop at once, dropping what is unanswered."""


class BackgroundWorker(ABC):
    """Keeps its engines fed and alive while the run is busy with a commit or a slow step.

    Its state belongs to one thread of its own, which is reached through two queues.
    """

    def __init__(self) -> None:
        self.usage = Usage()
        self.capacity = ENGINE_CAPACITY
        self._inbox: SimpleQueue[object] = SimpleQueue()
        self._events: SimpleQueue[list[Event]] = SimpleQueue()
        self._failure: Exception | None = None
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._main, daemon=True)
        self._thread.start()

    def send(self, command: Command) -> None:
        self._inbox.put(command)

    def poll(self, timeout: float) -> list[Event]:
        if self._failure and self._events.empty():
            raise self._failure
        return [event for events in drain(self._events, max(timeout, 0)) for event in events]

    def close(self) -> None:
        self._closed.set()
        self._inbox.put(None)
        self._thread.join(CLOSING_SECONDS)

    @abstractmethod
    def _work(self) -> None:
        """Serve the inbox until `Closed` is raised. Any other exception reaches `poll`."""

    def _main(self) -> None:
        try:
            self._work()
        except Closed:
            pass
        except Exception as error:
            self._failure = error
            self._events.put([])  # which ends a `poll` that is waiting

    def _emit(self, *events: Event) -> None:
        if events:
            self._events.put(list(events))

    def _receive(self, timeout: float) -> list[object]:
        messages = drain(self._inbox, timeout)
        if self._closed.is_set():
            raise Closed
        return messages

    def _sleep(self, seconds: float) -> None:
        if self._closed.wait(seconds):
            raise Closed


def since(earlier: Usage, now: Usage) -> Usage:
    """The counts that one engine has added. Memory is as it is now."""
    counts = {name: getattr(now, name) - getattr(earlier, name) for name in _COUNTS}
    return replace(now, **counts, rounds=dict(Counter(now.rounds) - Counter(earlier.rounds)))


def total(usages: Iterable[Usage]) -> Usage:
    """Counts add up. Memory is that of the largest engine."""
    result = Usage()
    for usage in usages:
        for name in _COUNTS:
            setattr(result, name, getattr(result, name) + getattr(usage, name))
        result.rounds = dict(Counter(result.rounds) + Counter(usage.rounds))
        result.peak_memory_bytes = max(result.peak_memory_bytes, usage.peak_memory_bytes)
        result.width = max(result.width, usage.width)
        result.kv_bytes_per_token = max(result.kv_bytes_per_token, usage.kv_bytes_per_token)
        result.memory_budget_bytes = usage.memory_budget_bytes or result.memory_budget_bytes
    return result
