"""The output's place on disk, where only files that the job wrote are ever replaced."""

from __future__ import annotations

import fcntl
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from pipeline.feedback.errors import JobError
from pipeline.outputs.replacing import atomic_file, replace_file, replace_folder


class Destination:
    def __init__(self, path: Path, run_folder: Path) -> None:
        self.path = path.resolve()  # a link to another disk stays a link
        self._run_folder = run_folder
        self._ledger = run_folder / "written.json"
        # Beside the output, since a rename cannot cross file systems.
        self._draft = self.path.with_name(f".{self.path.name}.partial")
        self._old = self.path.with_name(f".{self.path.name}.old")

    def check(self, files: Iterable[Path], is_folder: bool) -> None:
        """Refuse to write over another's files, or where writing cannot work."""
        if self.path.exists() and self.path.is_dir() != is_folder:
            found, wanted = ("a file", "a folder") if is_folder else ("a folder", "a file")
            raise JobError(f"The output {self.path} should be {wanted}, but {found} is there.")
        if is_folder and Path(self._run_folder).resolve().is_relative_to(self.path):
            raise JobError(f"The output {self.path} needs a folder of its own.")
        parent = next(folder for folder in self.path.parents if folder.exists())
        if not parent.is_dir() or not os.access(parent, os.W_OK):
            raise JobError(f"Cannot write {self.path}: {parent} is not a writable folder.")
        owned = self._owned()
        for file in files:
            if file.is_file() and file.stat().st_size and self._name(file) not in owned:
                raise JobError(
                    f"{file} exists, and this job did not write it. "
                    "Move it away, or choose another `output`."
                )

    @contextmanager
    def draft(self) -> Iterator[Path]:
        """An empty folder to write in. A second writer waits here."""
        self._run_folder.mkdir(parents=True, exist_ok=True)
        with (self._run_folder / "output.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            shutil.rmtree(self._draft, ignore_errors=True)  # left by a kill
            self._clear_old()
            self._draft.mkdir(parents=True)
            try:
                yield self._draft
            finally:
                shutil.rmtree(self._draft, ignore_errors=True)

    def publish_file(self, file: Path) -> None:
        self.check([self.path], is_folder=False)
        self._record(self._owned() | {self.path.name})
        replace_file(file, self.path)

    def publish_folder(self) -> None:
        drafted = (file for file in self._draft.rglob("*") if file.is_file())
        files = [self.path / file.relative_to(self._draft) for file in drafted]
        self.check(files, is_folder=True)
        before, names = self._owned(), set(map(self._name, files))
        self._record(before | names)  # first, so that no kill leaves a file unclaimed
        replace_folder(self._draft, self.path, self._old)
        self._clear_old()
        self._record({name for name in before if Path(name).parts[0] != self.path.name} | names)

    def _clear_old(self) -> None:
        """Delete the previous dataset, and bring along whatever else was in its folder."""
        if self._old.exists() and not self.path.exists():
            self._old.rename(self.path)
        elif self._old.exists():
            self._bring_along(self._old, self.path, self._owned())

    def _bring_along(self, old: Path, new: Path, owned: set[str]) -> None:
        for entry in old.iterdir():
            name = self._name(place := new / entry.name)
            if entry.is_symlink() or not entry.is_dir():
                if name not in owned:
                    new.mkdir(exist_ok=True)
                    entry.rename(place)
                else:
                    entry.unlink()
            elif any(each.startswith(f"{name}/") for each in owned):
                self._bring_along(entry, place, owned)
            else:
                new.mkdir(exist_ok=True)
                entry.rename(place)
        old.rmdir()

    def _name(self, file: Path) -> str:
        return str(file.relative_to(self.path.parent))

    def _owned(self) -> set[str]:
        try:
            return set(json.loads(self._ledger.read_bytes()))
        except (OSError, ValueError, TypeError):
            return set()

    def _record(self, names: set[str]) -> None:
        if names != self._owned():
            with atomic_file(self._ledger) as file:
                file.write(json.dumps(sorted(names), indent=1).encode())
