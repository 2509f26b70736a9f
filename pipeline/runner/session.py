"""A job at work: compiled, with its rows in an index, and walked. Every command drives one.

`run` has its session on the checkpoint's own index. The other commands take a `scratch_session`,
which shares the job's stored answers but leaves that index as the last run left it.
"""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import replace

from pipeline import inputs, store
from pipeline.executor.python import PythonBackend
from pipeline.feedback.errors import OutOfBudget, RunError, Tell, once_each
from pipeline.feedback.summary import Summary, new_summary
from pipeline.job import Job
from pipeline.job.job import TargetByValue
from pipeline.records.calls import Embed, Invocation, ToolInvocation, Validation
from pipeline.runner import indexing
from pipeline.runner.backends import ModelBackends
from pipeline.runner.counts import count_rows, count_values
from pipeline.runner.models import Pins
from pipeline.runner.signals import Signals
from pipeline.runner.walk import Walk
from pipeline.steps.base import Context
from pipeline.steps.plan import Plan
from pipeline.system.garbage import fewer_collections
from pipeline.workers.base import ENGINE_CAPACITY

COMMIT_SECONDS = 0.7  # with a slice of work on top, under a second

# Which of the user's code a session may call. A tool can act on the world, so it comes last.
Calls = tuple[type[Invocation], ...]
VALIDATORS: Calls = (Validation,)
FUNCTIONS: Calls = (*VALIDATORS, Invocation, Embed)
ALL_CODE: Calls = (*FUNCTIONS, ToolInvocation)

CheckIn = Callable[[], object]  # called several times a second; it may raise to end the work


class OutOfTime(Exception):
    """The deadline has come."""


def ignore(*arguments: object) -> None:
    pass


class Session:
    """Call `read_input` and `begin`. Then `generate` asks the models for what is missing, while
    `run` and `survey` only go as far as the stored answers do."""

    walk: Walk

    def __init__(
        self,
        job: Job,
        source: inputs.Source,
        pins: Pins,
        answers: store.Answers,
        index: store.Store,
        python: PythonBackend,
        tick: indexing.Tick = ignore,
        tell: Tell = ignore,
        retry_failed: bool = False,
    ) -> None:
        """Compile the job. Raises `JobError`."""
        self.source = source
        self.index = index
        self._python = python
        self._tick = tick
        self._tell = tell
        self._models: ModelBackends | None = None
        index.image_files.forget_changed()
        structs = source.structs()
        context = Context(
            job,
            pins,
            python.inspect,
            index,
            answers,
            tell=once_each(tell),
            input_files=structs.keys(),
            structs=structs,
            surroundings=source.surroundings,
            extractions=indexing.extractions_of(job, answers, index, tick),
            retry_failed=retry_failed,
        )
        self.plan = Plan(context)

    def read_input(self) -> int | None:
        """Returns how many rows have left the input, or None if it is unchanged."""
        return indexing.read_input(self.plan, self.source, self._tick, self._tell)

    def begin(self, calls: Calls, restart: bool = False) -> None:
        """Queue the rows that have work."""
        indexing.queue_rows(self.plan, self.source, self._tick, restart)
        self.start_walk(calls)

    def start_walk(self, calls: Calls) -> None:
        """With the rows that are queued."""
        self.walk = Walk(self.plan)
        self.walk.executor.attach(self._python, *calls)

    def compile_anew(self, calls: Calls) -> None:
        """Begin again, with the verdicts as they are now."""
        generated = self.walk.recorder.answers_generated
        self.plan = Plan(replace(self.plan.context, retry_failed=False))
        self.read_input()
        self.begin(calls)
        self.walk.recorder.answers_generated = generated

    def run(self, check_in: CheckIn = ignore, until: Callable[[], bool] = lambda: False) -> None:
        """Take the rows as far as they go. One that needs a call that nothing makes is pending."""
        with fewer_collections():
            while not self.walk.done and not until():
                capacity = self._models.engine.capacity if self._models else ENGINE_CAPACITY
                self.walk.tick(check_in, capacity)

    def survey(self, check_in: CheckIn = ignore) -> Summary:
        """Run, and say how far the job is."""
        self.run(check_in)
        summary = new_summary("stopped")
        count_rows(summary, self.walk)
        count_values(summary, self.plan)
        if not summary["rows"]["pending"]:
            summary["state"] = "complete"
        return summary

    def generate(
        self,
        models: ModelBackends,
        date: str,
        commit: Callable[[], object],
        signals: Signals,
        summary: Summary,
        on_progress: Callable[[Summary], object],
        check_in: CheckIn = ignore,
    ) -> None:
        """Run with the models. However it ends, what was generated is committed and counted."""
        self._models = models
        models.attach(self.walk)
        self.plan.context.date = date
        committed = -float("inf")

        def count_and_commit() -> None:
            count_rows(summary, self.walk)
            models.count_work(summary)
            commit()

        def commit_now_and_then() -> None:
            nonlocal committed
            signals.check()
            if time.monotonic() - committed > COMMIT_SECONDS:
                committed = time.monotonic()
                count_and_commit()
                on_progress(summary)
            check_in()

        with signals.deferred():
            try:
                self.run(commit_now_and_then)
            except (OutOfTime, OutOfBudget, KeyboardInterrupt, RunError):
                self.walk.stop()
                raise
            finally:
                count_values(summary, self.plan)
                count_and_commit()


LookAhead = Callable[[Job, Calls], AbstractContextManager[Session]]


@contextmanager
def scratch_session(
    job: Job,
    answers: store.Answers,
    pins: Pins,
    calls: Calls,
    tick: indexing.Tick = ignore,
    tell: Tell = ignore,
    source: inputs.Source | None = None,
    python: PythonBackend | None = None,
) -> Iterator[Session]:
    """A session that has begun, on an index of its own."""
    source = source or indexing.open_source(job)
    with store.scratch() as index, closing(python or PythonBackend()) as python:
        session = Session(job, source, pins, answers, index, python, tick, tell)
        session.read_input()
        session.begin(calls)
        yield session


def first_rows(job: Job, count: int) -> Job:
    """The job on the head of its input, with no target to stop it sooner."""
    spec = job.input.model_copy(update={"limit": min(count, job.input.limit or count)})
    return job.model_copy(update={"input": spec, "target": None})


def with_endless_target(job: Job) -> Job:
    """The job with a target that nothing fills. One by value still gives each row its value."""
    target = job.target
    if isinstance(target, TargetByValue):
        return job.model_copy(update={"target": target.model_copy(update={"rows": sys.maxsize})})
    return job.model_copy(update={"target": None})


def unoptimized(job: Job) -> Job:
    """The job with every step run for every row, even for those of a value that has enough."""
    run = job.run.model_copy(update={"optimize": False})
    return job.model_copy(update={"run": run, "target": job.total_target})
