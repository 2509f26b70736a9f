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

from pipeline.system import gpu_errors
from pipeline.system.children import ConnectedChild, describe_exit, was_killed
from pipeline.workers.messages import ChildMessage, Crash, Exited, decode

# Waking a reader costs the child more than writing to it, so reports are left to gather.
GATHER_SECONDS = 0.03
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
        words = crash.summary if crash else self._last_words()
        gpu_error = words if gpu_errors.is_gpu_error(words) else None
        brief = " ".join(words.split())[:300]
        if gpu_errors.is_out_of_memory(words):
            return ExitCause(f"ran out of memory ({brief})", memory=True, gpu_error=gpu_error)
        if crash:
            return ExitCause(f"raised {brief}", gpu_error=gpu_error)
        how = f"{describe_exit(code)}: {brief}" if brief else describe_exit(code)
        return ExitCause(f"crashed ({how})", gpu_error=gpu_error)

    def _last_words(self) -> str:
        output = self._output.decode(errors="replace").strip()
        if uncaught := _UNCAUGHT.search(output):  # which may take many lines
            return uncaught[0]
        return "\n".join(output.splitlines()[-2:])[-300:]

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
                self._output = (self._output + chunk)[-65536:]


def _oom_kills() -> int | None:
    """How many processes Linux has killed for memory. macOS keeps no such count."""
    with suppress(OSError):
        if found := re.search(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(), re.MULTILINE):
            return int(found[1])
    return None
