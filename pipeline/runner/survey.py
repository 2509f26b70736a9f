"""Walks a job over an index of its own, to see how far the stored answers go."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

from pipeline import inputs, store
from pipeline.executor.python import PythonBackend
from pipeline.feedback.errors import Tell, once_each
from pipeline.feedback.summary import Summary, new_summary
from pipeline.job import Job
from pipeline.records import Request
from pipeline.records.calls import (
    Embed,
    Invocation,
    Result,
    ToolInvocation,
    Unavailable,
    Validation,
)
from pipeline.runner import indexing
from pipeline.runner.counts import count_rows
from pipeline.runner.models import Pins
from pipeline.runner.walk import Walk
from pipeline.steps import Context, Plan


@contextmanager
def side_walk(
    job: Job,
    answers: store.Answers,
    pins: Pins,
    tick: indexing.Tick = lambda rows: None,
    calls_python: bool = True,
    tell: Tell = lambda notice: None,
    calls_tools: bool = False,
) -> Iterator[Walk]:
    """A walk with no model, which leaves the checkpoint's index as the last run left it."""
    source = indexing.open_source(job)
    with store.scratch() as index, closing(PythonBackend()) as python:
        context = Context(job, pins, python.inspect, index, answers, once_each(tell))
        context.extractions = indexing.extractions_of(job, answers, tick)
        context.structs = source.structs()
        walk = walk_over(context, source, tick, tell)
        walk.executor.attach(python, Validation)
        if calls_python:
            walk.executor.attach(python, Invocation, Embed)
        if calls_tools:
            walk.executor.attach(python, ToolInvocation)
        yield walk


def walk_over(context: Context, source: inputs.Source, tick: indexing.Tick, tell: Tell) -> Walk:
    """Fill the context's index, which is an empty one."""
    plan = Plan(context)
    indexing.read_input(plan, source, tick, tell)
    indexing.queue_rows(plan, source, tick)
    return Walk(plan, context.answers, context.index)


class Inspector:
    """Stands in for the model, and shows each block of missing requests to a function."""

    def __init__(self, inspect: Callable[[list[Request]], list[Result]]) -> None:
        """`inspect` may answer some of them."""
        self._inspect = inspect
        self._results: list[Result] = []

    def submit(self, calls: list[Request]) -> None:
        answered = {result.key: result for result in self._inspect(calls)}
        self._results += [answered.get(call.key) or Unavailable(call.key) for call in calls]

    def withdraw(self, keys: list[str]) -> None:
        """They were answered as they came."""

    def poll(self, timeout: float) -> list[Result]:
        results, self._results = self._results, []
        return results

    def stop(self) -> list[Result]:
        return []


def survey(walk: Walk, attend: Callable[[], object] = lambda: None) -> Summary:
    """Finish the walk."""
    while not walk.done:
        walk.tick(attend)
    summary = new_summary("stopped")
    count_rows(summary, walk)
    if not summary["rows"]["pending"]:
        summary["state"] = "complete"
    return summary


def first_rows(job: Job, count: int) -> Job:
    """The job on the head of its input, with no target to stop it sooner."""
    spec = job.input.model_copy(update={"limit": min(count, job.input.limit or count)})
    return job.model_copy(update={"input": spec, "target": None})
