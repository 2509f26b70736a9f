"""What the next engine does differently after errors of the GPU, and when it stops doing so."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import replace

from pipeline.records import EngineSettings
from pipeline.system import gpu_errors

FAULTS = 2  # that a kernel could have caused, before the engine does without ours
CALM_SECONDS = 20 * 60.0  # with no error, before one precaution is dropped
FIRST_STEP = 256  # in place of `auto`, which measures no less
LEAST_STEP = 32


class Precautions:
    """The watchdog strikes mostly while the display is in use, so an evening's errors should not
    slow the whole night."""

    def __init__(
        self, prefill_step: int | None, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._steps = [prefill_step]  # the job's own, and each smaller one up to that in use
        self._faults = 0
        self._clock, self._calm_since = clock, clock()

    def applied(self, settings: EngineSettings) -> EngineSettings:
        without_kernels = settings.gpu_fault or self._faults >= FAULTS
        return replace(settings, prefill_step=self._steps[-1], gpu_fault=without_kernels)

    def tighten(self, error: str) -> list[str]:
        """Takes note of a GPU error, and says what changes because of it."""
        self._calm_since = self._clock()
        changes = []
        step = self._steps[-1]
        if gpu_errors.is_from_watchdog(error) and (step is None or step > LEAST_STEP):
            self._steps.append(max(step // 2, LEAST_STEP) if step else FIRST_STEP)
            changes.append(self._describe_step())
        if gpu_errors.may_be_from_kernel(error):
            self._faults += 1
            if self._faults == FAULTS:
                changes.append("it now does without our Metal kernels")
        return changes

    def relax(self) -> str | None:
        """Drops one precaution if the GPU has been calm, and says which."""
        if self._clock() < self._calm_since + CALM_SECONDS:
            return None
        self._calm_since = self._clock()
        if self._faults > FAULTS:  # they went on without the kernels, so those were not the cause
            self._faults = 0
            return "it uses our Metal kernels again"
        if len(self._steps) > 1:
            self._steps.pop()
            return self._describe_step()
        return None

    def _describe_step(self) -> str:
        return f"prefill_step is now {self._steps[-1] or 'auto'}"
