"""Generates datasets offline with MLX. `run` takes a job file, or a `Job` made in Python."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING

from pipeline.feedback.errors import JobError, PipelineError, RunError
from pipeline.feedback.summary import Summary

if TYPE_CHECKING:
    from pipeline.job import Job

__version__ = "0.2.0"
__all__ = ["Job", "JobError", "PipelineError", "RunError", "Summary", "run"]


def run(
    job: Job | str | os.PathLike[str],
    *,
    fresh: bool = False,
    retry_failed: bool = False,
    redo: str | Iterable[str] = (),
    undo_fresh: bool = False,
) -> Summary:
    """Run or resume a job, and return the summary that `pipeline run --json` prints.

    Raises `JobError` if the job is wrong, `RunError` if the run cannot go on, and
    `KeyboardInterrupt` on SIGINT or SIGTERM. Finished rows are committed first. Notices go to the
    `pipeline` logger.
    """
    from pipeline.job import Job, load_job
    from pipeline.runner.run import Run, RunFlags
    from pipeline.runner.watcher import Watcher

    loaded = job if isinstance(job, Job) else load_job(job)
    steps = (redo,) if isinstance(redo, str) else tuple(redo)
    return Run(loaded, Watcher(), RunFlags(fresh, undo_fresh, retry_failed, steps)).execute()


def __getattr__(name: str) -> type[Job]:
    if name == "Job":  # imported when asked for, so that `pipeline --help` does not wait for it
        from pipeline.job import Job

        return Job
    raise AttributeError(f"module 'pipeline' has no attribute {name!r}")
