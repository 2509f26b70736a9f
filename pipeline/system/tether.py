"""Starts a Python process that cannot outlive this one."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import IO


class Tethered:
    """A fresh interpreter, with whatever it starts. Metal does not survive a fork, and
    multiprocessing's own way to spawn a process would run the user's script again."""

    def __init__(
        self,
        arguments: Sequence[str],
        output: int | IO[bytes],
        pass_fds: Sequence[int] = (),
        secrets: Sequence[str] = (),
    ) -> None:
        """It inherits every variable but the `secrets`."""
        inherited = {name: value for name, value in os.environ.items() if name not in secrets}
        self.process = subprocess.Popen(
            [sys.executable, "-P", *arguments],
            pass_fds=pass_fds,
            env={**inherited, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # Ctrl-C and a closed terminal are the parent's business
        )
        # A child that is stuck in native code cannot see its parent die, so a shell watches for it.
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", f"read _; kill -KILL -{self.process.pid}"],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def kill(self) -> None:
        with suppress(ProcessLookupError, PermissionError):  # macOS refuses to signal a zombie
            os.killpg(self.process.pid, signal.SIGKILL)

    def close(self) -> None:
        self.kill()
        with self._guard:  # before the child is reaped, and its id can be reused
            self._guard.kill()
        self.process.wait()
