"""Deletes the stored answers that a job no longer uses."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from pipeline import store
from pipeline.job import Job
from pipeline.runner.models import Pins
from pipeline.runner.run_folder import begun_folder, claimed
from pipeline.runner.survey import side_walk, survey
from pipeline.runner.walk import Walk
from pipeline.runner.watcher import Watcher


class Prunable(NamedTuple):
    stored: int
    unused: int
    unreached: int  # not used either, but perhaps only because their rows stopped short of them


def prune(
    job: Job, watcher: Watcher, confirm: Callable[[Prunable], bool], force: bool = False
) -> int | None:
    """With `force`, unreached answers go too. Returns the bytes freed, or None if not confirmed."""
    begun_folder(job)
    with claimed(job) as folder, store.writing(folder) as checkpoint:
        file, answers = folder / store.CHECKPOINT, checkpoint.answers
        before = file.stat().st_size
        answers.note_uses()
        with side_walk(job, answers, Pins(job, answers), watcher.indexing) as walk:
            survey(walk)
            not_read = answers.count_unused()
            if not force:
                _spare_unreached(walk, answers)
        unused = answers.count_unused()
        if not confirm(Prunable(len(answers), unused, not_read - unused)):
            return None
        answers.delete_unused()
        checkpoint.facts.job = None  # the index may be of another job, and rest on them
        checkpoint.compact()
        return max(before - file.stat().st_size, 0)


def _spare_unreached(walk: Walk, answers: store.Answers) -> None:
    """Unless every row got through, only the answers of those that did are known to be unused."""
    index, steps = walk.index, walk.plan.steps
    last_call = max((number for number, step in enumerate(steps) if step.calls), default=-1)
    settled = sum(1 for _ in index.outcomes.settled_rows(last_call))
    if settled < len(index.spool) or len(index.spool) == walk.plan.context.job.input.limit:
        answers.use_all_but(index.outcomes.settled_rows(last_call))
