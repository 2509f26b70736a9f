"""A dataset that replaces another is open to no one whom that one was closed to."""

from __future__ import annotations

import stat
from collections.abc import Iterable
from pathlib import Path

from pipeline.system.permissions import copy_permissions, set_permissions


def inherit_permissions(new: Path, old: Path, old_names: Iterable[str]) -> None:
    """Each part of `new` gets the mode and group of its namesake in `old`.

    One that has none, such as a new split, allows only what every part of `old` allows.
    """
    if not old.exists():
        return
    files = [old / name for name in sorted(old_names) if (old / name).is_file()]
    folders = {old, *(file.parent for file in files if file != old)}
    for path in (new, *new.rglob("*")):
        namesake = old / path.relative_to(new)
        if namesake.exists():
            copy_permissions(namesake, path)
        elif path.is_dir():
            _restrict(path, sorted(folders))
        else:
            _restrict(path, [*files, *folders])


def _restrict(path: Path, models: list[Path]) -> None:
    mode = stat.S_IMODE(path.stat().st_mode)
    for model in models:
        mode &= model.stat().st_mode
    set_permissions(path, mode, models[0].stat().st_gid)
