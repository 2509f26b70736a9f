"""Writes the output from the answers stored so far."""

from __future__ import annotations

from contextlib import ExitStack, closing

from pipeline import store
from pipeline.executor.python import PythonBackend
from pipeline.feedback.summary import Summary
from pipeline.job import Job
from pipeline.runner import fingerprint, indexing
from pipeline.runner.claims import folder_to_export_in
from pipeline.runner.models import Pins
from pipeline.runner.publishing import publish
from pipeline.runner.run_folder import begun_folder, check_output
from pipeline.runner.survey import side_walk, survey
from pipeline.runner.watcher import Watcher
from pipeline.steps import Context, Plan


def export(job: Job, watcher: Watcher, limited: bool = False) -> Summary:
    source = indexing.open_source(job)
    check_output(job)
    begun = begun_folder(job)
    folder = folder_to_export_in(job)
    with store.explained(begun), store.reading(begun) as checkpoint, ExitStack() as stack:
        answers, runs = checkpoint.answers, checkpoint.history.runs()
        pins = Pins(job, answers, trusting=True)
        version = fingerprint.of_job(job, source, pins, answers)
        is_current = fingerprint.index_holds(job, version, answers, checkpoint)
        if is_current and runs and runs[-1].job == version:
            with closing(PythonBackend()) as python:
                context = Context(job, pins, python.inspect, checkpoint, answers)
                context.extractions = indexing.extractions_of(job, answers)
                plan = Plan(context)
            plan.check_columns(checkpoint.facts.columns)
            index, summary = checkpoint, runs[-1].summary
        else:
            walk = stack.enter_context(side_walk(job, answers, pins, watcher.indexing))
            plan, index, summary = walk.plan, walk.index, survey(walk)
        watcher.writing()
        created = runs[0].started if runs else 0
        for notice in publish(plan, index, folder, source, summary, created, limited):
            watcher.notice(notice)
    return summary
