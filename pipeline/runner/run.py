"""One run of a job: index, generate, commit, publish."""

from __future__ import annotations

import gc
import json
import sqlite3
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from dataclasses import replace
from functools import partial

from pipeline import inputs, store
from pipeline.documents.parts import Extracting
from pipeline.executor.python import PythonBackend
from pipeline.feedback.errors import PipelineError, RunError, once_each
from pipeline.feedback.summary import Summary, new_summary
from pipeline.job import Job
from pipeline.job.signatures import signatures
from pipeline.overnight.machine import Deadline, is_on_battery, keep_awake, occupy
from pipeline.overnight.places import on_synced_checkpoint
from pipeline.records import EngineSettings
from pipeline.records.calls import Embed, Invocation, ToolInvocation, Validation
from pipeline.report import write_report
from pipeline.runner import advice, indexing, redoing
from pipeline.runner.backends import ModelBackends
from pipeline.runner.claims import claimed
from pipeline.runner.counts import causes, count_rows
from pipeline.runner.error_rate import check_error_rate
from pipeline.runner.log import log, logged
from pipeline.runner.measuring import count_metrics
from pipeline.runner.models import Pins, served_models, settings_of
from pipeline.runner.publishing import publish, write_rejected
from pipeline.runner.redoing import RunFlags
from pipeline.runner.run_folder import check_output, run_folder
from pipeline.runner.signals import Signals
from pipeline.runner.survey import walk_over
from pipeline.runner.unused import on_unused_answers
from pipeline.runner.walk import Walk
from pipeline.runner.watcher import Watcher
from pipeline.runner.where import calls_where
from pipeline.steps import Context, Plan
from pipeline.store.redos import Redos
from pipeline.system import open_files
from pipeline.workers import Notice, Restart, Worker, start_worker
from pipeline.workers.resident import resident

COMMIT_SECONDS = 0.7  # with a slice of work on top, under a second
SAMPLE_SECONDS = REPORT_SECONDS = 10.0
HURRIED_REPORT_SECONDS = 0.3
HURRIED_VALUES = 10_000  # that are compared with their gold while a run is unfinished


class _OutOfTime(Exception):
    """The deadline has come."""


