"""Generates datasets offline with MLX.

`generate` takes rows and returns rows. `run` takes a job file, or a `Job` made in Python.
"""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING

from pipeline.feedback.errors import JobError, PipelineError, RunError
from pipeline.feedback.summary import Summary
from pipeline.usercode.asking import Ask, Drop
from pipeline.version import VERSION

if TYPE_CHECKING:
    from pipeline.api.result import Generated
    from pipeline.api.rows import Rows
    from pipeline.job import Job

__version__ = VERSION
__all__ = [
    "Ask",
    "Drop",
    "Job",
    "JobError",
    "PipelineError",
    "RunError",
    "Summary",
    "generate",
    "run",
    "unload",
]


def generate(
    rows: Rows,
    *,
    fresh: bool = False,
    retry_failed: bool = False,
    redo: str | Iterable[str] = (),
    redo_where: str | None = None,
    undo_redo: str | Iterable[str] = (),
    undo_fresh: bool = False,
    quiet: bool = False,
    **keys: object,
) -> Generated:
    """Run a job on a list of dicts, a `datasets.Dataset` or a pandas frame.

        pipeline.generate([{"word": "tide"}], model=MODEL, prompt="Define {{ word }}.")

    `keys` are a job file's. Returns the kept rows as a `datasets.Dataset`, which also has the
    `rejected` rows, the run's `summary` and the path of its `report`.

    With no `output`, answers are stored in the user's cache folder, and no call generates one that
    is there. The model stays loaded for the next call, until `unload`. Raises as `run` does.
    """
    from pipeline.api.call import call
    from pipeline.runner.redoing import RunFlags

    flags = RunFlags(fresh, undo_fresh, retry_failed, _names(redo), _names(undo_redo), redo_where)
    return call(rows, keys, flags, quiet)


def unload() -> None:
    """Free the memory of the model that `generate` has left loaded."""
    from pipeline.workers.resident import resident

    resident.unload()


def run(
    job: Job | str | os.PathLike[str],
    *,
    fresh: bool = False,
    retry_failed: bool = False,
    redo: str | Iterable[str] = (),
    redo_where: str | None = None,
    undo_redo: str | Iterable[str] = (),
    undo_fresh: bool = False,
) -> Summary:
    """Run or resume a job, and return the summary that `pipeline run --json` prints.

    Raises `JobError` if the job is wrong, `RunError` if the run cannot go on, and
    `KeyboardInterrupt` on SIGINT or SIGTERM. Finished rows are committed first. Notices go to the
    `pipeline` logger.
    """
    from pipeline.job import Job, load_job
    from pipeline.runner.redoing import RunFlags
    from pipeline.runner.run import Run
    from pipeline.runner.watcher import Watcher

    loaded = job if isinstance(job, Job) else load_job(job)
    flags = RunFlags(fresh, undo_fresh, retry_failed, _names(redo), _names(undo_redo), redo_where)
    return Run(loaded, Watcher(), flags).execute()


def _names(steps: str | Iterable[str]) -> tuple[str, ...]:
    return (steps,) if isinstance(steps, str) else tuple(steps)


def __getattr__(name: str) -> type[Job]:
    if name == "Job":  # imported when asked for, so that `pipeline --help` does not wait for it
        from pipeline.job import Job

        return Job
    raise AttributeError(f"module 'pipeline' has no attribute {name!r}")
