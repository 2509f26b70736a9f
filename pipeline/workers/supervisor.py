"""Runs the engine in a child process, and restarts it when it dies or hangs."""

from __future__ import annotations

import logging
from dataclasses import dataclass, replace
from functools import partial

from tenacity import Retrying, retry_if_exception_type, stop_after_attempt, wait_exponential

from pipeline.feedback.errors import PipelineError, RunError
from pipeline.feedback.wording import size
from pipeline.records import Answer, Constraint, EngineSettings, Model, Usage
from pipeline.workers import watchdog
from pipeline.workers.background import BackgroundWorker, Cancel, Check, Save, Submit
from pipeline.workers.backlog import Backlog
from pipeline.workers.base import Notice, Ready, Refused, Restart, Saved, total
from pipeline.workers.child import Crash, Progress
from pipeline.workers.process import GPU_FAULT, Death, EngineProcess, Exited

log = logging.getLogger(__name__)

ATTEMPTS = 15  # in a row that settle no request
BACKOFF = wait_exponential(0.1, max=10)
SHRINK = 0.6  # of the memory beside the loaded model
LEAST_HEADROOM = 256 * 1024**2


class NoProgress(Exception):
    """The engine died before it answered anything."""


@dataclass
class Life:
    """What is known of one child."""

    loaded: Usage | None = None  # as it was when the model had loaded
    answered: bool = False
    ended: bool = False
    crash: Crash | None = None
    death: Death | None = None  # when the cause is known before the end


class Supervisor(BackgroundWorker):
    def __init__(self, settings: EngineSettings) -> None:
        self._settings = self._asked = settings
        self._backlog = Backlog()
        self._past = Usage()
        self._ready = False
        self.running: list[str] = []  # the keys that the engine's next step may touch
        super().__init__()

    def check(self, model: Model, constraint: Constraint) -> None:
        self._inbox.put(Check(model, constraint))

    def _work(self) -> None:
        retrying = Retrying(
            retry=retry_if_exception_type(NoProgress),
            stop=stop_after_attempt(ATTEMPTS),
            wait=BACKOFF,
            sleep=self._sleep,
            reraise=True,
        )
        try:
            while True:
                retrying(self._live)
        except NoProgress as error:
            raise RunError(
                f"The engine was started {ATTEMPTS} times and answered nothing. It last {error}."
            ) from None

    def _live(self) -> None:
        """Start a child, and see it through to its end."""
        life, self.running = Life(), []
        try:
            process = EngineProcess(self._inbox.put)
        except OSError as error:
            raise NoProgress(f"could not start: {error}") from error
        try:
            self._serve(process, life)
        finally:
            process.close()
        self._past = self.usage
        self._recover(life, life.death or process.death(life.crash))

    def _serve(self, process: EngineProcess, life: Life) -> None:
        dog = watchdog.Watchdog(partial(watchdog.cpu_seconds, process.pid))
        process.send(self._settings)
        while not life.ended:
            if life.loaded and (requests := self._backlog.take()):
                process.send(Submit(requests))
            for message in self._receive(watchdog.TICK):
                if isinstance(message, Progress | Notice):
                    dog.feed(step=life.loaded is not None)
                self._handle(message, process, life)
            if life.loaded and not self._backlog.in_engine:
                dog.feed(step=False)
            elif dog.is_hung() and not life.death:
                life.death = Death(f"hung for {dog.silent:.0f} s")
                process.kill()

    def _handle(self, message: object, process: EngineProcess, life: Life) -> None:
        match message:
            case Submit(requests):
                self._backlog.add(requests)
            case Cancel(keys):
                self._backlog.remove(keys)
                process.send(message)
            case Check():
                process.send(message)
            case Save() if life.loaded:
                process.send(message)
            case Save():
                self._emit(Saved())
            case Progress():
                self._advance(message, life)
            case Notice() | Saved() | Refused():
                self._emit(message)
            case Crash():
                log.error("The engine raised an exception.\n%s", message.traceback)
                life.crash = message
            case PipelineError() if life.loaded or self._settings == self._asked:
                raise message
            case PipelineError():  # the smaller budget is too small for the model
                self._settings = self._asked
                life.death = Death("could not load with less memory")
            case Exited():
                life.ended = True

    def _advance(self, progress: Progress, life: Life) -> None:
        life.loaded = life.loaded or progress.usage
        self.running = progress.running
        self.usage = total([self._past, progress.usage])
        if not self._ready:
            self._ready = True
            self._emit(Ready())
        events = [e for e in progress.events if isinstance(e, Notice) or e.key in self._backlog]
        life.answered |= self._backlog.settle(e for e in events if isinstance(e, Answer))
        self._emit(*events)

    def _recover(self, life: Life, death: Death) -> None:
        on_gpu = GPU_FAULT.search(death.reason) and not self._settings.gpu_fault
        if life.crash and not self._ready and not death.memory and not on_gpu:
            raise RunError(f"The model could not be loaded: {life.crash.summary}")
        reason = f"it {death.reason}"
        if death.memory and life.loaded and not self._backlog.searching:
            reason += self._shrink(life.loaded)
        if on_gpu:  # the next engine does without the kernels that may have caused it
            self._asked = replace(self._asked, gpu_fault=True)
            self._settings = replace(self._settings, gpu_fault=True)
        self._emit(Restart(reason))
        if culprit := self._backlog.blame(self.running, death.outside):
            self._settings = self._asked  # the budget was not at fault
            error = f"whenever it ran this row, the engine {death.reason}"
            self._emit(Answer(culprit, finish_reason="error", error=error, transient=death.memory))
        elif not life.answered:
            raise NoProgress(death.reason)

    def _shrink(self, loaded: Usage) -> str:
        headroom = int((loaded.memory_budget_bytes - loaded.peak_memory_bytes) * SHRINK)
        if headroom < LEAST_HEADROOM:
            return ""
        budget = loaded.peak_memory_bytes + headroom
        self._settings = replace(self._settings, memory=budget)
        return f"; its budget is now {size(budget)}"
