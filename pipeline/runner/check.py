"""Says what a run would do, with no weights loaded."""

from __future__ import annotations

from dataclasses import dataclass, field

from pipeline import store
from pipeline.feedback.errors import RunError
from pipeline.feedback.notices import once_each
from pipeline.feedback.summary import Summary, blank
from pipeline.job import Job
from pipeline.records import Answer, Request, Score
from pipeline.records.calls import Result
from pipeline.runner import advice
from pipeline.runner.counts import causes
from pipeline.runner.error_rate import check_error_rate
from pipeline.runner.models import Pins, settings_of
from pipeline.runner.outdated import Outdated
from pipeline.runner.run_folder import answers_folder, check_output
from pipeline.runner.survey import Inspector, side_walk, survey
from pipeline.runner.watcher import Watcher
from pipeline.system import hub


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
    from pipeline.engine.dry_run import DryRun  # seconds to import

    dry_run = DryRun(once_each(watcher.notice))
    checked, folder, counted = Checked(), answers_folder(job), set[str]()

    def measure(requests: list[Request]) -> list[Result]:
        errors: list[Result] = []
        for request, result in zip(requests, dry_run.requests(requests), strict=True):
            if isinstance(result, str):
                errors.append(Answer(request.key, finish_reason="error", error=result))
            elif request.text_key not in counted:
                counted.add(request.text_key)
                checked.requests += 1
                checked.prompt_tokens += result
                checked.longest_prompt = max(checked.longest_prompt, result)
        watcher.indexing(checked.requests)
        return errors

    check_output(job)
    with store.explained(folder), store.reading(folder) as checkpoint:
        pins = Pins(job, checkpoint.answers)
        answers, tick = checkpoint.answers, watcher.indexing
        with side_walk(job, answers, pins, tick, calls_python=False, tell=watcher.notice) as walk:
            plan, settings = walk.plan, settings_of(walk.plan)
            for model, constraint in settings.constraints:
                dry_run.constraint(model, constraint)
            walk.executor.attach(Inspector(measure), Request, Score)
            plan.context.on_answer = (outdated := Outdated(walk.index)).note
            checked.summary, index = survey(walk), walk.index
            for notice in outdated.notices():
                watcher.notice(notice)
            for advise in advice.on_identity, advice.on_repeated_columns, advice.on_small_splits:
                if text := advise(plan, index):
                    watcher.notice(text)
            checked.input_rows, checked.causes = len(index.spool), causes(index)
            waiting = [count.step for count in index.outcomes.tally() if count.status == "pending"]
            later = plan.steps[min(waiting, default=len(plan.steps)) + 1 :]
            checked.more_follow = any(
                step in later or (waiting and (step.spec.turns or step.spec.tools))
                for step in plan.generating
            )
            checked.downloads = [model.name for model in settings.models if not hub.on_disk(model)]
            try:
                check_error_rate(walk)
            except RunError as error:
                checked.fatal = str(error)
    return checked
