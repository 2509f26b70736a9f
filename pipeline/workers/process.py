"""One life of the engine's process, seen from its parent: start, talk, kill, cause of death."""

from __future__ import annotations

import os
import re
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from queue import SimpleQueue

from pipeline.system.tether import Tethered
from pipeline.workers.child import Crash, decode

# Waking a reader costs the child more than writing to it, so reports are left to gather.
GATHER_SECONDS = 0.03
BUFFER_BYTES = 1024**2  # macOS's default of 8 KB would make the child wait meanwhile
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
class Exited:
    """The last message from a process."""


@dataclass(frozen=True, slots=True)
class Death:
    reason: str  # completes "the engine ..."
    memory: bool = False
    outside: bool = False  # by a signal that anyone could have sent


class EngineProcess:
    """Delivers what the child sends, from a thread of its own, and then `Exited`."""

    def __init__(self, deliver: Callable[[object], None]) -> None:
        ours, theirs = socket.socketpair()
        theirs.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, BUFFER_BYTES)
        ours.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, BUFFER_BYTES)
        for end in (ours, theirs):
            end.setblocking(True)  # whatever socket.setdefaulttimeout() has said
        self._connection = Connection(ours.detach())
        self._oom_kills = _oom_kills()
        self._output = b""
        self._outbox: SimpleQueue[object] = SimpleQueue()
        program = "from pipeline.workers.child import main; main()"
        with theirs:
            fd = theirs.fileno()
            self._child = Tethered(["-c", program, str(fd)], subprocess.PIPE, pass_fds=[fd])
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

    def death(self, crash: Crash | None) -> Death:
        """Why it ended, once it is closed."""
        code = self._child.process.returncode
        if code == -signal.SIGKILL and not crash and self._was_killed_for_memory():
            return Death("was killed, probably for lack of memory", memory=True, outside=True)
        if code in (-signal.SIGKILL, -signal.SIGTERM, -signal.SIGINT) and not crash:
            return Death(f"was killed by {signal.Signals(-code).name}", outside=True)
        lines = self._output.decode(errors="replace").strip().splitlines()
        words = crash.summary if crash else " ".join(line.strip() for line in lines[-2:])[-300:]
        if OUT_OF_MEMORY.search(words):
            return Death(f"ran out of memory ({words})", memory=True)
        if crash:
            return Death(f"raised {words}")
        how = signal.strsignal(-code) if code < 0 else f"exit code {code}"
        return Death(f"crashed ({how}: {words})" if words else f"crashed ({how})")

    def _was_killed_for_memory(self) -> bool:
        return self._oom_kills is None or _oom_kills() != self._oom_kills

    def _write(self) -> None:
        with suppress(OSError):
            while (message := self._outbox.get()) is not None:
                self._connection.send(message)

    def _read(self, deliver: Callable[[object], None]) -> None:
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
