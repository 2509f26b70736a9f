"""Whether a file or folder that the user's code read is still as it was."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

from pipeline.usercode.modules import source_hash

MAX_HASHED_BYTES = 32 * 1024**2  # a larger file is known by its stamp alone
MADE_FOLDERS = (".run", ".kept", "__pycache__")  # how the names end of those that a run makes


def version_of(path: Path) -> str:
    """A hash of a folder's names. For a file, a hash of its content, `@`, and its stamp."""
    if _is_folder(path):
        return _hash_of_names(path)
    return f"{_hash_of_content(path) or ''}@{stamp_of(path)}"


def is_unchanged(path: Path, version: str) -> bool:
    """A file is read only if its stamp has changed, so that `status` stays quick."""
    known_hash, _, known_stamp = version.partition("@")
    if _is_folder(path):
        return known_hash == _hash_of_names(path)
    return known_stamp == stamp_of(path) or known_hash == _hash_of_content(path)


def stamp_of(path: Path) -> str:
    """The change time is in it because a copy or an archive may set the modification time back."""
    try:
        status = path.stat()
    except OSError:
        return "missing"
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _is_folder(path: Path) -> bool:
    with suppress(OSError):
        return path.is_dir()
    return False


def _hash_of_content(path: Path) -> str | None:
    with suppress(OSError):
        if path.is_file() and path.stat().st_size <= MAX_HASHED_BYTES:
            return source_hash(path.read_bytes())
    return None


def _hash_of_names(folder: Path) -> str:
    """What runs make in the folder is left out: run folders, and the outputs beside them."""
    names: set[str] = set()
    with suppress(OSError):
        names = {path.name for path in folder.iterdir()}
    own = [
        name
        for name in names
        if not name.startswith(".")
        and not name.endswith(MADE_FOLDERS)
        and names.isdisjoint([f"{name}.run", f"{Path(name).stem}.run"])
    ]
    return source_hash(os.fsencode("/".join(sorted(own))))
