"""The boundary between a run and the place where its engine is."""

from __future__ import annotations

import os
import pkgutil
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import Protocol

from pipeline.feedback.errors import JobError
from pipeline.records import Constraint, Engine, EngineSettings, Model, Request, Usage
from pipeline.workers.messages import Event, Refused

ENGINE_CAPACITY = 4096  # the requests that one engine should have to choose from
_COUNTS = ("prompt", "prompt_computed", "completion", "drafted", "draft_accepted", "steps")


class Worker(Protocol):
    """Answers each submitted request once, unless it is cancelled."""

    @property
    def usage(self) -> Usage:
        """Totals over every restart and machine."""

    @property
    def capacity(self) -> int:
        """How many unanswered requests keep it busy. It may change during a run."""

    def submit(self, requests: list[Request]) -> None:
        """Queue requests without waiting, before `Ready` too."""

    def cancel(self, keys: list[str]) -> None:
        """Drop requests. An answer that is already on its way may still arrive."""

    def save(self) -> None:
        """Ask for what is written so far. It comes as unfinished answers, and then `Saved`."""

    def poll(self, timeout: float) -> list[Event]:
        """What has happened, waiting up to `timeout` seconds for something to.

        Raises `JobError` or `RunError` once it cannot go on, after all earlier events.
        """

    def close(self) -> None:
        """Stop at once, dropping what is unanswered."""


class LocalWorker(Worker, Protocol):
    """One on this machine, which can serve one run after another."""

    def check(self, model: Model, constraint: Constraint) -> None:
        """Compile a constraint, before any request that is submitted later. May be `Refused`."""


def refusals(engine: Engine, model: Model, constraint: Constraint) -> list[Refused]:
    try:
        engine.check(model, constraint)
    except JobError as error:
        return [Refused(constraint, str(error))]
    return []


def load_engine(settings: EngineSettings) -> Engine:
    """Build the engine. The variable lets tests put a fake one behind the real boundary."""
    name = os.environ.get("_PIPELINE_ENGINE", "pipeline.engine.engine:Engine")
    return pkgutil.resolve_name(name)(settings)


def since(earlier: Usage, now: Usage) -> Usage:
    """The counts that one engine has added. Memory is as it is now."""
    counts = {name: getattr(now, name) - getattr(earlier, name) for name in _COUNTS}
    return replace(now, **counts, rounds=dict(Counter(now.rounds) - Counter(earlier.rounds)))


def total(usages: Iterable[Usage]) -> Usage:
    """Counts add up. Memory is that of the largest engine."""
    result = Usage()
    for usage in usages:
        for name in _COUNTS:
            setattr(result, name, getattr(result, name) + getattr(usage, name))
        result.rounds = dict(Counter(result.rounds) + Counter(usage.rounds))
        result.peak_memory_bytes = max(result.peak_memory_bytes, usage.peak_memory_bytes)
        result.kv_bytes_per_token = max(result.kv_bytes_per_token, usage.kv_bytes_per_token)
        result.memory_budget_bytes = usage.memory_budget_bytes or result.memory_budget_bytes
    return result
