"""An engine that stays loaded between the runs of one process, and serves one at a time."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, replace

from pipeline.feedback.errors import JobError
from pipeline.records import Answer, EngineSettings, Request, Usage
from pipeline.workers.base import LocalWorker, Worker, since
from pipeline.workers.local import start_local
from pipeline.workers.messages import Event, Ready, Refused


@dataclass
class _Engine:
    settings: EngineSettings
    worker: LocalWorker
    is_ready: bool = False  # a run may be interrupted while it loads

    def serves(self, wanted: EngineSettings) -> bool:
        """Whether it has these models, under the same `run` settings."""
        ours = self.settings
        if wanted.draft and wanted.models[0] != ours.models[0]:  # a draft is the first model's
            return False
        rest = replace(
            wanted, models=ours.models, constraints=ours.constraints, secrets=ours.secrets
        )
        return set(wanted.models) <= set(ours.models) and rest == ours

    def poll(self, timeout: float) -> list[Event]:
        events = self.worker.poll(timeout)
        self.is_ready |= any(isinstance(each, Ready) for each in events)
        return events

    def catch_up(self) -> bool:
        """Drop what it has said since the last run. False if it has failed for good."""
        try:
            self.poll(0)
            self.poll(0)  # a failure is raised only once the events before it are read
        except Exception:
            return False
        return True


class Resident:
    """Holds the idle engine. A run in another thread finds none, and starts its own."""

    def __init__(self) -> None:
        self._idle: deque[_Engine] = deque()  # whose `pop` gives each to only one thread
        os.register_at_fork(after_in_child=self._idle.clear)  # a fork has none of its threads

    def lease(self, settings: EngineSettings) -> Worker:
        """A worker for one run, whose `close` leaves the model loaded."""
        if engine := self._take():
            if engine.serves(settings) and engine.catch_up():
                for model, constraint in settings.constraints:
                    engine.worker.check(model, constraint)
                return _Lease(engine, settings, self._keep)
            engine.worker.close()
        return _Lease(_Engine(settings, start_local(settings)), settings, self._keep)

    def unload(self) -> None:
        while engine := self._take():
            engine.worker.close()

    def _take(self) -> _Engine | None:
        with suppress(IndexError):
            return self._idle.pop()
        return None

    def _keep(self, engine: _Engine) -> None:
        self.unload()
        self._idle.append(engine)


class _Lease:
    """Shows a run only its own answers and usage, and takes its requests back when it ends."""

    def __init__(
        self, engine: _Engine, settings: EngineSettings, give_back: Callable[[_Engine], None]
    ) -> None:
        self._engine, self._worker, self._give_back = engine, engine.worker, give_back
        self._before = deepcopy(engine.worker.usage)
        self._constraints = {constraint for _, constraint in settings.constraints}
        self._unanswered: set[str] = set()
        self._owes_ready = engine.is_ready

    @property
    def usage(self) -> Usage:
        return since(self._before, self._worker.usage)

    @property
    def capacity(self) -> int:
        return self._worker.capacity

    def submit(self, requests: list[Request]) -> None:
        self._unanswered.update(request.key for request in requests)
        self._worker.submit(requests)

    def cancel(self, keys: list[str]) -> None:
        self._unanswered.difference_update(keys)
        self._worker.cancel(keys)

    def save(self) -> None:
        self._worker.save()

    def poll(self, timeout: float) -> list[Event]:
        if self._owes_ready:
            self._owes_ready = False
            return [Ready()]
        events: list[Event] = []
        for event in self._engine.poll(timeout):
            match event:
                case Refused(constraint, reason) if constraint in self._constraints:
                    raise JobError(reason)
                case Answer() if event.key not in self._unanswered:
                    continue  # it was on its way when an earlier run ended
                case Answer() if event.finish_reason != "unfinished":
                    self._unanswered.remove(event.key)
            events.append(event)
        return events

    def close(self) -> None:
        self.cancel(list(self._unanswered))
        self._give_back(self._engine)


resident = Resident()
