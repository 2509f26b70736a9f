"""One model at a time: a scheduled run waits for every other run of this user to end."""

from __future__ import annotations

import fcntl
import itertools
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import IO

from pipeline.overnight.deadline import Deadline
from pipeline.system import locks
from pipeline.system.folders import state_folder

LOOK_SECONDS = 1.0
MARGIN_SECONDS = 5.0  # a run that began just after its `until` would take it for tomorrow's


def _open(name: str) -> IO[str]:
    state_folder().mkdir(parents=True, exist_ok=True)
    return (state_folder() / name).open("a")


@contextmanager
def occupy() -> Iterator[None]:
    """Make scheduled runs wait. A run that the user starts never waits itself."""
    with ExitStack() as stack:
        with suppress(OSError):  # a home that cannot be written holds no schedule either
            fcntl.flock(stack.enter_context(_open("running.lock")), fcntl.LOCK_SH)
        yield


def _is_idle() -> bool:
    with _open("running.lock") as lock:
        return locks.take(lock)


@contextmanager
def turn(deadline: Deadline, on_wait: Callable[[], None]) -> Iterator[bool]:
    """Wait for the machine, and keep other scheduled runs waiting. False if time ran out first."""
    with _open("queue.lock") as lock:
        for look in itertools.count():
            in_time = deadline.remaining() > MARGIN_SECONDS
            if not in_time or (locks.take(lock) and _is_idle()):
                break
            if not look:
                on_wait()
            time.sleep(LOOK_SECONDS)
        yield in_time
