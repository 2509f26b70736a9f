"""Python processes that cannot outlive this one, and the connections to them."""

from __future__ import annotations

import os
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import IO

_BUFFER_BYTES = 1024**2  # with macOS's default of 8 KB, a child would wait for its parent to read


class ChildProcess:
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


class ConnectedChild(ChildProcess):
    """Runs a module's `main`, which gets the other end of `connection` from `connect_to_parent`."""

    def __init__(self, module: str, output: int, *python_options: str) -> None:
        ours, theirs = socket.socketpair()
        theirs.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
        ours.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _BUFFER_BYTES)
        for end in (ours, theirs):
            end.setblocking(True)  # whatever socket.setdefaulttimeout() has said
        self.connection = Connection(ours.detach())
        with theirs:
            program, fd = f"from {module} import main; main()", theirs.fileno()
            super().__init__([*python_options, "-c", program, str(fd)], output, [fd])


def connect_to_parent() -> Connection:
    connection = Connection(int(sys.argv.pop()))
    os.set_inheritable(connection.fileno(), False)
    return connection


def describe_exit(code: int) -> str:
    return str(signal.strsignal(-code)) if code < 0 else f"exit code {code}"


def was_killed(code: int) -> bool:
    """By a signal that anyone could have sent, which says nothing of the child's work."""
    return -code in (signal.SIGKILL, signal.SIGTERM, signal.SIGINT)
