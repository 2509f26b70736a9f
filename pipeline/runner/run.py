"""One run of a job: index, generate, commit, publish."""

from __future__ import annotations

import gc
import json
import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from pipeline import inputs, outputs, store
from pipeline.feedback.errors import PipelineError, RunError
from pipeline.feedback.summary import Summary, blank
from pipeline.job import Job
from pipeline.overnight.awake import keep_awake
from pipeline.overnight.deadline import Deadline
from pipeline.overnight.queue import occupy
from pipeline.report import write_report
from pipeline.runner import indexing
from pipeline.runner.counts import causes
from pipeline.runner.driver import Driver
from pipeline.runner.error_rate import check_error_rate
from pipeline.runner.log import log, logged
from pipeline.runner.models import Pins, settings_of
from pipeline.runner.publishing import publish, write_rejected
from pipeline.runner.signals import Signals
from pipeline.runner.walk import Walk
from pipeline.runner.watcher import Watcher
from pipeline.steps import Context, Plan
from pipeline.workers import Restart, start_worker

COMMIT_SECONDS = 0.7  # with a slice of work on top, under a second
SAMPLE_SECONDS = REPORT_SECONDS = 10.0


class _OutOfTime(Exception):
    """The deadline came while the input was being indexed."""


class Run:
    """`summary` stays true however `execute` ends."""

    def __init__(
        self, job: Job, watcher: Watcher, *, fresh: bool = False, retry_failed: bool = False
    ) -> None:
        self.job, self.summary = job, blank("running")
        self.cause: str | None = None  # an example of the commonest failure
        self._watcher, self._fresh, self._retry_failed = watcher, fresh, retry_failed
        self._folder, self._began = job.output.run_folder, time.monotonic()
        self._deadline = Deadline(job.run.until, job.run.duration)
        self._signals = Signals()
        self._driver: Driver | None = None

    def execute(self) -> Summary:
        """Raises `PipelineError`, or `Interrupted` after committing."""
        try:
            with self._signals.handled(), store.explained(self._folder):
                source = indexing.open_source(self.job)
                outputs.check_output(self.job.output, self._folder)
                with store.locked(self._folder), logged(self._folder), keep_awake(), occupy():
                    log.info("Running %s", self.job.file or "a job from Python")
                    self._attempt_twice(source)
                    log.info("Ended: %s", json.dumps(self.summary))
        except BaseException as error:
            self._note(error)
            self._signals.check()
            raise
        return self.summary

    def _attempt_twice(self, source: inputs.Source) -> None:
        try:
            self._attempt(source)
        except sqlite3.DatabaseError as error:
            if not store.is_damage(error):
                raise
            aside, count = store.salvage(self._folder / store.CHECKPOINT)
            self._tell(
                f"The checkpoint was damaged ({error}). It is set aside as {aside}, "
                f"and {count:,} answers were saved from it."
            )
            self.summary, self._driver = blank("running"), None
            self._attempt(source)

    def _attempt(self, source: inputs.Source) -> None:
        with store.writing(self._folder) as checkpoint:
            self._store, self._run = checkpoint, checkpoint.history.begin(self.summary)
            checkpoint.commit()
            try:
                plan = self._prepare(source)
                with _fewer_collections():
                    self._generate(plan, source)
                self._publish(plan, source)
            except _OutOfTime:
                self.summary["state"] = "stopped"
            except BaseException as error:
                self._note(error)
                if not store.is_damage(error):
                    with suppress(OSError, sqlite3.Error):  # the first failure is the one to tell
                        self._leave_word(error)
                raise
            self._commit()
            write_report(self.job, checkpoint, REPORT_SECONDS)

    def _prepare(self, source: inputs.Source) -> Plan:
        checkpoint = self._store
        pins = Pins(self.job, None if self._fresh else checkpoint.answers)
        plan = Plan(Context(self.job, pins, checkpoint.answers, checkpoint, self._retry_failed))
        tally = checkpoint.outcomes.tally()
        restart = self._fresh or (self._retry_failed and any(c.status == "failed" for c in tally))
        self.summary["departed"] = indexing.prepare(
            plan, source, self._indexed, self._tell, restart
        )
        pins.save(checkpoint.answers)
        if self._fresh:  # only now that the job is known to be sound
            checkpoint.answers.clear()
            checkpoint.compact()
            self._fresh = False
        return plan

    def _indexed(self, rows: int) -> None:
        self._watcher.indexing(rows)
        if self._deadline.passed():
            raise _OutOfTime

    def _generate(self, plan: Plan, source: inputs.Source) -> None:
        walk = Walk(plan)
        driver = Driver(walk, lambda: start_worker(settings_of(plan), self.job.run.cluster))
        self._driver, history = driver, self._store.history
        committed = sampled = checked = -SAMPLE_SECONDS
        try:
            while not walk.done and not self._deadline.passed():
                self._signals.check()
                for event in driver.turn():
                    if isinstance(event, Restart):
                        self.summary["restarts"] += 1
                        history.sample(self._run, self.summary, event.reason)
                        self._tell(f"The engine is restarting: {event.reason}")
                    else:
                        self._tell(event.text)
                if (now := time.monotonic()) - committed > COMMIT_SECONDS:
                    committed = now
                    self._commit(driver)
                    check_error_rate(walk)
                if now > checked:  # seldom enough that a folder of many files costs little
                    source.check_unchanged()
                    checked = now + max(COMMIT_SECONDS, 200 * (time.monotonic() - now))
                if now - sampled > SAMPLE_SECONDS:
                    sampled = now
                    history.sample(self._run, self.summary)
                    log.info("rows %s, tokens %s", self.summary["rows"], self.summary["tokens"])
        finally:
            try:
                self._commit(driver)
                history.sample(self._run, self.summary)
            finally:
                driver.close()
        source.check_unchanged()
        check_error_rate(walk)

    def _publish(self, plan: Plan, source: inputs.Source) -> None:
        self._watcher.writing()
        if self.summary["rows"]["failed"]:
            self.cause = causes(self._store)[0][1]
        for notice in publish(plan, source, self.summary, self._store.history.runs()[0].started):
            self._tell(notice)
        self.summary["state"] = "complete" if self._driver and self._driver.walk.done else "stopped"

    def _commit(self, driver: Driver | None = None) -> None:
        if driver:
            driver.count(self.summary)
        self.summary["seconds"]["total"] = round(time.monotonic() - self._began, 3)
        counted = self._store.facts.get("job") if self._driver else None
        self._store.history.update(self._run, counted, self.summary)
        self._store.commit()
        if driver:
            self._watcher.progress(self.summary)

    def _leave_word(self, error: BaseException) -> None:
        """Record a run that ended early, in the moment that a signal allows."""
        self._commit()
        if self._driver and isinstance(error, RunError):
            write_rejected(self.job, self._store)
        seconds = 0.3 if isinstance(error, KeyboardInterrupt) else REPORT_SECONDS
        write_report(self.job, self._store, seconds)

    def _note(self, error: BaseException) -> None:
        """Put an early end into the summary."""
        if self._signals.caught or isinstance(error, KeyboardInterrupt):
            self.summary["state"] = "stopped"
        elif isinstance(error, OSError | sqlite3.Error):
            self.summary |= {"state": "failed", "error": store.explain(error, self._folder)}
        else:
            known = isinstance(error, PipelineError)
            self.summary |= {"state": "failed", "error": str(error) if known else repr(error)}

    def _tell(self, text: str) -> None:
        log.warning("%s", text)
        self._watcher.notice(text)


@contextmanager
def _fewer_collections() -> Iterator[None]:
    """The window's rows are many, and hold no cycles: scanning them took a fifth of the time."""
    thresholds = gc.get_threshold()
    gc.set_threshold(100_000)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
