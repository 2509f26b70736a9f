"""Writes the output from the answers stored so far."""

from __future__ import annotations

from contextlib import ExitStack

from pipeline import inputs, outputs, store
from pipeline.feedback.summary import Summary
from pipeline.job import Job
from pipeline.runner import fingerprint
from pipeline.runner.models import Pins
from pipeline.runner.publishing import publish
from pipeline.runner.survey import begun_folder, side_walk, survey
from pipeline.runner.watcher import Watcher
from pipeline.steps import Context, Plan


def export(job: Job, watcher: Watcher) -> Summary:
    folder = begun_folder(job)
    source = inputs.open_input(job.input, job.folder)
    outputs.check_output(job.output, folder)
    with store.explained(folder), store.reading(folder) as checkpoint, ExitStack() as stack:
        pins, runs = Pins(job, checkpoint.answers, trusting=True), checkpoint.history.runs()
        version = fingerprint.of_job(job, source, pins)
        if runs and runs[-1].job == version == checkpoint.facts.get("job"):
            plan = Plan(Context(job, pins, checkpoint.answers, checkpoint))
            plan.check_columns(checkpoint.facts.get("columns"))
            summary = runs[-1].summary
        else:
            walk = stack.enter_context(side_walk(job, checkpoint.answers, pins, watcher.indexing))
            plan, summary = walk.plan, survey(walk)
        watcher.writing()
        for notice in publish(plan, source, summary, runs[0].started if runs else 0):
            watcher.notice(notice)
    return summary
