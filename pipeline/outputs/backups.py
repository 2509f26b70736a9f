"""Numbered copies of the datasets that were worth keeping when they were replaced."""

from __future__ import annotations

import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from pipeline.outputs.manifest import digest, file_names
from pipeline.system.atomic import sync


@dataclass(frozen=True, slots=True)
class Backups:
    """Those called `folder/stem-N.suffix`."""

    folder: Path
    stem: str
    suffix: str

    def back_up(self, dataset: Path, files: dict[str, str]) -> Path:
        """A copy of these files of the dataset: an earlier one, if it has the same digests."""
        self.folder.mkdir(exist_ok=True)
        pattern = re.compile(rf"{re.escape(self.stem)}-(\d+){re.escape(self.suffix)}", re.I)
        earlier = {p: int(m[1]) for p in self.folder.iterdir() if (m := pattern.fullmatch(p.name))}
        for copy in earlier:
            if _holds(copy, dataset, files):
                return copy
        copy = self.folder / f"{self.stem}-{max(earlier.values(), default=0) + 1}{self.suffix}"
        partial = self.folder / f".{self.stem}{self.suffix}.partial"
        shutil.rmtree(partial, ignore_errors=True)  # left by a kill
        try:
            for name in files:
                _duplicate(dataset / name, partial / copy.name / name)
            for path in partial.rglob("*"):
                sync(path)
            (partial / copy.name).rename(copy)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
        sync(self.folder)
        sync(self.folder.parent)
        return copy


def _holds(copy: Path, dataset: Path, files: dict[str, str]) -> bool:
    return (
        file_names(copy) == sorted(files)
        and all((copy / name).stat().st_size == (dataset / name).stat().st_size for name in files)
        and all(digest(copy / name) == each for name, each in files.items())
    )


def _duplicate(file: Path, copy: Path) -> None:
    copy.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(file.resolve(), copy)  # takes no room, and the other name is about to go
    except OSError:
        shutil.copyfile(file, copy)
