"""A run's time on the machine: when it must stop, keeping it awake, and waiting for a turn.

One model runs at a time, so a scheduled run waits for every other run of this user to end.
"""

from __future__ import annotations

import datetime as dt
import fcntl
import itertools
import math
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
from filelock import FileLock, Timeout

from pipeline.system.folders import state_folder

# Unlike time.monotonic(), this goes on while the machine sleeps.
ELAPSED = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)

SYSTEMD = Path("/run/systemd/system")  # exists when systemd runs the machine

POLL_SECONDS = 1.0
MARGIN_SECONDS = 5.0  # a run that began just after its `until` would take it for tomorrow's


def next_time(time_of_day: dt.time, after: dt.datetime) -> dt.datetime:
    """When the local clock next shows that time."""
    today = dt.datetime.combine(after.date(), time_of_day)
    return today if today > after else today + dt.timedelta(days=1)


class Deadline:
    """The earlier of a time of day and a duration from now. With neither, it never comes."""

    def __init__(self, until: dt.time | None = None, duration: dt.timedelta | None = None) -> None:
        self._wall = time.time()
        self._elapsed = time.clock_gettime(ELAPSED)
        now = dt.datetime.fromtimestamp(self._wall)
        self._until = None if until is None else next_time(until, now)
        self._duration = math.inf if duration is None else duration.total_seconds()

    def remaining(self) -> float:
        """Seconds left. Ask often: sleep and a change of clock or time zone all move it."""
        now = time.time()
        # A clock that is set back does not lengthen a duration.
        left = self._duration - max(now - self._wall, time.clock_gettime(ELAPSED) - self._elapsed)
        if self._until:
            time.tzset()
            left = min(left, self._until.timestamp() - now)
        return max(left, 0.0)

    def passed(self) -> bool:
        return self.remaining() == 0


def _keep_awake_command() -> list[str] | None:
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
        command = _keep_awake_command()
        if command:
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


@contextmanager
def occupy() -> Iterator[None]:
    """Make scheduled runs wait. A run that the user starts never waits, so the lock is shared."""
    with ExitStack() as stack:
        with suppress(OSError):  # a home that cannot be written holds no schedule either
            state_folder().mkdir(parents=True, exist_ok=True)
            lock = stack.enter_context((state_folder() / "running.lock").open("a"))
            fcntl.flock(lock, fcntl.LOCK_SH)
        yield


@contextmanager
def turn(deadline: Deadline, on_wait: Callable[[], None]) -> Iterator[bool]:
    """Wait for the machine, and keep other scheduled runs waiting. False if time ran out first."""
    queue = FileLock(state_folder() / "queue.lock")
    running = FileLock(state_folder() / "running.lock")
    try:
        for attempt in itertools.count():
            in_time = deadline.remaining() > MARGIN_SECONDS
            if not in_time:
                break
            with suppress(Timeout):
                queue.acquire(blocking=False)
                with running.acquire(blocking=False):
                    break
            if not attempt:
                on_wait()
            time.sleep(POLL_SECONDS)
        yield in_time
    finally:
        queue.release(force=True)
