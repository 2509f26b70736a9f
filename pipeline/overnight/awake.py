"""Holds off the machine's sleep, and lets the display sleep."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager


def _command() -> list[str]:
    """A command that holds off sleep, and that ends with this process however that ends."""
    if sys.platform == "darwin":
        return ["caffeinate", "-i", "-s", "-w", str(os.getpid())]
    # cat ends when its input, our pipe, is closed.
    return ["systemd-inhibit", "--what=sleep", "--who=pipeline", "--why=Running a job", "cat"]


@contextmanager
def keep_awake() -> Iterator[None]:
    """Keep the machine awake, where it has a way to. A server has none, and needs none."""
    try:
        holder = subprocess.Popen(
            _command(),
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # out of reach of a closed terminal, and of password prompts
        )
    except OSError:
        holder = None
    try:
        yield
    finally:
        if holder:
            with holder:
                holder.terminate()
