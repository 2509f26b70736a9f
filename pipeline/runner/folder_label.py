"""job.json, which says whose a run folder is. Its paths are relative, so a project can move."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from pipeline.job import Job
from pipeline.outputs.authors import is_same_place, is_there, path_from
from pipeline.records import keys
from pipeline.system.atomic import atomic_file

LABEL = "job.json"


@dataclass(frozen=True, slots=True)
class Owner:
    """A job that keeps its answers in a run folder."""

    place: Path  # its file; or for a job made in Python, the folder that it ran in
    content: str  # a hash of its keys when it last ran


@dataclass(frozen=True, slots=True)
class Label:
    output: str  # its name
    owners: list[Owner]  # several, if job files have the same `output`
    moved_to: Path | None = None  # where the checkpoint went when it last left


class Identity:
    """Tells a job from the others that labels name."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self.place = job.file or job.folder

    @cached_property
    def content(self) -> str:
        """The same wherever the project is, and for a trial on a few rows."""
        keys_given = self._job.model_dump(
            exclude={"output": True, "run": True, "target": True, "input": {"limit"}},
            exclude_unset=True,
            warnings=False,
        )
        return keys.digest(repr(keys_given).replace(f"{self._job.folder}/", ""))

    @cached_property
    def _released_content(self) -> str:
        """What a label that has only `job` and `output` calls a job made in Python."""
        job = self._job
        keys_given = job.model_dump(exclude={"output", "run"}, exclude_unset=True, warnings=False)
        return keys.digest(repr(keys_given))

    def owns(self, label: Label) -> bool:
        return any(map(self._is, label.owners))

    def has_content_of(self, label: Label) -> bool:
        return any(map(self._has_content_of, label.owners))

    def others(self, label: Label) -> list[Owner]:
        """Its owners that are somewhere else, and still there."""
        present = (owner for owner in label.owners if is_there(owner.place))
        return [owner for owner in present if not is_same_place(owner.place, self.place)]

    def _is(self, owner: Owner) -> bool:
        if not is_there(owner.place):  # so it may have been renamed or moved
            return self._has_content_of(owner)
        if not is_same_place(owner.place, self.place):
            return False
        return bool(self._job.file) or self._has_content_of(owner)

    def _has_content_of(self, owner: Owner) -> bool:
        return owner.content == self.content or owner.content == self._released_content


def read_label(folder: Path) -> Label | None:
    base = folder.parent
    try:
        stored = json.loads((folder / LABEL).read_bytes())
        if "owners" not in stored:  # an earlier release's, where `job` is a file or else a hash
            return Label(stored["output"], [Owner(path_from(base, stored["job"]), stored["job"])])
        owners = [Owner(path_from(base, each["job"]), each["content"]) for each in stored["owners"]]
        moved_to = path_from(base, stored["moved_to"]) if stored["moved_to"] else None
        return Label(stored["output"], owners, moved_to)
    except (OSError, ValueError, TypeError, KeyError):
        return None


def write_label(folder: Path, label: Label) -> None:
    if read_label(folder) == label:
        return
    base = folder.parent
    stored = {
        "output": label.output,
        "owners": [
            {"job": os.path.relpath(owner.place, base), "content": owner.content}
            for owner in label.owners
        ],
        "moved_to": label.moved_to and os.path.relpath(label.moved_to, base),
    }
    with atomic_file(folder / LABEL) as file:
        file.write(json.dumps(stored, indent=1).encode())
