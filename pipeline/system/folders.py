"""Where the program keeps what belongs to no job."""

import os
from pathlib import Path


def cache_folder() -> Path:
    """For what can be worked out again. It may not exist yet."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "pipeline"


def state_folder() -> Path:
    """For schedules, their logs and the queue. It may not exist yet."""
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "pipeline"
