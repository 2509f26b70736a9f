"""Who may read what is written."""

from __future__ import annotations

import os
import stat
from contextlib import suppress
from pathlib import Path

from pipeline.system.folders import cache_folder, state_folder


def make_private(folder: Path) -> None:
    """Make a folder, or close one that exists, so that only its owner can reach what it holds."""
    for own in (cache_folder(), state_folder()):
        if own in folder.parents:
            make_private(own)
    folder.mkdir(stat.S_IRWXU, parents=True, exist_ok=True)
    mode = stat.S_IMODE(folder.stat().st_mode)
    if mode & 0o077:
        with suppress(OSError):  # it is another user's, or the file system has no modes
            folder.chmod(mode & ~0o077)


def copy_permissions(old: Path, new: Path) -> None:
    status = old.stat()
    set_permissions(new, stat.S_IMODE(status.st_mode), status.st_gid)


def set_permissions(path: Path, mode: int, group: int) -> None:
    if path.is_dir():
        mode |= stat.S_IRWXU  # or it could be neither filled nor renamed
    if path.stat().st_gid != group:
        try:
            os.chown(path, -1, group)
        except OSError:  # so it keeps another group, which must get no more than everyone does
            mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
    with suppress(OSError):  # the file system has no modes
        path.chmod(mode)
