"""A hash of all that decides a job's outcomes. While it holds, so does the store's index."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from pipeline import __version__, inputs
from pipeline.job import Input, Job, generation, modules
from pipeline.job.steps import REFERENCE
from pipeline.records import Model, keys


def of_input(job: Job, source: inputs.Source) -> str:
    return keys.digest([__version__, source.fingerprint, job.input.id])


def of_job(job: Job, source: inputs.Source, pin: Callable[[generation.ModelSpec], Model]) -> str:
    """Found without compiling a step or importing the user's code, so that `status` is quick."""

    def content(value: Any, key: str = "") -> Any:
        match value:
            case generation.ModelSpec():
                return keys.model_identity(pin(value))
            case BaseModel():
                return {name: content(part, name) for name, part in value}
            case list():
                return [content(part) for part in value]
            case Path() if value.is_file():
                return hashlib.blake2b(value.read_bytes()).hexdigest()
            case Path():
                return str(value)
            case str() if key in ("python", "schema_") and REFERENCE.fullmatch(value):
                return modules.version(value, job.folder)
        return value

    steps = [content(step) for _, step in job.resolved_steps()]
    tables = {
        name: inputs.open_input(Input(path=[path]), job.folder).fingerprint
        for name, path in job.tables.items()
    }
    output = job.output.model_dump(exclude={"path", "columns"})
    if output["format"] in ("jsonl", "parquet"):  # the same rows, written another way
        del output["format"]
    return keys.digest(
        [of_input(job, source), steps, tables, job.sampling.seed, job.target, output]
    )
