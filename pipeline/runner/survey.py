"""Walks a job with no model and an index of its own, to see how far the stored answers go."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from pipeline import store
from pipeline.feedback.errors import RunError
from pipeline.feedback.summary import Summary, blank
from pipeline.job import Job
from pipeline.records import Answer, Request
from pipeline.runner import indexing
from pipeline.runner.counts import count_rows
from pipeline.runner.models import Pins
from pipeline.runner.walk import Walk
from pipeline.steps import Context, Plan
from pipeline.workers.base import WINDOW


@contextmanager
def side_walk(
    job: Job,
    answers: store.Answers,
    pins: Pins,
    tick: indexing.Tick = lambda rows: None,
    calls_python: bool = True,
    tell: indexing.Tell = lambda notice: None,
) -> Iterator[Walk]:
    """A walk that leaves the checkpoint's index as the last run left it."""
    source = indexing.open_source(job)
    with store.scratch() as index:
        plan = Plan(Context(job, pins, answers, index, calls_python=calls_python))
        indexing.prepare(plan, source, tick, tell)
        yield Walk(plan)


def survey(
    walk: Walk, inspect: Callable[[list[Request]], list[Answer]] = lambda requests: []
) -> Summary:
    """Finish the walk. `inspect` sees each block of missing requests, and may answer some."""
    while not walk.done:
        requests = walk.advance(WINDOW)
        for answer in inspect(requests):
            walk.answer(answer)
        walk.abandon()
    summary = blank("stopped")
    count_rows(summary, walk)
    if not summary["rows"]["pending"]:
        summary["state"] = "complete"
    return summary


def first_rows(job: Job, count: int) -> Job:
    """The job on the head of its input, with no target to stop it sooner."""
    spec = job.input.model_copy(update={"limit": min(count, job.input.limit or count)})
    return job.model_copy(update={"input": spec, "target": None})


def begun_folder(job: Job) -> Path:
    """The job's run folder, for a command that needs a checkpoint there."""
    if not (job.output.run_folder / store.CHECKPOINT).exists():
        raise RunError(f"Nothing has been generated for {job.output.path}; run the job first.")
    return job.output.run_folder
