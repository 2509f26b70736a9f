"""A run folder has one writer at a time, and anyone may ask whether it has one now."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pipeline.feedback.errors import RunError
from pipeline.system import locks

LOCK = "lock"


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / LOCK).open("a") as lock:
        patience = time.monotonic() + 0.3  # `is_live` holds it for an instant
        while not locks.take(lock):
            if time.monotonic() > patience:
                raise RunError(f"This job is already running: {folder} is in use.")
            time.sleep(0.02)
        yield


def is_live(folder: Path) -> bool:
    try:
        with (folder / LOCK).open() as lock:
            return not locks.take(lock, shared=True)
    except OSError:
        return False
