"""File locks, which the system frees however their process ends."""

import fcntl
from typing import IO


def take(file: IO[str], shared: bool = False) -> bool:
    """Lock the file until it is closed. False if another process is in the way."""
    try:
        fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
