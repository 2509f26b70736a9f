"""An engine in the caller's own thread, for tests, debuggers and profilers."""

from __future__ import annotations

import time

from pipeline.records import Constraint, Engine, Model, Request, Usage
from pipeline.workers.base import ENGINE_CAPACITY, refusals
from pipeline.workers.messages import Event, Notice, Ready, Saved


class InlineWorker:
    """Generates only while it is polled, and shares its engine's fate."""

    capacity = ENGINE_CAPACITY

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._events: list[Event] = [Ready()]

    @property
    def usage(self) -> Usage:
        return self._engine.usage

    def check(self, model: Model, constraint: Constraint) -> None:
        self._events += refusals(self._engine, model, constraint)

    def submit(self, requests: list[Request]) -> None:
        self._engine.submit(requests)

    def cancel(self, keys: list[str]) -> None:
        self._engine.cancel(keys)

    def save(self) -> None:
        self._events += [*self._engine.unfinished(), Saved()]

    def poll(self, timeout: float) -> list[Event]:
        events, self._events = self._events, []
        end = time.monotonic() + timeout
        while not events and self._engine.pending:
            events += self._engine.step()
            if time.monotonic() >= end:
                break
        return [*events, *map(Notice, self._engine.notices())]

    def close(self) -> None:
        """There is nothing to stop."""
