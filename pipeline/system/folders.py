"""Where the program keeps what belongs to no job."""

from pathlib import Path

from platformdirs.unix import Unix

_FOLDERS = Unix("pipeline")  # on a Mac too, where the Hugging Face cache is in ~/.cache as well


def cache_folder() -> Path:
    """For what can be worked out again. It may not exist yet."""
    return _FOLDERS.user_cache_path


def state_folder() -> Path:
    """For schedules, their logs and the queue. It may not exist yet."""
    return _FOLDERS.user_state_path
