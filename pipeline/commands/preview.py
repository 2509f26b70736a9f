"""Takes a few rows through every step, keeping their answers for the real run."""

from __future__ import annotations

import functools
from contextlib import ExitStack, closing
from dataclasses import dataclass

from pipeline import store
from pipeline.commands.estimate import Estimate, estimate
from pipeline.executor import Served
from pipeline.feedback.summary import new_summary
from pipeline.job import Job
from pipeline.records import Answer, Request, Score
from pipeline.records.calls import Result
from pipeline.runner import advice
from pipeline.runner.backends import Inspector, ModelBackends, text_of
from pipeline.runner.claims import claimed
from pipeline.runner.counts import row_counts
from pipeline.runner.models import Pins, served_models, settings_of
from pipeline.runner.run_folder import check_output
from pipeline.runner.session import (
    ALL_CODE,
    VALIDATORS,
    Session,
    first_rows,
    scratch_session,
    unoptimized,
)
from pipeline.runner.signals import Signals
from pipeline.runner.watcher import Watcher
from pipeline.steps.item import Item
from pipeline.workers import Notice, Restart, Worker, start_worker

UPCOMING = 2000  # the requests whose prompts are looked at for shared prefixes


@dataclass(frozen=True, slots=True)
class PreviewRows:
    """The rows of a preview, with the prompts that were sent for them."""

    outcomes: list[store.Outcome]
    steps: list[str]
    asked: list[tuple[Request, Answer]]
    prompts: dict[str, Request]  # the first of each step, by its name


def preview(job: Job, rows: int, watcher: Watcher) -> tuple[PreviewRows, Estimate | None]:
    """The estimate is None if no row of the preview got as far as the work that is left."""
    check_output(job)
    signals = Signals()
    with signals.handled(), claimed(job, watcher.notice) as folder, ExitStack() as stack:
        checkpoint = stack.enter_context(store.writing(folder))
        stack.callback(checkpoint.commit)
        answers = checkpoint.answers
        pins = Pins(job, checkpoint.answers)
        whole = stack.enter_context(
            scratch_session(job, answers, pins, VALIDATORS, watcher.indexing, watcher.notice)
        )
        first = unoptimized(first_rows(job, rows))
        head = stack.enter_context(scratch_session(first, answers, pins, ALL_CODE))
        pins.save(answers)

        @functools.cache
        def worker() -> Worker:
            started = start_worker(settings_of(head.plan), job.run.cluster)
            return stack.enter_context(closing(started))

        def tell(event: Notice | Restart) -> None:
            watcher.notice(text_of(event))

        models = ModelBackends(worker, served_models(head.plan), tell)
        stack.callback(models.servers.close)
        shown = _generate(head, models, checkpoint, signals, watcher)
        upcoming, count = _upcoming(whole, head, shown)
        if not upcoming:
            return shown, None if _waits_for_code(whole) else Estimate(0, 0, 0)
        if not count or all(request.priority != upcoming[0].priority for request, _ in shown.asked):
            return shown, None
        batch_size = job.run.batch_size
        return shown, estimate(worker, models.servers, upcoming, count, shown.asked, batch_size)


def _generate(
    session: Session,
    models: ModelBackends,
    checkpoint: store.Store,
    signals: Signals,
    watcher: Watcher,
) -> PreviewRows:
    plan = session.plan
    summary = new_summary("running")
    asked: list[tuple[Request, Answer]] = []
    prompts: dict[str, Request] = {}

    def note(step: str, item: Item, request: Request, answer: Answer) -> None:
        asked.append((request, answer))
        prompts.setdefault(step, request)

    session.walk.on_answer = note
    date = checkpoint.pin_date()
    session.generate(models, date, checkpoint.commit, signals, summary, watcher.progress)
    watcher.progress(summary)
    for warning in advice.on_low_mass(plan, is_final=True):
        watcher.notice(warning)
    outcomes = session.index.outcomes.read("kept", "filtered", "failed")
    return PreviewRows(list(outcomes), [step.label for step in plan.steps], asked, prompts)


def _waits_for_code(whole: Session) -> bool:
    """Whether requests may follow that only the user's code can tell."""
    waiting = (each.step for each in whole.index.outcomes.tally() if each.status == "pending")
    steps = whole.plan.steps
    return any(step.model_steps for step in steps[min(waiting, default=len(steps)) :])


def _upcoming(whole: Session, head: Session, shown: PreviewRows) -> tuple[list[Request], float]:
    """Missing requests of the earliest step that has any, and how many such the job has."""
    missing: list[Request] = []

    def collect(requests: list[Request]) -> list[Result]:
        missing.extend(requests)
        return []

    whole.walk.executor.attach(Inspector(collect), Request, Score, Served)
    whole.run(until=lambda: len(missing) >= UPCOMING)
    priority = min((request.priority for request in missing), default=0)
    upcoming = [request for request in missing if request.priority == priority]
    in_sample = sum(request.priority == priority for request, _ in shown.asked)
    unseen = whole.walk.window.queued
    count = len(upcoming) + unseen * in_sample / len(head.index.spool)
    if target := whole.plan.context.job.total_target:
        kept = sum(outcome.status == "kept" for outcome in shown.outcomes)
        count = min(count, (target - row_counts(whole.walk)["kept"]) * in_sample / max(kept, 0.5))
    return upcoming, count
