"""A dataset's place on disk, where only files that the job wrote are ever replaced."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.feedback.errors import JobError
from pipeline.outputs.authors import Author
from pipeline.outputs.backups import Backups
from pipeline.outputs.losses import Loss, find_loss
from pipeline.outputs.manifest import Manifest, Section, Version
from pipeline.outputs.permissions import inherit_permissions
from pipeline.system.atomic import replace_file, replace_folder
from pipeline.system.permissions import copy_permissions, make_private

if TYPE_CHECKING:
    from pipeline.job import Output


class Destination:
    """The job's output, or the place for the rows of a limited run that must leave it alone."""

    def __init__(self, spec: Output, run_folder: Path, section: Section = "outputs") -> None:
        limited = section == "limited"
        self.path = run_folder / section / spec.path.name if limited else spec.path
        self._real = self.path.resolve()  # a link to another disk stays a link
        self._is_folder = spec.is_folder
        self._run_folder = run_folder
        self._manifest = Manifest(run_folder, section, self._real.name)
        # Beside the output, since a rename cannot cross file systems.
        self._staging = self._real.with_name(f".{self._real.name}.partial")
        self._old = self._real.with_name(f".{self._real.name}.old")
        self._backups = Backups.of(spec, limited)

    def check(self, names: Iterable[str], written: Iterable[Version] = ()) -> None:
        """Refuse to write over another's files, or where writing cannot work.

        `written` has versions that the job wrote, and that the manifest does not list yet.
        """
        path = self._real
        if path.exists() and path.is_dir() != self._is_folder:
            found, wanted = ("a file", "a folder") if self._is_folder else ("a folder", "a file")
            raise JobError(f"The output {path} should be {wanted}, but {found} is there.")
        if self._is_folder and self._run_folder.resolve().is_relative_to(path):
            raise JobError(f"The output {path} needs a folder of its own.")
        parent = next(folder for folder in path.parents if folder.exists())
        if not parent.is_dir() or not os.access(parent, os.W_OK):
            raise JobError(f"Cannot write {path}: {parent} is not a writable folder.")
        owned = self._manifest.owned().union(*(version.files for version in written))
        for name in names:
            if (file := path / name).is_file() and file.stat().st_size and name not in owned:
                raise JobError(
                    f"{file} exists, and this job did not write it. "
                    "Move it away, or choose another `output`."
                )

    @contextmanager
    def staging(self) -> Iterator[Path]:
        """An empty folder to write in, which no other user can read."""
        shutil.rmtree(self._staging, ignore_errors=True)  # left by a kill
        self._clear_old()
        self._staging.mkdir(0o700, parents=True)
        try:
            yield self._staging
        finally:
            shutil.rmtree(self._staging, ignore_errors=True)

    def pass_on_permissions(self, dataset: Path) -> None:
        inherit_permissions(dataset, self._real, self._manifest.owned())
        if self._backups.folder.is_dir():  # an earlier release left it open
            make_private(self._backups.folder)

    def loss(self, dataset: Path, version: Version, author: Author) -> Loss | None:
        return find_loss(self._real, self._manifest.versions(), dataset, version, author)

    def back_up(self, loss: Loss) -> Path:
        return self._backups.back_up(self._real, loss.files)

    def publish(self, dataset: Path, version: Version) -> None:
        """Move in a file or folder from the staging folder."""
        for earlier in self._manifest.versions():
            if earlier.files == version.files:  # so it is still their dataset too
                version = replace(version, authors=sorted({*earlier.authors, *version.authors}))
        self._manifest.add(version)  # first, so that after a kill either dataset is known
        if self._is_folder:
            replace_folder(dataset, self._real, self._old)
            self._clear_old()
        else:
            replace_file(dataset, self._real)
        self._manifest.keep_only(version)

    def _clear_old(self) -> None:
        """Delete the previous dataset, and bring along whatever else was in its folder."""
        if self._old.exists() and not self._real.exists():
            self._old.rename(self._real)
        elif self._old.exists():
            self._bring_along(self._old, self._real, self._manifest.owned())

    def _bring_along(self, old: Path, new: Path, owned: set[str]) -> None:
        for entry in old.iterdir():
            name, target = str(entry.relative_to(self._old)), new / entry.name
            if entry.is_symlink() or not entry.is_dir():
                if name not in owned:
                    _move(entry, target)
                else:
                    entry.unlink()
            elif any(each.startswith(f"{name}/") for each in owned):
                self._bring_along(entry, target, owned)
            else:
                _move(entry, target)
        old.rmdir()


def _move(entry: Path, target: Path) -> None:
    if not target.parent.exists():
        target.parent.mkdir()
        copy_permissions(entry.parent, target.parent)
    entry.rename(target)
