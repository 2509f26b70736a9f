"""Tells a hung engine from a slow step, and from a machine that slept."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import suppress

import psutil

TICK = 1.0  # seconds between looks
PATIENCE = 60.0  # seconds with no report and no use of the CPU
BUSY_FACTOR = 30  # an engine that is computing gets this many times as long
SLOW_FACTOR = 10  # and any engine gets this many times its slowest step


def cpu_seconds(pid: int) -> float:
    """With that of its children, since an engine is idle while one of them tries a kernel."""
    seconds = 0.0
    with suppress(psutil.Error):
        engine = psutil.Process(pid)
        for process in engine, *engine.children(recursive=True):
            with suppress(psutil.Error):  # it has just ended
                seconds += sum(process.cpu_times()[:2])
    return seconds


class Watchdog:
    """Counts only the time that it sees pass, so that a night's sleep counts as two ticks."""

    def __init__(
        self, cpu: Callable[[], float], clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._cpu, self._clock = cpu, clock
        self._looked, self._used = clock(), cpu()
        self._slowest = 0.0
        self.silent = self._idle = 0.0

    def feed(self, step: bool) -> None:
        """There is a sign of life. `step` says that it ends a step, and not loading or waiting."""
        if step:
            self._slowest = max(self._slowest, self.silent)
        self.silent = self._idle = 0.0

    def is_hung(self) -> bool:
        now = self._clock()
        if now - self._looked < TICK:
            return False
        passed, self._looked = min(now - self._looked, 2 * TICK), now
        used, self._used = self._used, self._cpu()
        self.silent += passed
        # Feeding a GPU takes little CPU, but more than a sleeping thread's timers do.
        self._idle = 0.0 if self._used - used > passed / 50 else self._idle + passed
        patience = max(PATIENCE, SLOW_FACTOR * self._slowest)
        return self._idle > patience or self.silent > max(patience, BUSY_FACTOR * PATIENCE)
