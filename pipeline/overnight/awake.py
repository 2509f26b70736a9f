"""Holds off the machine's sleep, lets the display sleep, and looks at the power."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

SYSTEMD = Path("/run/systemd/system")  # exists when systemd runs the machine


def _command() -> list[str] | None:
    """A command that holds off sleep, and that ends with this process however that ends."""
    if sys.platform == "darwin":
        return ["caffeinate", "-i", "-s", "-w", str(os.getpid())]
    if SYSTEMD.is_dir():
        # cat ends when its input, our pipe, is closed.
        return ["systemd-inhibit", "--what=sleep", "--who=pipeline", "--why=Running a job", "cat"]
    return None


@contextmanager
def keep_awake() -> Iterator[None]:
    """Keep the machine awake, where it has a way to. A server has none, and needs none."""
    with ExitStack() as stack:
        if command := _command():
            with suppress(OSError):
                holder = subprocess.Popen(
                    command,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    start_new_session=True,  # a closed terminal does not end it
                )
                stack.callback(stack.enter_context(holder).terminate)
        yield


def is_on_battery() -> bool:
    try:
        battery = psutil.sensors_battery()
    except OSError:  # a container may have no list of power supplies
        return False
    return battery is not None and battery.power_plugged is False  # None if it cannot tell
