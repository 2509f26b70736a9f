"""The engine's process, seen from its parent: start, talk, kill, cause of its end."""

from __future__ import annotations

import os
import re
import signal
import subprocess
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from queue import SimpleQueue

from pipeline.system.children import ConnectedChild, describe_exit, was_killed
from pipeline.workers.messages import ChildMessage, Crash, Exited, decode

# Waking a reader costs the child more than writing to it, so reports are left to gather.
GATHER_SECONDS = 0.03
OUT_OF_MEMORY = re.compile(
    r"MemoryError|out ?of ?memory|insufficient memory|bad_alloc|(unable|failed) to allocate"
    r"|cannot allocate|metal::malloc|resource limit",
    re.IGNORECASE,
)
GPU_FAULT = re.compile(
    r"GPU (Address Fault|Hang|Timeout)|CallbackError(PageFault|Hang|Timeout)"
    r"|build metal library|custom_kernel_paged"
)


@dataclass(frozen=True, slots=True)
class ExitCause:
    reason: str  # completes "the engine ..."
    memory: bool = False
    was_killed: bool = False  # by a signal that anyone could have sent


class EngineProcess:
    """Delivers what the child sends, from a thread of its own, and then `Exited`."""

    def __init__(self, deliver: Callable[[ChildMessage], None]) -> None:
        self._oom_kills = _oom_kills()
        self._output = b""
        self._outbox: SimpleQueue[object] = SimpleQueue()
        self._child = ConnectedChild("pipeline.workers.child", subprocess.PIPE)
        self._connection = self._child.connection
        self.pid = self._child.process.pid
        self._threads = [
            threading.Thread(target=job, daemon=True)
            for job in (self._write, lambda: self._read(deliver), self._keep_output)
        ]
        for thread in self._threads:
            thread.start()

    def send(self, message: object) -> None:
        """Never blocks, whatever state the child is in."""
        self._outbox.put(message)

    def kill(self) -> None:
        self._child.kill()

    def close(self) -> None:
        self._child.close()
        self._outbox.put(None)
        for thread in self._threads:
            thread.join(timeout=5)
        self._connection.close()

    def exit_cause(self, crash: Crash | None) -> ExitCause:
        """Why it ended, once it is closed."""
        code = self._child.process.returncode
        if code == -signal.SIGKILL and not crash and self._was_killed_for_memory():
            return ExitCause(
                "was killed, probably for lack of memory", memory=True, was_killed=True
            )
        if was_killed(code) and not crash:
            return ExitCause(f"was killed by {signal.Signals(-code).name}", was_killed=True)
        lines = self._output.decode(errors="replace").strip().splitlines()
        words = crash.summary if crash else " ".join(line.strip() for line in lines[-2:])[-300:]
        if OUT_OF_MEMORY.search(words):
            return ExitCause(f"ran out of memory ({words})", memory=True)
        if crash:
            return ExitCause(f"raised {words}")
        how = describe_exit(code)
        return ExitCause(f"crashed ({how}: {words})" if words else f"crashed ({how})")

    def _was_killed_for_memory(self) -> bool:
        return self._oom_kills is None or _oom_kills() != self._oom_kills

    def _write(self) -> None:
        with suppress(OSError):
            while (message := self._outbox.get()) is not None:
                self._connection.send(message)

    def _read(self, deliver: Callable[[ChildMessage], None]) -> None:
        try:
            with suppress(EOFError, OSError):
                while True:
                    deliver(decode(self._connection.recv_bytes()))
                    if not self._connection.poll():
                        time.sleep(GATHER_SECONDS)
        finally:
            deliver(Exited())

    def _keep_output(self) -> None:
        """Native code says why it aborts only on stderr."""
        assert self._child.process.stdout
        with self._child.process.stdout as output:
            while chunk := os.read(output.fileno(), 65536):
                self._output = (self._output + chunk)[-4096:]


def _oom_kills() -> int | None:
    """How many processes Linux has killed for memory. macOS keeps no such count."""
    with suppress(OSError):
        if found := re.search(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(), re.MULTILINE):
            return int(found[1])
    return None
