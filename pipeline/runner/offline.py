"""The commands that load no weights: check, export and prune."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from pipeline import hub, inputs, outputs, store
from pipeline.errors import RunError
from pipeline.job import Job
from pipeline.records import Answer, Request
from pipeline.runner import fingerprint
from pipeline.runner.counts import causes
from pipeline.runner.error_rate import check_error_rate
from pipeline.runner.models import Pins, settings_of
from pipeline.runner.publishing import publish
from pipeline.runner.survey import side_walk, survey
from pipeline.runner.watcher import Watcher
from pipeline.steps import Context, Plan
from pipeline.summary import Summary, blank


@dataclass(slots=True)
class Checked:
    summary: Summary = field(default_factory=lambda: blank("stopped"))
    input_rows: int = 0
    requests: int = 0  # that are missing and could be sent now
    prompt_tokens: int = 0
    longest_prompt: int = 0
    more_follow: bool = False  # whether some requests depend on work that is not done
    downloads: list[str] = field(default_factory=list)
    causes: list[tuple[int, str]] = field(default_factory=list)
    fatal: str | None = None  # why a run would stop


def check(job: Job, watcher: Watcher) -> Checked:
    """Changes nothing on disk, and calls no `python` step."""
    from pipeline.engine.prompts import check_requests

    checked, folder = Checked(), job.output.run_folder

    def measure(requests: list[Request]) -> list[Answer]:
        errors = []
        for request, result in zip(requests, check_requests(requests), strict=True):
            if isinstance(result, str):
                errors.append(Answer(request.key, finish_reason="error", error=result))
                continue
            checked.requests += 1
            checked.prompt_tokens += result
            checked.longest_prompt = max(checked.longest_prompt, result)
        watcher.indexing(checked.requests)
        return errors

    outputs.check_output(job.output, folder)
    with store.explained(folder), store.reading(folder) as checkpoint:
        pins = Pins(job, checkpoint.answers)
        with side_walk(job, checkpoint.answers, pins, watcher.indexing, calls_python=False) as walk:
            plan, settings = walk.plan, settings_of(walk.plan)
            for model, constraint in settings.constraints:
                from pipeline.engine.grammar import check_constraint  # seconds to import

                check_constraint(model, constraint)
            checked.summary = survey(walk, measure)
            index = plan.context.index
            checked.input_rows, checked.causes = len(index.spool), causes(index)
            waiting = [count.step for count in index.outcomes.tally() if count.status == "pending"]
            later = plan.steps[min(waiting, default=len(plan.steps)) + 1 :]
            checked.more_follow = any(
                step in later or (waiting and step.spec.turns) for step in plan.generating
            )
            checked.downloads = [model.name for model in settings.models if not hub.on_disk(model)]
            try:
                check_error_rate(walk)
            except RunError as error:
                checked.fatal = str(error)
    return checked


def export(job: Job, watcher: Watcher) -> Summary:
    folder = _run_folder(job)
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


def prune(job: Job, watcher: Watcher, confirm: Callable[[int, int, Summary], bool]) -> int | None:
    """Delete the answers that the job no longer reaches, if `confirm` agrees to how many of how
    many. Returns the bytes freed, or None if it did not."""
    folder = _run_folder(job)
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


def _run_folder(job: Job) -> Path:
    if not (job.output.run_folder / store.CHECKPOINT).exists():
        raise RunError(f"Nothing has been generated for {job.output.path}; run the job first.")
    return job.output.run_folder
