"""Runs the readers in a process of their own, within limits of time and memory."""

from __future__ import annotations

import subprocess
import time
from collections.abc import Iterator
from contextlib import suppress

import psutil

from pipeline.documents.parts import Part, Rejected, Task
from pipeline.feedback.wording import duration, size
from pipeline.system.children import ConnectedChild, describe_exit, was_killed
from pipeline.system.extras import MissingExtra

MAX_MEMORY = 4 * 2**30
_POLL_SECONDS = 0.1


class TimedOut(Rejected):
    """A longer limit may do."""


class Killed(Rejected):
    """From outside, which says nothing of the file."""


class ReaderProcess:
    """Reads one file at a time. After anything but a file's end or refusal, it must be closed."""

    def __init__(self) -> None:
        self.is_busy = False
        self._child = ConnectedChild("pipeline.documents.child", subprocess.DEVNULL)
        self._connection = self._child.connection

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
        return self._connection.recv() if self._connection.poll(_POLL_SECONDS) else []

    def _memory(self) -> int:
        with suppress(psutil.Error):
            return psutil.Process(self._child.process.pid).memory_info().rss
        return 0

    def _cause_of_death(self) -> Rejected:
        how = describe_exit(code := self._child.process.wait())
        if was_killed(code):
            return Killed(f"the process that was extracting it was ended from outside ({how})")
        return Rejected(f"damaged: it crashed the library that reads it ({how})")