class Run:
    """One run of a job. Its `summary` stays true however `execute` ends.

    A subclass may replace the five methods that follow `execute`: where the rows come from, where
    answers are stored, which engine gives them, and what becomes of the result.
    """

    def __init__(self, job: Job, watcher: Watcher, flags: RunFlags) -> None:
        self.job, self.summary, self.folder = job, new_summary("running"), run_folder(job)
        self.flags = flags  # those that act once are taken out when they have
        self._asked = flags
        self.cause: str | None = None  # an example of the commonest failure
        self._watcher, self._began = watcher, time.monotonic()
        self._deadline = Deadline(job.run.until, job.run.duration)
        self._signals = Signals()
        self._walk: Walk | None = None
        self._committed = self._sampled = self._measured = -SAMPLE_SECONDS
        self._advised = False
        self._warn = once_each(self._tell)
        self._relay = once_each(self._tell, most=None)  # so that rows' warnings crowd none out

    def execute(self) -> Summary:
        """Raises `PipelineError`, or `Interrupted` after committing."""
        open_files.raise_limit()
        try:
            with self._signals.handled(), store.explained(self.folder):
                self.flags.check()
                source = self.open_source()
                check_output(self.job)
                with (
                    claimed(self.job, self._watcher.notice),
                    logged(self.folder),
                    keep_awake(),
                    occupy(),
                ):
                    log.info("Running %s", self.job.file or "a job from Python")
                    for warning in on_synced_checkpoint(self.folder):
                        self._tell(warning)
                    self._run_or_salvage(source)
                    log.info("Ended: %s", json.dumps(self.summary))
        except BaseException as error:
            if isinstance(error, PipelineError) and (caution := self.caution()):
                error.args = (f"{error}\n{caution}",)
            self._set_error_state(error)
            self._signals.check()
            raise
        return self.summary

    def caution(self) -> str:
        """What must follow any advice to run the same command again."""
        spent = self.flags.spent_since(self._asked)
        if not spent:
            return ""
        names = " and ".join(map(self.spell_flag, spent))
        return f"Next time leave out {names}, which would act again."

    def spell_flag(self, name: str) -> str:
        return f"--{name.replace('_', '-')}"

    def open_source(self) -> inputs.Source:
        return indexing.open_source(self.job)

    def open_store(self) -> AbstractContextManager[store.Store]:
        return store.writing(self.folder)

    def salvage(self) -> list[store.Salvaged]:
        """Of the files that `open_store` opens, when one is damaged."""
        return [store.salvage(self.folder / store.CHECKPOINT)]

    def start_engine(self, settings: EngineSettings) -> Worker:
        resident.unload()  # or its model would share the memory with this run's
        return start_worker(settings, self.job.run.cluster)

    def write(self, plan: Plan, index: store.Store, source: inputs.Source) -> list[str]:
        """Returns what the user should be told."""
        created = index.history.runs()[0].started
        return publish(plan, index, self.folder, source, self.summary, created, self.flags.limited)

    def _run_or_salvage(self, source: inputs.Source) -> None:
        try:
            self._run(source)
        except sqlite3.DatabaseError as error:
            if not store.is_damage(error):
                raise
            asides, saved = zip(*self.salvage(), strict=True)
            self._tell(
                f"The checkpoint was damaged ({error}). It is set aside as "
                f"{' and '.join(map(str, asides))}, and {sum(saved):,} answers were saved from it."
            )
            self.summary, self._walk = new_summary("running"), None
            self._run(source)

    def _run(self, source: inputs.Source) -> None:
        with self.open_store() as checkpoint:
            self._checkpoint, self._run_id = checkpoint, checkpoint.history.begin(self.summary)
            checkpoint.commit()
            try:
                with closing(self._python_backend()) as python:
                    walk = Walk(self._prepare(source, python), checkpoint.answers, checkpoint)
                    walk.executor.attach(python, Invocation, ToolInvocation, Validation, Embed)
                    self._generate(walk)
                self._publish(walk, source)
            except _OutOfTime:
                self.summary["state"] = "stopped"
            except BaseException as error:
                self._set_error_state(error)
                if not store.is_damage(error):
                    with suppress(OSError, sqlite3.Error):  # the first failure is the one to tell
                        self._record_early_end(error)
                raise
            self._commit()
            self._report()

    def _python_backend(self) -> PythonBackend:
        return PythonBackend(lambda: bool(self._signals.caught), self._check_stop)

    def _prepare(self, source: inputs.Source, python: PythonBackend) -> Plan:
        checkpoint = self._checkpoint
        answers = checkpoint.answers
        self._undo()
        flags = self.flags
        renews_models = flags.renews_models(self.job) and not answers.author
        pins = Pins(self.job, None if renews_models else answers)
        context = Context(
            self.job,
            pins,
            python.inspect,
            checkpoint,
            answers,
            tell=self._warn,
            structs=source.structs(),
            extractions=indexing.extractions_of(self.job, answers, self._on_indexing),
            retry_failed=flags.retry_failed,
        )
        plan = Plan(context)
        redoing.check_steps(plan, flags)
        has_failed = any(each.status == "failed" for each in checkpoint.outcomes.tally())
        departed = indexing.read_input(plan, source, self._on_indexing, self._tell)
        self.summary["departed"] = departed or 0
        self._ask_anew(plan, source, pins)
        # Shared answers are mostly other calls', and a trial leaves most rows out.
        if not answers.author and not flags.limited:
            walk_aside = partial(self._walk_aside, context, source)
            is_new_input = departed is not None
            if notice := on_unused_answers(context, is_new_input, walk_aside, self._attend_aside):
                self._tell(notice)
        restart = flags.retry_failed and has_failed
        indexing.queue_rows(plan, source, self._on_indexing, restart)
        return plan

    def _undo(self) -> None:
        """First, since it may bring back the models' revisions."""
        redos = Redos(self._checkpoint.answers, signatures(self.job))
        with self._signals.deferred():
            redos.save()
            redoing.undo(self.flags, redos, self._checkpoint, self.folder, self._tell)
            self.flags = self.flags.after_undoing()

    def _ask_anew(self, plan: Plan, source: inputs.Source, pins: Pins) -> None:
        """Only now that the job is known to be sound."""
        calls = []
        if self.flags.where is not None:
            with self._walk_aside(plan.context, source, calls_python=True) as walk:
                steps = redoing.calling_steps(plan) if self.flags.fresh else self.flags.redo
                calls = calls_where(walk, self.flags.where, steps, self._attend_aside, self._tell)
        with self._signals.deferred():
            if self.flags.asks_anew:
                self._tell(redoing.ask_anew(plan, self.flags, calls))
            pins.save(self._checkpoint.answers)
            plan.context.date = self._checkpoint.pin_date()
            self._checkpoint.commit()
            self.flags = self.flags.after_asking()

    @contextmanager
    def _walk_aside(
        self, context: Context, source: inputs.Source, calls_python: bool = False
    ) -> Iterator[Walk]:
        """Over the stored answers alone, to learn something before the run's own walk."""
        with store.scratch() as index, closing(self._python_backend()) as python:
            aside = replace(context, index=index, tell=_unsaid, retry_failed=False)
            walk = walk_over(aside, source, self._on_indexing, _unsaid)
            walk.executor.attach(python, Validation)
            if calls_python:
                walk.executor.attach(python, Invocation, Embed)
            yield walk

    def _attend_aside(self) -> None:
        self._checkpoint.commit()  # the results of the user's code
        self._check_stop()

    def _on_indexing(self, progress: int | Extracting) -> None:
        self._watcher.indexing(progress)
        self._check_stop()

    def _check_stop(self) -> None:
        self._signals.check()
        if self._deadline.passed():
            raise _OutOfTime

    def _generate(self, walk: Walk) -> None:
        """Until the walk is done or the deadline comes."""
        plan = walk.plan
        models = ModelBackends(
            lambda: self.start_engine(settings_of(plan)), served_models(plan), self._on_worker_event
        )
        models.attach(walk)
        self._walk = walk
        with self._signals.deferred(), _fewer_collections(), closing(models), suppress(_OutOfTime):
            try:
                while not walk.done:
                    walk.tick(lambda: self._periodic_tasks(walk, models), models.engine.capacity)
                    self._measure_now_and_then(walk)
            except (_OutOfTime, KeyboardInterrupt, RunError):
                walk.stop()
                raise
            finally:
                self._count_and_commit(walk, models)
                self._checkpoint.history.sample(self._run_id, self.summary)
                count_metrics(self.summary, walk, HURRIED_VALUES)
        if any("sampled" in each for each in self.summary["metrics"].values()) and walk.done:
            count_metrics(self.summary, walk)  # out here, a signal can cut it short
        check_error_rate(walk)

    def _measure_now_and_then(self, walk: Walk) -> None:
        """The first time imports the statistics, while the model loads and not during a stop."""
        if time.monotonic() - self._measured > SAMPLE_SECONDS and not walk.done:
            count_metrics(self.summary, walk, HURRIED_VALUES)
            self._measured = time.monotonic()

    def _periodic_tasks(self, walk: Walk, models: ModelBackends) -> None:
        """What must be done often, whatever the rows are doing."""
        self._check_stop()
        if (now := time.monotonic()) - self._committed > COMMIT_SECONDS:
            self._committed = now
            self._count_and_commit(walk, models)
            check_error_rate(walk)
        if now - self._sampled > SAMPLE_SECONDS:
            self._sampled = now
            self._checkpoint.history.sample(self._run_id, self.summary)
            log.info("rows %s, tokens %s", self.summary["rows"], self.summary["tokens"])
            self._advise(walk)
            if is_on_battery():
                self._relay("This machine is on battery. Connect the power for a long run.")

    def _on_worker_event(self, event: Notice | Restart) -> None:
        if isinstance(event, Notice):
            return self._relay(event.text)
        self.summary["restarts"] += 1
        self._checkpoint.history.sample(self._run_id, self.summary, event.reason)
        return self._tell(f"The engine is restarting: {event.reason}")

    def _advise(self, walk: Walk, is_final: bool = False) -> None:
        for warning in advice.on_low_mass(walk.plan, is_final):
            self._warn(warning)
        if not self._advised and (text := advice.on_repeated_columns(walk.plan, self._checkpoint)):
            self._advised = True
            self._tell(text)

    def _publish(self, walk: Walk, source: inputs.Source) -> None:
        if walk.done:  # the run works on its own copy, so a change need not have stopped it
            indexing.check_unchanged(source, self._checkpoint, walk.plan.context.extractions)
        self._advised = self._advised and not walk.done  # by now the whole size is known
        self._advise(walk, is_final=True)
        self._watcher.writing()
        self._checkpoint.verify()
        if self.summary["rows"]["failed"]:
            self.cause = causes(self._checkpoint)[0][1]
        for notice in self.write(walk.plan, self._checkpoint, source):
            self._tell(notice)
        self.summary["state"] = "complete" if walk.done else "stopped"

    def _count_and_commit(self, walk: Walk, models: ModelBackends) -> None:
        count_rows(self.summary, walk)
        models.count_work(self.summary)
        self._commit()
        self._watcher.progress(self.summary)

    def _commit(self) -> None:
        self.summary["seconds"]["total"] = round(time.monotonic() - self._began, 3)
        counted = self._checkpoint.facts.job if self._walk else None
        self._checkpoint.history.update(self._run_id, counted, self.summary)
        self._checkpoint.commit()

    def _record_early_end(self, error: BaseException) -> None:
        """Record a run that ended early."""
        self._commit()
        if self._walk and isinstance(error, RunError | KeyboardInterrupt):
            write_rejected(self.folder, self._checkpoint)
        self._report()

    def _report(self) -> None:
        hurried = self.summary["state"] == "stopped"
        seconds = HURRIED_REPORT_SECONDS if hurried else REPORT_SECONDS
        write_report(self.job, self.folder, self._checkpoint, seconds)

    def _set_error_state(self, error: BaseException) -> None:
        """Put an early end into the summary."""
        if self._signals.caught or isinstance(error, KeyboardInterrupt):
            self.summary["state"] = "stopped"
        elif isinstance(error, OSError | sqlite3.Error):
            self.summary |= {"state": "failed", "error": store.explain(error, self.folder)}
        else:
            known = isinstance(error, PipelineError)
            self.summary |= {"state": "failed", "error": str(error) if known else repr(error)}

    def _tell(self, text: str) -> None:
        log.warning("%s", text)
        self._watcher.notice(text)


def _unsaid(notice: str) -> None:
    """The run's own plan says it."""


@contextmanager
def _fewer_collections() -> Iterator[None]:
    """The window's rows are many, and hold no cycles: scanning them took a fifth of the time."""
    thresholds = gc.get_threshold()
    gc.set_threshold(100_000)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
