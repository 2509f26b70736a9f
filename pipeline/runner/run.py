"""One run of a job: index, generate, commit, publish."""

from __future__ import annotations

import json
import math
import sqlite3
import time
from contextlib import AbstractContextManager, closing, suppress

from pipeline import inputs, store
from pipeline.documents.parts import Extracting
from pipeline.executor.python import PythonBackend
from pipeline.feedback.errors import OutOfBudget, PipelineError, RunError, once_each
from pipeline.feedback.summary import Summary, new_summary
from pipeline.inputs.reviews import read_reviews
from pipeline.job import Job
from pipeline.job.signatures import signatures
from pipeline.overnight.machine import Deadline, is_on_battery, keep_awake, occupy
from pipeline.overnight.places import on_synced_checkpoint
from pipeline.records import EngineSettings
from pipeline.report.page import write_report
from pipeline.runner import advice, indexing, redoing
from pipeline.runner.backends import ModelBackends, text_of
from pipeline.runner.claims import claimed
from pipeline.runner.counts import causes, check_error_rate, count_metrics
from pipeline.runner.log import log, logged
from pipeline.runner.longest_line import load_tokenizer
from pipeline.runner.models import Pins, check_extras, served_models, settings_of
from pipeline.runner.publishing import publish, write_rejected
from pipeline.runner.redoing import RunFlags
from pipeline.runner.regenerating import Regeneration
from pipeline.runner.run_folder import check_output, run_folder
from pipeline.runner.session import (
    ALL_CODE,
    FUNCTIONS,
    Calls,
    LookAhead,
    OutOfTime,
    Session,
    scratch_session,
)
from pipeline.runner.signals import Signals
from pipeline.runner.unused import on_unused_answers
from pipeline.runner.walk import Walk
from pipeline.runner.watcher import Watcher
from pipeline.runner.where import calls_where
from pipeline.steps.plan import Plan
from pipeline.store.redos import Redos
from pipeline.system import open_files
from pipeline.workers import Notice, Restart, Worker, start_worker
from pipeline.workers.resident import resident

SAMPLE_SECONDS = REPORT_SECONDS = 10.0
HURRIED_REPORT_SECONDS = 0.3
HURRIED_VALUES = 10_000  # that are compared with their gold while a run is unfinished


