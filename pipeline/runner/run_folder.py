"""Which run folder is a job's, and where its answers are. Nothing here writes.

A run folder is named for its output. The job's checkpoint follows it there from the folder of an
earlier output, when a command next writes to it (`claims.py`).

`o.jsonl` and `o.parquet` both have `o.run`, so a job keeps its folder when its format changes.
If they are the outputs of two jobs, the second gets a folder of its own, such as `o.parquet.run`.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from pipeline import outputs, store
from pipeline.feedback.errors import RunError
from pipeline.job import Job
from pipeline.outputs.authors import is_there
from pipeline.outputs.manifest import Version
from pipeline.runner import folder_search
from pipeline.runner.folder_label import Identity, Label, read_label
from pipeline.store.moving import LEFT_BEHIND
from pipeline.system.folders import cache_folder

_KINDS = (".jsonl", ".ndjson", ".parquet", ".folder")


@dataclass(frozen=True, slots=True)
class Folders:
    run: Path  # the output's, which may not exist yet
    last_run: Path  # where the job's checkpoint is now; `run`, if it has none
    answers: Path  # the same, or else another job's whose answers it will start from


def locate(job: Job) -> Folders:
    folder = _named_folder(job)
    if has_checkpoint(folder):
        earlier = _checkpoint_to_prefer(job, folder)
        if earlier and not has_checkpoint(_second_folder(job)):
            return Folders(_second_folder(job), earlier, earlier)
        return Folders(folder, folder, folder)
    if earlier := _earlier_checkpoint(job, folder):
        return Folders(folder, earlier, earlier)
    usual = job.output.run_folder  # which two jobs may once have shared
    return Folders(folder, folder, usual if has_checkpoint(usual) else folder)


def run_folder(job: Job) -> Path:
    return locate(job).run


def answers_folder(job: Job) -> Path:
    """Where a job's answers are, though it may not have claimed a folder yet."""
    return locate(job).answers


def begun_folder(job: Job) -> Path:
    """As `answers_folder`, for a command that needs some."""
    if not has_checkpoint(folder := answers_folder(job)):
        raise RunError(f"Nothing has been generated for {job.output.path}; run the job first.")
    return folder


def has_other_outputs(job: Job) -> bool:
    """Whether its checkpoint has also served an output that is still there."""
    folders = locate(job)
    for folder, label in _own_folders(job).items():
        has_shared = label.moved_to or folder == folders.last_run
        if folder != folders.run and has_shared and is_there(folder.parent / label.output):
            return True
    return False


def has_checkpoint(folder: Path) -> bool:
    return is_there(folder / store.CHECKPOINT)


def is_cached(folder: Path) -> bool:
    """Whether it is one of `pipeline.generate`'s, which keep their answers elsewhere."""
    return folder.is_relative_to(cache_folder())


def check_output(job: Job) -> None:
    folders = locate(job)
    outputs.check_output(job.output, folders.run, written_versions(job, folders))


def written_versions(job: Job, folders: Folders) -> list[Version]:
    """What was written at the output, or elsewhere before the user moved it there."""
    searches = [
        (outputs.versions_by_name, folders.run),
        (outputs.versions_by_name, job.output.run_folder),
        (outputs.versions_by_content, folders.run),
        (outputs.versions_by_content, folders.answers),
    ]
    for search, folder in searches:
        if versions := search(job.output.path, folder):
            return [_with_authors(version, folder) for version in versions]
    return []


def _with_authors(version: Version, folder: Path) -> Version:
    """An earlier release noted only whose folder it was."""
    if version.authors or not (label := read_label(folder)):
        return version
    files = [owner.place for owner in label.owners if not os.path.isdir(owner.place)]  # noqa: PTH112
    return replace(version, authors=[os.path.relpath(file, folder.parent) for file in files])


def _named_folder(job: Job) -> Path:
    us = Identity(job)
    usual = job.output.run_folder
    folders = [usual, *(usual.with_suffix(f"{kind}.run") for kind in _KINDS)]
    labels = {folder: label for folder in folders if (label := read_label(folder))}
    same_output = [each for each, label in labels.items() if label.output == job.output.path.name]
    same_job = [each for each, label in labels.items() if us.owns(label)]
    both = [each for each in same_output if each in same_job]
    if found := both or same_output or same_job:
        return max(found, key=has_checkpoint)
    if usual not in labels and outputs.written_outputs(usual) <= {job.output.path.resolve().name}:
        return usual
    return _second_folder(job)


def _second_folder(job: Job) -> Path:
    kind = ".folder" if job.output.is_folder else job.output.path.suffix.lower()
    return job.output.run_folder.with_suffix(f"{kind}.run")


def _checkpoint_to_prefer(job: Job, folder: Path) -> Path | None:
    """A job whose output was changed to another job's keeps to its own checkpoint."""
    us = Identity(job)
    label = read_label(folder)
    if not label or us.owns(label) or us.has_content_of(label):
        return None
    for earlier, earlier_label in _own_folders(job).items():
        # If neither holds, the folder's job file may have been renamed to this one's name.
        if has_checkpoint(earlier) and (us.others(label) or us.has_content_of(earlier_label)):
            return earlier
    return None


def _earlier_checkpoint(job: Job, folder: Path) -> Path | None:
    """For a run folder that has none: where its own went, or else the job's latest."""
    us = Identity(job)
    trail = dict(_trail(folder))
    followed = [each for each in trail if has_checkpoint(each)]
    if followed and us.owns(trail[followed[0]]):
        return followed[0]
    own = _own_folders(job)
    left_behind = [each / LEFT_BEHIND for each in (*reversed(trail), *own)]
    return next(filter(has_checkpoint, [*own, *followed, *left_behind]), None)


def _trail(folder: Path) -> Iterator[tuple[Path, Label]]:
    """The folder, and each that its checkpoint has moved on to."""
    seen = set()
    while folder not in seen and (label := read_label(folder)):
        yield folder, label
        if has_checkpoint(folder) or not label.moved_to:
            return
        seen.add(folder)
        folder = label.moved_to


def _own_folders(job: Job) -> dict[Path, Label]:
    """The job's run folders. One that it used as it is now comes first, and then the latest."""
    if is_cached(job.output.path):
        return {}
    us = Identity(job)
    own = {}
    for candidate in folder_search.candidates(job):
        for folder, label in _trail(candidate):
            if us.owns(label) and not is_cached(folder):
                own[folder] = label

    def rank(folder: Path) -> tuple[bool, float]:
        return us.has_content_of(own[folder]), _last_written(folder)

    return {folder: own[folder] for folder in sorted(own, key=rank, reverse=True)}


def _last_written(folder: Path) -> float:
    for each in (folder, folder / LEFT_BEHIND):
        with suppress(OSError):
            return (each / store.CHECKPOINT).stat().st_mtime
    return 0.0
