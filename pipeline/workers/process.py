"""The engine's process, as its supervisor sees it: its messages, its hangs and why it ended."""

from __future__ import annotations

import re
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from queue import SimpleQueue

import psutil

from pipeline.system import gpu_errors
from pipeline.system.children import ConnectedChild, Died, Stopwatch
from pipeline.workers.messages import ChildMessage, Crash, Exited, decode

# Waking a reader costs the child more than writing to it, so reports are left to gather.
GATHER_SECONDS = 0.03
TICK = 1.0  # seconds between the watchdog's looks
PATIENCE = 60.0  # seconds with no report and no use of the CPU
BUSY_FACTOR = 30  # an engine that is computing gets this many times as long
SLOW_FACTOR = 10  # and any engine gets this many times its slowest step
# How the C++ runtimes of macOS and of Linux begin to report an exception that nothing caught.
_UNCAUGHT = re.compile(r"(libc\+\+abi: terminating|terminate called).*", re.DOTALL)


@dataclass(frozen=True, slots=True)
class ExitCause:
    reason: str  # completes "the engine ..."
    memory: bool = False
    was_killed: bool = False  # by a signal that anyone could have sent
    gpu_error: str | None = None  # its whole text


class EngineProcess:
    """Delivers what the child sends, from a thread of its own, and then `Exited`."""

    def __init__(self, deliver: Callable[[ChildMessage], None]) -> None:
        self._oom_kills = _oom_kills()
        self._output = b""
        self._outbox: SimpleQueue[object] = SimpleQueue()
        self._child = ConnectedChild("pipeline.workers.child", self._keep_output)
        self._threads = [
            threading.Thread(target=self._write, daemon=True),
            threading.Thread(target=self._read, args=[deliver], daemon=True),
        ]
        for thread in self._threads:
            thread.start()

    def send(self, message: object) -> None:
        """Never blocks, whatever state the child is in."""
        self._outbox.put(message)

    def kill(self) -> None:
        self._child.kill()

    def close(self) -> None:
        self._child.kill()
        self._outbox.put(None)
        for thread in self._threads:
            thread.join(timeout=5)
        self._child.close()

    def cpu_seconds(self) -> float:
        """With that of its children, since an engine is idle while one of them tries a kernel."""
        seconds = 0.0
        with suppress(psutil.Error):
            engine = psutil.Process(self._child.process.pid)
            for process in engine, *engine.children(recursive=True):
                with suppress(psutil.Error):  # it has just ended
                    seconds += sum(process.cpu_times()[:2])
        return seconds

    def exit_cause(self, crash: Crash | None) -> ExitCause:
        """Why it ended, once it is closed."""
        death = self._child.death()
        if death.code == -signal.SIGKILL and not crash and self._was_killed_for_memory():
            return ExitCause(
                "was killed, probably for lack of memory", memory=True, was_killed=True
            )
        if death.was_killed and not crash:
            return ExitCause(f"was killed by {signal.Signals(-death.code).name}", was_killed=True)
        words = crash.summary if crash else self._last_words()
        gpu_error = words if gpu_errors.is_gpu_error(words) else None
        brief = " ".join(words.split())[:300]
        if gpu_errors.is_out_of_memory(words):
            return ExitCause(f"ran out of memory ({brief})", memory=True, gpu_error=gpu_error)
        if crash:
            return ExitCause(f"raised {brief}", gpu_error=gpu_error)
        how = f"{death}: {brief}" if brief else str(death)
        return ExitCause(f"crashed ({how})", gpu_error=gpu_error)

    def _last_words(self) -> str:
        output = self._output.decode(errors="replace").strip()
        if uncaught := _UNCAUGHT.search(output):  # which may take many lines
            return uncaught[0]
        return "\n".join(output.splitlines()[-2:])[-300:]

    def _was_killed_for_memory(self) -> bool:
        return self._oom_kills is None or _oom_kills() != self._oom_kills

    def _write(self) -> None:
        for message in iter(self._outbox.get, None):
            self._child.send(message)

    def _read(self, deliver: Callable[[ChildMessage], None]) -> None:
        try:
            with suppress(Died):
                while True:
                    deliver(decode(self._child.receive()))
                    if not self._child.poll(0):
                        time.sleep(GATHER_SECONDS)
        finally:
            deliver(Exited())

    def _keep_output(self, line: bytes) -> None:
        """Native code says why it aborts only on stderr."""
        self._output = (self._output + line)[-65536:]


class Watchdog:
    """Tells a hung engine from a slow step."""

    def __init__(
        self, cpu: Callable[[], float], clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.silent = 0.0  # seconds since the last sign of life
        self._idle = 0.0  # how many of the last of those used no CPU
        self._slowest = 0.0
        self._cpu = cpu
        self._used = cpu()
        self._stopwatch = Stopwatch(TICK, clock)
        self._looked_at = 0.0

    def feed(self, step: bool) -> None:
        """There is a sign of life. `step` says that it ends a step, and not loading or waiting."""
        if step:
            self._slowest = max(self._slowest, self.silent)
        self.silent = self._idle = 0.0

    def is_hung(self) -> bool:
        passed = self._stopwatch.read() - self._looked_at
        if passed < TICK:
            return False
        self._looked_at += passed
        self.silent += passed
        used_before = self._used
        self._used = self._cpu()
        # Feeding a GPU takes little CPU, but more than a sleeping thread's timers do.
        if self._used - used_before > passed / 50:
            self._idle = 0.0
        else:
            self._idle += passed
        patience = max(PATIENCE, SLOW_FACTOR * self._slowest)
        return self._idle > patience or self.silent > max(patience, BUSY_FACTOR * PATIENCE)


def _oom_kills() -> int | None:
    """How many processes Linux has killed for memory. macOS keeps no such count."""
    with suppress(OSError):
        if found := re.search(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(), re.MULTILINE):
            return int(found[1])
    return None
