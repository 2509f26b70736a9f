"""Runs the readers in a process of their own, within limits of time and memory."""

from __future__ import annotations

import signal
import subprocess
import time
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing import Pipe

import psutil

from pipeline.documents.parts import Part, Rejected, Task
from pipeline.feedback.wording import duration, size
from pipeline.system.extras import MissingExtra
from pipeline.system.tether import Tethered

MAX_MEMORY = 4 * 2**30
_LOOK_SECONDS = 0.1


class TimedOut(Rejected):
    """A longer limit may do."""


class Killed(Rejected):
    """From outside, which says nothing of the file."""


class ReaderProcess:
    """Reads one file at a time. After anything but a file's end or refusal, it must be closed."""

    def __init__(self) -> None:
        self.is_busy = False
        self._connection, theirs = Pipe()
        program = "from pipeline.documents.child import main; main()"
        with theirs:
            fd = theirs.fileno()
            self._child = Tethered(["-c", program, str(fd)], subprocess.DEVNULL, [fd])

    def read(self, task: Task, timeout: float) -> Iterator[list[Part]]:
        """The parts so far, several times a second even if there are none. Raises `Rejected`."""
        self.is_busy, end = True, time.monotonic() + timeout
        try:
            self._connection.send(task)
            while isinstance(reply := self._receive(), list):
                yield reply
                if time.monotonic() > end:
                    raise TimedOut(
                        f"extraction took more than its time limit of {duration(timeout)}; "
                        "raise `input.timeout` if the file is only large"
                    )
                if self._memory() > MAX_MEMORY:
                    raise Rejected(f"extraction took more than the limit of {size(MAX_MEMORY)}")
        except (EOFError, ConnectionError):
            raise self._cause_of_death() from None
        self.is_busy = False
        if reply:
            raise reply

    def close(self) -> None:
        self._connection.close()
        self._child.close()

    def _receive(self) -> list[Part] | Rejected | MissingExtra | None:
        return self._connection.recv() if self._connection.poll(_LOOK_SECONDS) else []

    def _memory(self) -> int:
        with suppress(psutil.Error):
            return psutil.Process(self._child.process.pid).memory_info().rss
        return 0

    def _cause_of_death(self) -> Rejected:
        code = self._child.process.wait()
        how = signal.strsignal(-code) if code < 0 else f"exit code {code}"
        if -code in (signal.SIGKILL, signal.SIGTERM):
            return Killed(f"the process that was extracting it was ended from outside ({how})")
        return Rejected(f"damaged: it crashed the library that reads it ({how})")
