"""Numbered copies of the datasets that were worth keeping when they were replaced."""

from __future__ import annotations

import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.outputs.manifest import digest, file_names
from pipeline.outputs.permissions import inherit_permissions
from pipeline.system.atomic import link_or_copy, sync
from pipeline.system.permissions import make_private

if TYPE_CHECKING:
    from pipeline.job import Output


@dataclass(frozen=True, slots=True)
class Backups:
    """Those called `folder/stem-N.suffix`."""

    folder: Path
    stem: str
    suffix: str

    @classmethod
    def of(cls, spec: Output, limited: bool = False) -> Backups:
        """Not in the run folder, which people delete. Inputs skip `*.kept`."""
        output = spec.path.resolve()
        stem = output.name if spec.is_folder else output.stem
        suffix = "" if spec.is_folder else spec.path.suffix
        return cls(output.with_name(f"{stem}.kept"), f"{stem}-limited" if limited else stem, suffix)

    def next_copy(self) -> Path:
        number = max(self._numbers().values(), default=0) + 1
        return self.folder / f"{self.stem}-{number}{self.suffix}"

    def _numbers(self) -> dict[Path, int]:
        pattern = re.compile(rf"{re.escape(self.stem)}-(\d+){re.escape(self.suffix)}", re.I)
        matches = {path: pattern.fullmatch(path.name) for path in self.folder.glob("*")}
        return {path: int(match[1]) for path, match in matches.items() if match}

    def back_up(self, dataset: Path, files: dict[str, str]) -> Path:
        """A copy of these files of the dataset: an earlier one, if it has the same digests."""
        make_private(self.folder)
        for copy in self._numbers():
            if _holds(copy, dataset, files):
                return copy
        copy = self.next_copy()
        partial = self.folder / f".{self.stem}{self.suffix}.partial"
        shutil.rmtree(partial, ignore_errors=True)  # left by a kill
        try:
            for name in files:
                file = partial / copy.name / name
                file.parent.mkdir(parents=True, exist_ok=True)
                link_or_copy(dataset / name, file)  # the other name is about to go
            inherit_permissions(partial / copy.name, dataset, files)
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
