"""The backend for requests to local models, which a worker's engine answers."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import suppress

from pipeline.feedback.errors import PipelineError
from pipeline.records import Answer, Request, Usage
from pipeline.records.engine import Width
from pipeline.workers import Notice, Ready, Restart, Save, Saved, Submit, Withdraw, Worker
from pipeline.workers.base import ENGINE_CAPACITY

SAVE_SECONDS = 30.0  # between saves of the unfinished answers
STOP_SECONDS = 2.5  # to wait for them at a stop; the engine first ends its step


class EngineBackend:
    """The worker is started at the first request, so a finished job loads no model."""

    def __init__(
        self, start: Callable[[], Worker], on_event: Callable[[Notice | Restart], None]
    ) -> None:
        self.generated = 0
        self._start = start
        self._on_event = on_event
        self._worker: Worker | None = None
        self._unanswered: set[str] = set()
        self._held: set[str] = set()  # the requests whose KV stays until they are withdrawn
        self._saves_owed = 0
        self._started_at: float | None = None
        self._ready_at: float | None = None
        self._saved_at = time.monotonic()

    @property
    def capacity(self) -> int:
        return self._worker.capacity if self._worker else ENGINE_CAPACITY

    @property
    def width(self) -> Width:
        engines = max(self.capacity // ENGINE_CAPACITY, 1)
        full, efficient = self.usage.width
        return Width(engines * full, engines * efficient)

    @property
    def usage(self) -> Usage:
        return self._worker.usage if self._worker else Usage()

    def seconds(self) -> tuple[float, float]:
        """Seconds spent loading the model, and seconds since it loaded."""
        now = time.monotonic()
        ready = self._ready_at or now
        started = self._started_at or ready
        return ready - started, now - ready

    def submit(self, calls: list[Request]) -> None:
        if self._worker is None:
            self._started_at = time.monotonic()
            self._worker = self._start()
        self._unanswered.update(call.key for call in calls)
        self._held.update(call.key for call in calls if call.reuse)
        self._worker.send(Submit(list(calls)))

    def withdraw(self, keys: list[str]) -> None:
        if self._worker:
            self._unanswered.difference_update(keys)
            self._held.difference_update(keys)
            self._worker.send(Withdraw(list(keys)))

    def poll(self, timeout: float) -> list[Answer]:
        assert self._worker
        if time.monotonic() > self._saved_at + SAVE_SECONDS:
            self._save()
        answers = []
        for event in self._worker.poll(timeout):
            match event:
                case Answer() if event.key not in self._unanswered:
                    pass  # it was on its way when this run, or an earlier one, withdrew it
                case Answer(finish_reason="unfinished"):
                    answers.append(event)
                case Answer():
                    answers.append(event)
                    self._unanswered.remove(event.key)
                    self.generated += 1
                case Ready():
                    self._ready_at = self._ready_at or time.monotonic()
                case Saved():
                    self._saves_owed = max(self._saves_owed - 1, 0)
                case Restart():
                    self._saves_owed = 0
                    self._on_event(event)
                case Notice():
                    self._on_event(event)
        return answers

    def stop(self) -> list[Answer]:
        self._save()
        answers = []
        end = time.monotonic() + STOP_SECONDS
        with suppress(PipelineError):  # the engine's failure may be why the run is ending
            while self._saves_owed and time.monotonic() < end:
                answers += self.poll(end - time.monotonic())
        return answers

    def close(self) -> None:
        if self._worker:
            self.withdraw(list(self._unanswered | self._held))  # a resident engine outlives the run
            self._worker.close()

    def _save(self) -> None:
        assert self._worker
        self._saved_at = time.monotonic()
        self._saves_owed += 1
        self._worker.send(Save())
