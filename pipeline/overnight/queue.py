"""One model at a time: a scheduled run waits for every other run of this user to end."""

from __future__ import annotations

import fcntl
import itertools
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from filelock import FileLock, Timeout

from pipeline.overnight.deadline import Deadline
from pipeline.system.folders import state_folder

POLL_SECONDS = 1.0
MARGIN_SECONDS = 5.0  # a run that began just after its `until` would take it for tomorrow's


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
    queue, running = (FileLock(state_folder() / f"{name}.lock") for name in ("queue", "running"))
    try:
        for attempt in itertools.count():
            if not (in_time := deadline.remaining() > MARGIN_SECONDS):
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
