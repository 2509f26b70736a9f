"""Runs the engine in a child process, and restarts it when it dies or hangs."""

from __future__ import annotations

import logging
from dataclasses import dataclass, replace

from tenacity import Retrying, retry_if_exception_type, stop_after_attempt, wait_exponential
from tenacity.wait import wait_base

from pipeline.feedback.errors import PipelineError, RunError
from pipeline.feedback.wording import size
from pipeline.records import Answer, EngineSettings, Usage
from pipeline.workers.backlog import Backlog, Death
from pipeline.workers.base import BackgroundWorker, total
from pipeline.workers.messages import (
    Check,
    Crash,
    Exited,
    Notice,
    Progress,
    Ready,
    Refused,
    Restart,
    Save,
    Saved,
    Submit,
    Withdraw,
)
from pipeline.workers.precautions import Precautions
from pipeline.workers.process import TICK, EngineProcess, ExitCause, Watchdog

log = logging.getLogger(__name__)

ATTEMPTS = 15  # in a row that settle no request
BACKOFF = wait_exponential(0.1, max=10)
# A GPU's bad spell can last minutes. These pauses add up to 26.
GPU_ATTEMPTS = 60
GPU_BACKOFF = wait_exponential(0.1, max=30)
SHRINK = 0.6  # of the memory beside the loaded model
LEAST_HEADROOM = 256 * 1024**2


class NoProgress(Exception):
    """The engine died before it answered anything."""


class GpuSpell(Exception):
    """The same, of an error of the GPU."""


@dataclass
class ChildState:
    """What is known of one child."""

    loaded: Usage | None = None  # as it was when the model had loaded
    answered: bool = False
    ended: bool = False
    retired: bool = False  # it was sound, and made way for one with fewer precautions
    crash: Crash | None = None
    cause: ExitCause | None = None  # when the cause is known before the end


class Supervisor(BackgroundWorker):
    def __init__(self, settings: EngineSettings) -> None:
        self._settings = self._original_settings = settings
        self._backlog = Backlog()
        self._precautions = Precautions(settings.prefill_step)
        self._past = Usage()
        self._ready = False
        self.running: list[str] = []  # the keys that the engine's next step may touch
        super().__init__()

    def _work(self) -> None:
        through_crashes = self._retrying(NoProgress, ATTEMPTS, BACKOFF)
        through_spells = self._retrying(GpuSpell, GPU_ATTEMPTS, GPU_BACKOFF)
        try:
            while True:
                through_crashes(through_spells, self._run_child)
        except NoProgress as error:
            raise RunError(
                f"The engine was started {ATTEMPTS} times and answered nothing. It last {error}."
            ) from None
        except GpuSpell as error:
            raise RunError(
                f"The GPU failed {GPU_ATTEMPTS} times in a row. The engine last {error}."
            ) from None

    def _retrying(self, failure: type[Exception], attempts: int, pauses: wait_base) -> Retrying:
        return Retrying(
            retry=retry_if_exception_type(failure),
            stop=stop_after_attempt(attempts),
            wait=pauses,
            sleep=self._sleep,
            reraise=True,
        )

    def _run_child(self) -> None:
        """Start a child, and see it through to its end."""
        child = ChildState()
        self.running = []
        try:
            process = EngineProcess(self._inbox.put)
        except OSError as error:
            raise NoProgress(f"could not start: {error}") from error
        try:
            self._serve(process, child)
        finally:
            process.close()
        self._past = self.usage
        if child.retired:
            self._backlog.take_back()
        else:
            self._recover(child, child.cause or process.exit_cause(child.crash))

    def _serve(self, process: EngineProcess, child: ChildState) -> None:
        watchdog = Watchdog(process.cpu_seconds)
        process.send(self._precautions.applied(self._settings))
        while not child.ended:
            if child.loaded and (requests := self._backlog.take()):
                process.send(Submit(requests))
            for message in self._receive(TICK):
                if isinstance(message, Progress | Notice):
                    watchdog.feed(step=child.loaded is not None)
                self._handle(message, process, child)
            if child.loaded and not self._backlog.in_engine:
                watchdog.feed(step=False)
            elif watchdog.is_hung() and not child.cause:
                child.cause = ExitCause(f"hung for {watchdog.silent:.0f} s")
                process.kill()

    def _handle(self, message: object, process: EngineProcess, child: ChildState) -> None:
        match message:
            case Submit(requests):
                self._backlog.add(requests)
            case Withdraw(keys):
                self._backlog.remove(keys)
                process.send(message)
            case Check():
                process.send(message)
            case Save() if child.loaded:
                process.send(message)
            case Save():
                self._emit(Saved())
            case Progress():
                self._advance(message, child)
            case Saved():
                self._emit(message)
                self._relax(process, child)  # now, since a restart loses only what is not saved
            case Notice() | Refused():
                self._emit(message)
            case Crash():
                log.error("The engine raised an exception.\n%s", message.traceback)
                child.crash = message
            case PipelineError() if child.loaded or self._settings == self._original_settings:
                raise message
            case PipelineError():  # the smaller budget is too small for the model
                self._settings = self._original_settings
                child.cause = ExitCause("could not load with less memory")
            case Exited():
                child.ended = True

    def _advance(self, progress: Progress, child: ChildState) -> None:
        child.loaded = child.loaded or progress.usage
        self.running = progress.running
        self.usage = total([self._past, progress.usage])
        if not self._ready:
            self._ready = True
            self._emit(Ready())
        events = [e for e in progress.events if isinstance(e, Notice) or e.key in self._backlog]
        child.answered |= self._backlog.mark_answered(e for e in events if isinstance(e, Answer))
        self._emit(*events)

    def _relax(self, process: EngineProcess, child: ChildState) -> None:
        if change := self._precautions.relax():
            self._emit(Restart(f"the GPU's errors have stopped, so {change}"))
            child.retired = True
            process.kill()

    def _recover(self, child: ChildState, cause: ExitCause) -> None:
        transient = cause.memory or bool(cause.gpu_error)
        if child.crash and not self._ready and not transient:
            raise RunError(f"The model could not be loaded: {child.crash.summary}")
        reason = f"it {cause.reason}"
        if cause.memory and child.loaded and not self._backlog.is_bisecting:
            reason += self._shrink(child.loaded)
        changes = self._precautions.tighten(cause.gpu_error) if cause.gpu_error else []
        self._emit(Restart("; ".join([reason, *changes])))
        if changes:  # which may be the cure, so no row is suspected yet
            self._backlog.take_back()
        elif culprit := self._backlog.blame(self.running, _death(child, cause)):
            self._settings = self._original_settings  # the budget was not at fault
            error = f"whenever it ran this row, the engine {cause.reason}"
            self._emit(Answer(culprit, finish_reason="error", error=error, transient=transient))
            return
        if not child.answered:
            raise GpuSpell(cause.reason) if cause.gpu_error else NoProgress(cause.reason)

    def _shrink(self, loaded: Usage) -> str:
        headroom = int((loaded.memory_budget_bytes - loaded.peak_memory_bytes) * SHRINK)
        if headroom < LEAST_HEADROOM:
            return ""
        budget = loaded.peak_memory_bytes + headroom
        self._settings = replace(self._settings, memory=budget)
        return f"; its budget is now {size(budget)}"


def _death(child: ChildState, cause: ExitCause) -> Death:
    if cause.gpu_error:
        return Death.GPU if child.answered else Death.SPELL
    return Death.KILL if cause.was_killed else Death.CRASH
