"""Deletes the stored answers that a job no longer reaches."""

from __future__ import annotations

from collections.abc import Callable

from pipeline import store
from pipeline.feedback.summary import Summary
from pipeline.job import Job
from pipeline.runner.models import Pins
from pipeline.runner.survey import begun_folder, side_walk, survey
from pipeline.runner.watcher import Watcher


def prune(job: Job, watcher: Watcher, confirm: Callable[[int, int, Summary], bool]) -> int | None:
    """`confirm` is told how many of how many. Returns the bytes freed, or None if it refused."""
    folder = begun_folder(job)
    file = folder / store.CHECKPOINT
    with store.explained(folder), store.locked(folder), store.writing(folder) as checkpoint:
        answers, before = checkpoint.answers, file.stat().st_size
        answers.note_uses()
        with side_walk(job, answers, Pins(job, answers), watcher.indexing) as walk:
            summary = survey(walk)
        if not confirm(answers.count_unused(), len(answers), summary):
            return None
        answers.delete_unused()
        checkpoint.facts.set(job=None)  # the index may be of another job, and rest on them
        checkpoint.compact()
        return max(before - file.stat().st_size, 0)
