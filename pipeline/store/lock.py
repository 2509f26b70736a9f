"""A run folder has one writer at a time, and anyone may ask whether it has one now."""

import fcntl
from contextlib import AbstractContextManager
from pathlib import Path

from filelock import FileLock, Timeout

from pipeline.feedback.errors import RunError
from pipeline.system.permissions import make_private

LOCK = "lock"


def locked(folder: Path) -> AbstractContextManager[object]:
    """The folder is made if need be. It holds copies of the user's rows, so it is private."""
    make_private(folder)
    try:
        return FileLock(folder / LOCK).acquire(timeout=0.3)  # `is_live` holds it for an instant
    except Timeout:
        raise RunError(f"This job is already running: {folder} is in use.") from None


def is_live(folder: Path) -> bool:
    """The lock is tried in shared mode, so that two who ask do not take each other for a run."""
    try:
        with (folder / LOCK).open() as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
