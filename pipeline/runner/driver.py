"""Carries requests from a walk to a worker, and answers back through the store."""

from __future__ import annotations

import time
from collections.abc import Callable

from pipeline.feedback.summary import Summary
from pipeline.records import Answer, Usage
from pipeline.runner.counts import count_rows
from pipeline.runner.walk import SLICE_SECONDS, Walk
from pipeline.workers import Notice, Ready, Restart, Worker
from pipeline.workers.base import WINDOW


class Driver:
    """The worker is started at the first request, so a finished job loads no model."""

    def __init__(self, walk: Walk, start: Callable[[], Worker]) -> None:
        self.walk, self._start = walk, start
        self.worker: Worker | None = None
        self.generated = 0
        self._started: float | None = None
        self._ready: float | None = None

    def turn(self) -> list[Notice | Restart]:
        """Work or wait for a fraction of a second. Returns what the user should hear."""
        window = self.worker.capacity if self.worker else WINDOW
        if requests := self.walk.advance(window):
            if self.worker is None:
                self._started = time.monotonic()
                self.worker = self._start()
            self.worker.submit(requests)
        if self.worker is None or self.walk.done:
            return []
        events = self.worker.poll(0 if self.walk.is_busy(window) else SLICE_SECONDS)
        answers = [event for event in events if isinstance(event, Answer)]
        self.walk.plan.context.answers.put_answers(answers)
        self.generated += len(answers)
        for answer in answers:
            self.walk.answer(answer)
        if self._ready is None and any(isinstance(event, Ready) for event in events):
            self._ready = time.monotonic()
        return [event for event in events if isinstance(event, Notice | Restart)]

    def count(self, summary: Summary) -> None:
        """Bring a summary up to this moment."""
        count_rows(summary, self.walk)
        usage, now = self.worker.usage if self.worker else Usage(), time.monotonic()
        summary["requests"]["generated"] = self.generated
        summary["tokens"] = {name: getattr(usage, name) for name in summary["tokens"]}
        summary["peak_memory_bytes"] = usage.peak_memory_bytes
        ready = self._ready or now
        summary["seconds"]["load"] = round(ready - (self._started or ready), 3)
        summary["seconds"]["generate"] = round(now - ready, 3)

    def close(self) -> None:
        if self.worker:
            self.worker.close()