class Run:
    """One run of a job. Its `summary` stays true however `execute` ends.

    A subclass may replace the five methods that follow `execute`: where the rows come from, where
    answers are stored, which engine gives them, and what becomes of the result.
    """

    def __init__(self, job: Job, watcher: Watcher, flags: RunFlags) -> None:
        self.job = job
        self.summary = new_summary("running")
        self.folder = run_folder(job)
        self.flags = flags  # those that act once are taken out when they have
        self._asked = flags
        self.cause: str | None = None  # an example of the commonest failure
        self.ran_out = "Time"  # what did, if the run stops
        self._watcher = watcher
        self._began = time.monotonic()
        self._deadline = Deadline(job.run.until, job.run.duration)
        self._signals = Signals()
        self._walk: Walk | None = None
        self._sampled = -math.inf
        self._measured = -math.inf
        self._advised = False
        self._has_loaded_tokenizer = False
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
            self.summary = new_summary("running")
            self._walk = None
            self._run(source)

    def _run(self, source: inputs.Source) -> None:
        with self.open_store() as checkpoint:
            self._checkpoint = checkpoint
            self._run_id = checkpoint.history.begin(self.summary)
            checkpoint.commit()
            try:
                with closing(self._python_backend()) as python:
                    session = self._prepare(source, python)
                    self._generate(session)
                self._publish(session.walk, source)
            except OutOfTime:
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

    def _prepare(self, source: inputs.Source, python: PythonBackend) -> Session:
        checkpoint = self._checkpoint
        answers = checkpoint.answers
        self._undo()
        flags = self.flags
        renews_models = flags.renews_models(self.job) and not answers.author
        pins = Pins(self.job, None if renews_models else answers)
        session = Session(
            self.job,
            source,
            pins,
            answers,
            checkpoint,
            python,
            self._on_indexing,
            self._tell,
            flags.retry_failed,
        )
        check_extras(session.plan)
        redoing.check_steps(session.plan, flags)
        has_failed = checkpoint.outcomes.has_failures()
        departed = session.read_input()
        if departed and not flags.limited:  # the rows past a trial's limit are still there
            self.summary["departed"] = departed

        def look_ahead(job: Job, calls: Calls) -> AbstractContextManager[Session]:
            """Over the stored answers alone, to learn something before anything is generated."""
            return scratch_session(
                job,
                answers,
                pins,
                calls,
                self._on_indexing,
                source=source,
                python=self._python_backend(),
            )

        self._ask_anew(session.plan, pins, look_ahead)
        # Shared answers are mostly other calls', and a trial leaves most rows out.
        if not answers.author and not flags.limited:
            context = session.plan.context
            is_new_input = departed is not None
            if notice := on_unused_answers(
                context, is_new_input, look_ahead, self._commit_and_check
            ):
                self._tell(notice)
        session.begin(ALL_CODE, restart=flags.retry_failed and has_failed)
        return session

    def _undo(self) -> None:
        """First, since it may bring back the models' revisions."""
        redos = Redos(self._checkpoint.answers, signatures(self.job))
        with self._signals.deferred():
            redos.save()
            redoing.undo(self.flags, redos, self._checkpoint, self.folder, self._tell)
            self.flags = self.flags.after_undoing()

    def _ask_anew(self, plan: Plan, pins: Pins, look_ahead: LookAhead) -> None:
        """Only now that the job is known to be sound."""
        calls = []
        if self.flags.where is not None:
            with look_ahead(self.job, FUNCTIONS) as ahead:
                steps = redoing.calling_steps(plan) if self.flags.fresh else self.flags.redo
                calls = calls_where(
                    ahead, self.flags.where, steps, self._commit_and_check, self._tell
                )
        regeneration = Regeneration(plan.context)
        if regeneration.wanted:
            with look_ahead(self.job, FUNCTIONS) as ahead:
                regeneration.find_calls(ahead, self._commit_and_check)
        with self._signals.deferred():
            regeneration.ask_anew(self._tell)
            if self.flags.asks_anew:
                self._tell(redoing.ask_anew(plan, self.flags, calls))
            pins.save(self._checkpoint.answers)
            self._checkpoint.pin_date()
            self._checkpoint.commit()
            self.flags = self.flags.after_asking()

    def _commit_and_check(self) -> None:
        self._checkpoint.commit()  # the results of the user's code
        self._check_stop()

    def _on_indexing(self, progress: int | Extracting) -> None:
        self._watcher.indexing(progress)
        self._check_stop()

    def _check_stop(self) -> None:
        self._signals.check()
        if self._deadline.passed():
            raise OutOfTime

    def _generate(self, session: Session) -> None:
        """Until the walk is done, the deadline comes or a token budget runs out."""
        plan = session.plan
        self._walk = session.walk
        date = self._checkpoint.pin_date()
        models = ModelBackends(
            lambda: self.start_engine(settings_of(plan)), served_models(plan), self._on_worker_event
        )

        def on_progress(summary: Summary) -> None:
            self._watcher.progress(summary)
            check_error_rate(session.walk)

        def check_in() -> None:
            self._check_stop()
            self._load_beside_model(session.walk)
            self._sample_now_and_then(session.walk)

        def generate() -> None:
            session.generate(
                models, date, self._commit, self._signals, self.summary, on_progress, check_in
            )

        with self._signals.deferred(), closing(models), suppress(OutOfTime):
            try:
                generate()
                if self._has_new_verdicts(plan):
                    session.compile_anew(ALL_CODE)
                    self._walk = session.walk
                    generate()
            except OutOfBudget as error:
                self.ran_out = "The token budget"
                self._tell(str(error))
            finally:
                self._watcher.progress(self.summary)
                self._checkpoint.history.sample(self._run_id, self.summary)
                count_metrics(self.summary, session.walk, HURRIED_VALUES)
        walk = session.walk
        if any("sampled" in each for each in self.summary["metrics"].values()) and walk.done:
            count_metrics(self.summary, walk)  # out here, a signal can cut it short
        check_error_rate(walk)

    def _has_new_verdicts(self, plan: Plan) -> bool:
        """Whether the user has reviewed rows since the plan was made."""
        return read_reviews(self.job.reviews_file).version != plan.context.reviews.version

    def _load_beside_model(self, walk: Walk) -> None:
        """While the engine's process loads the model, this one has nothing else to do."""
        if walk.executor.sent and not self._has_loaded_tokenizer:
            self._has_loaded_tokenizer = True
            with self._signals.immediate():
                load_tokenizer(walk.plan.context)

    def _sample_now_and_then(self, walk: Walk) -> None:
        # Measuring first imports the statistics, which is best done while the model loads.
        if walk.executor.sent and time.monotonic() - self._measured > SAMPLE_SECONDS:
            count_metrics(self.summary, walk, HURRIED_VALUES)
            self._measured = time.monotonic()
        if time.monotonic() - self._sampled > SAMPLE_SECONDS:
            self._sampled = time.monotonic()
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
        return self._tell(text_of(event))

    def _advise(self, walk: Walk, is_final: bool = False) -> None:
        for warning in advice.on_low_mass(walk.plan, is_final):
            walk.plan.context.tell(warning)
        if not self._advised and (text := advice.on_repeated_columns(walk.plan, self._checkpoint)):
            self._advised = True
            self._tell(text)

    def _publish(self, walk: Walk, source: inputs.Source) -> None:
        if walk.done:  # the run works on its own copy, so a change need not have stopped it
            indexing.check_unchanged(source, walk.plan.context)
        self._advised = self._advised and not walk.done  # by now the whole size is known
        self._advise(walk, is_final=True)
        self._watcher.writing()
        self._checkpoint.verify()
        if self.summary["rows"]["failed"] or any(s["failed"] for s in self.summary["funnel"]):
            found = causes(self._checkpoint) or causes(self._checkpoint, "kept")
            self.cause = found[0][1] if found else None
        for notice in self.write(walk.plan, self._checkpoint, source):
            self._tell(notice)
        if self._has_new_verdicts(walk.plan):
            self._tell(
                "The latest verdicts are not in the dataset. `pipeline export` applies them."
            )
        self.summary["state"] = "complete" if walk.done else "stopped"

    def _commit(self) -> None:
        self.summary["seconds"]["total"] = round(time.monotonic() - self._began, 3)
        counted = self._checkpoint.facts.job if self._walk else None
        self._checkpoint.history.update(self._run_id, counted, self.summary)
        self._checkpoint.commit()

    def _record_early_end(self, error: BaseException) -> None:
        """Record a run that ended early."""
        self._commit()
        if self._walk and isinstance(error, RunError | KeyboardInterrupt):
            write_rejected(self.folder, self._checkpoint, self.job)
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
