"""Takes variants of a job over the same rows, keeping their answers for a real run."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace

from pipeline import store
from pipeline.commands.variants import Variant, blaming
from pipeline.feedback.errors import RunError, once_each
from pipeline.feedback.summary import Cost, Difference, VariantSummary, new_summary
from pipeline.metrics.predictions import Predictions
from pipeline.overnight.machine import keep_awake, occupy
from pipeline.records import Answer, EngineSettings, Model, Request
from pipeline.runner.backends import ModelBackends
from pipeline.runner.claims import claimed
from pipeline.runner.counts import causes, count_rows
from pipeline.runner.measuring import describe, gather
from pipeline.runner.models import Pins, check_addresses, served_models, settings_of
from pipeline.runner.run import COMMIT_SECONDS
from pipeline.runner.signals import Signals
from pipeline.runner.survey import side_walk
from pipeline.runner.walk import Walk
from pipeline.runner.watcher import Watcher
from pipeline.steps import Item
from pipeline.workers import Notice, Restart, start_worker


class Comparison:
    """The variants go one after another through one engine, so a model is loaded once."""

    def __init__(self, variants: list[Variant], watcher: Watcher) -> None:
        self._variants, self._watcher = variants, watcher
        self._tell, self._signals = once_each(watcher.notice), Signals()
        self._committed = 0.0
        self._input: str | None = None  # its fingerprint

    def execute(self) -> list[VariantSummary]:
        """Raises `PipelineError`, or `Interrupted` after committing."""
        job = self._variants[0].job
        with self._signals.handled(), claimed(job, self._tell) as folder, ExitStack() as stack:
            self._store = stack.enter_context(store.writing(folder))
            stack.callback(self._store.commit)
            settings, served = self._validate()
            stack.enter_context(keep_awake())
            stack.enter_context(occupy())
            models = ModelBackends(
                lambda: start_worker(settings, job.run.cluster), served, self._hear
            )
            stack.enter_context(closing(models))
            summaries, baseline = [], None
            for number, variant in enumerate(self._variants, 1):
                self._watcher.variant(number, len(self._variants))
                with self._walk(variant) as walk:
                    summary, gathered = self._run(variant, walk, models)
                if baseline is None:
                    baseline = gathered
                else:
                    summary["differences"] = _differences(baseline, gathered)
                summaries.append(summary)
            return summaries

    @contextmanager
    def _walk(self, variant: Variant) -> Iterator[Walk]:
        """Without the target, which each variant would reach after other rows."""
        job, answers = variant.job.model_copy(update={"target": None}), self._store.answers
        pins = Pins(job, answers)
        with side_walk(
            job, answers, pins, self._watcher.indexing, tell=self._tell, calls_tools=True
        ) as walk:
            self._input = self._input or walk.index.facts.input
            if walk.index.facts.input != self._input:
                raise RunError("The input changed, so the variants would not have the same rows.")
            yield walk
            pins.save(answers)

    def _validate(self) -> tuple[EngineSettings, list[Model]]:
        """Compile every variant. Returns their one engine's settings, and their served models."""
        each, served = [], []
        for variant in self._variants:
            with blaming(variant.values), self._walk(variant) as walk:
                each.append(settings_of(walk.plan))
                served += served_models(walk.plan)
        check_addresses(served, "--vary")
        if any(variant.job.target for variant in self._variants):
            self._tell("target is ignored, so that every variant has the same rows; use --limit.")
        settings = replace(
            each[0],
            models=tuple(dict.fromkeys(model for one in each for model in one.models)),
            constraints=tuple(dict.fromkeys(pair for one in each for pair in one.constraints)),
            secrets=tuple(name for one in each for name in one.secrets),
        )
        return settings, served

    def _run(
        self, variant: Variant, walk: Walk, models: ModelBackends
    ) -> tuple[VariantSummary, dict[str, Predictions]]:
        progress, bill, before = new_summary("running"), _Bill(), models.generated
        walk.plan.context.on_answer, walk.plan.context.date = bill.add, self._store.pin_date()
        models.attach(walk)

        def attend() -> None:
            self._signals.check()
            if (now := time.monotonic()) - self._committed > COMMIT_SECONDS:
                self._committed = now
                self._store.commit()
                count_rows(progress, walk)
                models.count_work(progress)
                self._watcher.progress(progress)

        with self._signals.deferred():
            try:
                while not walk.done:
                    walk.tick(attend, models.engine.capacity)
            except (KeyboardInterrupt, RunError):
                walk.stop()
                raise
            finally:
                self._store.commit()
        count_rows(progress, walk)
        rows, gathered = progress["rows"], gather(walk)
        summary: VariantSummary = {
            "vary": variant.values,
            "rows": rows,
            "yield": rows["kept"] / max(sum(rows.values()), 1),
            "funnel": progress["funnel"],
            "failure": causes(walk.index)[0][1] if rows["failed"] else None,
            "cost": bill.cost,
            "generated": models.generated - before,
            "metrics": describe(walk, gathered),
            "differences": {},
        }
        return summary, gathered

    def _hear(self, event: Notice | Restart) -> None:
        self._tell(
            event.text if isinstance(event, Notice) else f"The engine is restarting: {event.reason}"
        )


class _Bill:
    """What a variant would cost if nothing were stored: each distinct request, once."""

    def __init__(self) -> None:
        self.cost: Cost = {"requests": 0, "prompt_tokens": 0, "completion_tokens": 0}
        self._seen: set[int] = set()

    def add(self, step: str, item: Item, request: Request, answer: Answer) -> None:
        if (work := hash((request.text_key, request.sampling.max_tokens))) not in self._seen:
            self._seen.add(work)
            self.cost["requests"] += 1
            self.cost["prompt_tokens"] += answer.prompt_tokens
            self.cost["completion_tokens"] += answer.completion_tokens


def _differences(
    baseline: dict[str, Predictions], other: dict[str, Predictions]
) -> dict[str, Difference]:
    if not (steps := [step for step in baseline if step in other]):
        return {}
    from pipeline.metrics.intervals import by_row, paired_difference  # slow to import

    found = {s: paired_difference(by_row(baseline[s].table), by_row(other[s].table)) for s in steps}
    return {step: difference for step, difference in found.items() if difference}
