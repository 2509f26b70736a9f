"""The run folder's record of the datasets that it has written."""

from __future__ import annotations

import hashlib
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

from pipeline.outputs.card import CARD
from pipeline.system.atomic import atomic_file

MANIFEST = "written.json"

Section = Literal["outputs", "limited"]


@dataclass(frozen=True, slots=True)
class Version:
    """A dataset as it was written. Release 0.1.0 noted only names: no count, no digests."""

    rows: int | None
    files: dict[str, str]  # digests by name within the dataset, where a lone file is "."
    authors: list[str] = field(default_factory=list)  # the jobs that wrote just these bytes

    @classmethod
    def of(cls, dataset: Path, rows: int, author: str) -> Version:
        return cls(rows, {name: digest(dataset / name) for name in file_names(dataset)}, [author])


class Manifest:
    """The entry of one dataset."""

    def __init__(self, run_folder: Path, section: Section, name: str) -> None:
        self._path, self._section, self._name = run_folder / MANIFEST, section, name

    def versions(self) -> list[Version]:
        """One, or after an interrupted write every one that may be on the disk."""
        return _read(self._path).get(self._section, {}).get(self._name, [])

    def owned(self) -> set[str]:
        return {name for version in self.versions() for name in version.files}

    def add(self, version: Version) -> None:
        if version not in (versions := self.versions()):
            self.record([*versions, version])

    def keep_only(self, version: Version) -> None:
        self.record([version])

    def record(self, versions: list[Version]) -> None:
        if versions == self.versions():
            return
        sections = _read(self._path)
        sections.setdefault(self._section, {})[self._name] = versions
        with atomic_file(self._path) as file:
            file.write(json.dumps(sections, indent=1, default=asdict).encode())


def written_outputs(run_folder: Path) -> set[str]:
    """The names of the files and folders that this run folder has written as its `output`."""
    return set(_read(run_folder / MANIFEST).get("outputs", {}))


def versions_by_name(output: Path, run_folder: Path) -> list[Version]:
    return Manifest(run_folder, "outputs", output.resolve().name).versions()


def versions_by_content(output: Path, run_folder: Path) -> list[Version]:
    """Those, of any name, whose rows are now at `output`."""
    entries = _read(run_folder / MANIFEST).get("outputs", {}).values()
    versions = [version for entry in entries for version in entry]
    names = {name for version in versions for name in version.files} - {CARD}
    try:
        found = {(name, digest(output / name)) for name in names if (output / name).is_file()}
    except OSError:
        return []
    return [version for version in versions if not found.isdisjoint(version.files.items())]


def note_versions(output: Path, run_folder: Path, versions: list[Version]) -> None:
    Manifest(run_folder, "outputs", output.resolve().name).record(versions)


def file_names(dataset: Path) -> list[str]:
    paths = (dataset, *dataset.rglob("*"))
    return sorted(str(path.relative_to(dataset)) for path in paths if path.is_file())


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _read(path: Path) -> dict[str, dict[str, list[Version]]]:
    try:
        stored = json.loads(path.read_bytes())
        if isinstance(stored, list):
            return {"outputs": _from_names(stored)}
        return {
            section: {name: [Version(**each) for each in entry] for name, entry in entries.items()}
            for section, entries in stored.items()
        }
    except (OSError, ValueError, TypeError, AttributeError):
        return {}  # so nothing is the job's to replace


def _from_names(names: list[str]) -> dict[str, list[Version]]:
    files: dict[str, dict[str, str]] = {}
    for name in names:
        output, _, inside = name.partition("/")
        files.setdefault(output, {})[inside or "."] = ""
    return {output: [Version(None, each)] for output, each in files.items()}
