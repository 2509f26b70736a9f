"""Runs the head of a job on a given engine, with no checkpoint, for `pipeline bench`."""

from __future__ import annotations

from dataclasses import dataclass

from pipeline import store
from pipeline.job import Job
from pipeline.records import EngineSettings
from pipeline.runner.driver import Driver
from pipeline.runner.models import Pins, settings_of
from pipeline.runner.survey import first_rows, side_walk
from pipeline.steps import Context, Plan
from pipeline.summary import Summary, blank
from pipeline.workers import Worker


@dataclass(frozen=True, slots=True)
class Rehearsal:
    summary: Summary
    outcomes: list[store.Outcome]  # in input order


def engine_settings(job: Job) -> EngineSettings:
    with store.scratch() as nothing:
        return settings_of(Plan(Context(job, Pins(job, None), nothing.answers, nothing)))


def rehearse(job: Job, rows: int, worker: Worker) -> Rehearsal:
    """Take the first input rows through every step. The worker is left open."""
    head, summary = first_rows(job, rows), blank("complete")
    with store.scratch() as nothing, side_walk(head, nothing.answers, Pins(job, None)) as walk:
        driver = Driver(walk, lambda: worker)
        while not walk.done:
            driver.turn()
        driver.count(summary)
        outcomes = walk.plan.context.index.outcomes.read("kept", "filtered", "failed")
        return Rehearsal(summary, list(outcomes))
