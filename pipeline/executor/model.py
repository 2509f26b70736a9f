"""The backend for requests: an engine, behind a worker."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import suppress

from pipeline.feedback.errors import PipelineError
from pipeline.records import Answer, Request, Usage
from pipeline.workers import Notice, Ready, Restart, Saved, Worker
from pipeline.workers.base import ENGINE_CAPACITY

SAVE_SECONDS = 30.0  # between saves of the unfinished answers
STOP_SECONDS = 2.5  # to wait for them at a stop; the engine first ends its step


class ModelBackend:
    """The worker is started at the first request, so a finished job loads no model."""

    def __init__(
        self, start: Callable[[], Worker], on_event: Callable[[Notice | Restart], None]
    ) -> None:
        self._start, self._on_event = start, on_event
        self._worker: Worker | None = None
        self.generated = self._saves_owed = 0
        self._started: float | None = None
        self._ready: float | None = None
        self._saved = time.monotonic()

    @property
    def capacity(self) -> int:
        return self._worker.capacity if self._worker else ENGINE_CAPACITY

    @property
    def usage(self) -> Usage:
        return self._worker.usage if self._worker else Usage()

    def seconds(self) -> tuple[float, float]:
        """Seconds spent loading the model, and seconds since it loaded."""
        now = time.monotonic()
        ready = self._ready or now
        return ready - (self._started or ready), now - ready

    def submit(self, calls: list[Request]) -> None:
        if self._worker is None:
            self._started = time.monotonic()
            self._worker = self._start()
        self._worker.submit(calls)

    def poll(self, timeout: float) -> list[Answer]:
        assert self._worker
        if time.monotonic() > self._saved + SAVE_SECONDS:
            self._save()
        answers = []
        for event in self._worker.poll(timeout):
            match event:
                case Answer():
                    answers.append(event)
                    self.generated += event.finish_reason != "unfinished"
                case Ready():
                    self._ready = self._ready or time.monotonic()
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
        answers, end = list[Answer](), time.monotonic() + STOP_SECONDS
        with suppress(PipelineError):  # the engine's failure may be why the run is ending
            while self._saves_owed and (left := end - time.monotonic()) > 0:
                answers += self.poll(left)
        return answers

    def close(self) -> None:
        if self._worker:
            self._worker.close()

    def _save(self) -> None:
        assert self._worker
        self._saved, self._saves_owed = time.monotonic(), self._saves_owed + 1
        self._worker.save()
