"""Which run folder is a job's.

`o.jsonl` and `o.parquet` both have `o.run`, so a job keeps its answers when its format changes.
If they are the outputs of two jobs, the second gets a folder of its own, such as `o.parquet.run`.
"""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from pipeline import outputs, store
from pipeline.documents.extractions import EXTRACTED
from pipeline.feedback.errors import RunError
from pipeline.job import Job
from pipeline.records import keys
from pipeline.system.atomic import atomic_file

OWNER = "job.json"
_KINDS = (".jsonl", ".ndjson", ".parquet", ".folder")


class _Owner(NamedTuple):
    job: str  # its file, from the output's folder; or a hash of a job made in Python
    output: str


def run_folder(job: Job) -> Path:
    usual, us = job.output.run_folder, _owner_for(job)
    folders = [usual, *(usual.with_suffix(f"{kind}.run") for kind in _KINDS)]
    owners = {folder: owner for folder in folders if (owner := _owner_of(folder))}
    same_output = (folder for folder, owner in owners.items() if owner.output == us.output)
    same_job = (folder for folder, owner in owners.items() if owner.job == us.job)
    if found := next(same_output, None) or next(same_job, None):
        return found
    if usual not in owners and outputs.written_outputs(usual) <= {job.output.path.resolve().name}:
        return usual
    kind = ".folder" if job.output.is_folder else job.output.path.suffix.lower()
    return usual.with_suffix(f"{kind}.run")


def answers_folder(job: Job) -> Path:
    """Where a job's answers are, though it may not have claimed a folder yet."""
    folder = run_folder(job)
    return folder if (folder / store.CHECKPOINT).exists() else job.output.run_folder


def begun_folder(job: Job) -> Path:
    """As `answers_folder`, for a command that needs some."""
    if not ((folder := answers_folder(job)) / store.CHECKPOINT).exists():
        raise RunError(f"Nothing has been generated for {job.output.path}; run the job first.")
    return folder


def check_output(job: Job) -> None:
    outputs.check_output(job.output, answers_folder(job))


@contextmanager
def claimed(job: Job) -> Iterator[Path]:
    """Lock the job's folder. A new one starts with the usual one's answers: some may be its own."""
    folder, source = run_folder(job), answers_folder(job)
    with store.explained(folder), store.locked(folder):
        if source != folder and (source / store.CHECKPOINT).exists():
            with suppress(FileNotFoundError):
                shutil.copy(source / outputs.MANIFEST, folder)
            with suppress(FileNotFoundError):
                shutil.copytree(source / EXTRACTED, folder / EXTRACTED, dirs_exist_ok=True)
            with store.reading(source) as usual:
                store.copy_answers(usual.answers, folder / store.CHECKPOINT)
        if _owner_of(folder) != (us := _owner_for(job)):
            with atomic_file(folder / OWNER) as file:
                file.write(json.dumps(us._asdict()).encode())
        yield folder


def _owner_for(job: Job) -> _Owner:
    output = job.output.path
    if job.file:
        return _Owner(os.path.relpath(job.file, output.parent), output.name)
    described = job.model_dump(exclude={"output", "run"}, exclude_unset=True, warnings=False)
    return _Owner(keys.digest(repr(described)), output.name)


def _owner_of(folder: Path) -> _Owner | None:
    with suppress(OSError, ValueError, TypeError):
        return _Owner(**json.loads((folder / OWNER).read_bytes()))
    return None
