"""Which job wrote a dataset.

A job file is named by its path from the output's folder, so the name holds when a project moves.
"""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

_PYTHON = ""  # the name of every job that has no file


@dataclass(frozen=True, slots=True)
class Author:
    file: Path | None
    output_folder: Path

    @property
    def name(self) -> str:
        return os.path.relpath(self.file, self.output_folder) if self.file else _PYTHON

    def another_among(self, names: Iterable[str]) -> str | None:
        """Another job, in words. A file that is gone may be this one, by its earlier name."""
        for name in names:
            if name == self.name:
                continue
            if name == _PYTHON:
                return "a job made in Python"
            file = path_from(self.output_folder, name)
            if is_there(file) and not (self.file and is_same_place(file, self.file)):
                return str(file)
        return None


def path_from(folder: Path, relative: str) -> Path:
    """The inverse of `relpath`: a `..` undoes a name, even one that is a link to another disk."""
    return Path(os.path.normpath(folder / relative))


def is_there(path: Path) -> bool:
    """False in another user's private folder too, where `Path.exists` raises."""
    return os.path.exists(path)  # noqa: PTH110


def is_same_place(one: Path, other: Path) -> bool:
    """Links to one job file are different jobs, since each has its own folder and name."""
    try:
        if one.is_dir():
            return one.samefile(other)
        return one.parent.samefile(other.parent) and os.path.samestat(one.lstat(), other.lstat())
    except OSError:
        return False
