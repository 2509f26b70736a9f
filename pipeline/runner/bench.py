"""Times a sample of a job on this engine and on mlx-lm's generators."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import replace
from multiprocessing import get_context
from typing import TYPE_CHECKING, TypedDict

from pipeline import store
from pipeline.executor.model import ModelBackend
from pipeline.feedback.errors import JobError, RunError
from pipeline.job import Job
from pipeline.records import Answer, Engine, EngineSettings, Message, Request, Sampling
from pipeline.records.engine import Setup
from pipeline.runner.models import Pins, settings_of
from pipeline.runner.survey import first_rows, side_walk, survey
from pipeline.runner.walk import Walk
from pipeline.system import machine
from pipeline.workers import Event, Notice
from pipeline.workers.inline import InlineWorker

if TYPE_CHECKING:
    from pipeline.engine.baseline import MlxLm
    from pipeline.engine.pool import Pool

SINGLE, BATCHED, PLAIN, OURS = "mlx-lm", "mlx-lm batched", "pipeline, no speculation", "pipeline"

Texts = dict[str, str]  # by request

_LEAST_BATCH, _LARGEST_BATCH = 4, 256


class Result(TypedDict, total=False):
    name: str
    rows: int
    seconds: float
    rows_per_second: float
    tokens: int
    tokens_per_second: float
    speed_up: float
    peak_memory_bytes: int
    texts: int
    texts_agreeing: int
    drafted: int
    draft_accepted: int
    mean_accepted_length: float | None
    accepted_lengths: dict[int, int]
    batch_size: int  # of mlx-lm
    batch_sizes_tried: list[int]
    notices: list[str]
    machine: str
    models: list[Setup]


class _Recorder(InlineWorker):
    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self.texts: Texts = {}
        self.notices: list[str] = []

    def poll(self, timeout: float) -> list[Event]:
        events = super().poll(timeout)
        self.texts |= {e.key: e.text for e in events if isinstance(e, Answer) and not e.error}
        self.notices += [event.text for event in events if isinstance(event, Notice)]
        return events


def compare(load: Callable[[], Job], rows: int, names: list[str]) -> Iterator[Result]:
    """A result for each contender. The first one's texts are the reference."""
    reference: Texts = {}
    for name in names:
        try:
            if name == BATCHED:
                result, texts = _at_best_batch_size(load, rows, len(reference) or rows)
            else:
                result, texts = _in_own_process(load, rows, name, None)
        except BrokenProcessPool as error:
            raise RunError(
                f"{name} crashed, perhaps out of memory. Try a lower --limit."
            ) from error
        reference = reference or texts
        agreeing = sum(reference.get(key) == text for key, text in texts.items())
        yield {"name": name, **result, "texts": len(texts), "texts_agreeing": agreeing}


def _at_best_batch_size(load: Callable[[], Job], rows: int, requests: int) -> tuple[Result, Texts]:
    """Starts with every request in one batch, and halves that for as long as it is faster."""
    size, tried = min(1 << (requests - 1).bit_length(), _LARGEST_BATCH), []
    best: tuple[Result, Texts] | None = None
    while size >= _LEAST_BATCH or not best:
        try:
            result, texts = _in_own_process(load, rows, BATCHED, size)
        except BrokenProcessPool:  # out of memory, most likely
            if size <= _LEAST_BATCH and not best:
                raise
        else:
            tried.append(size)
            if best and result["tokens_per_second"] <= best[0]["tokens_per_second"]:
                break
            best = result | {"batch_size": size}, texts
        size //= 2
    return best[0] | {"batch_sizes_tried": tried}, best[1]


def _in_own_process(
    load: Callable[[], Job], rows: int, name: str, batch_size: int | None
) -> tuple[Result, Texts]:
    """So that the peak memory is its own."""
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(_measure, load, rows, name, batch_size).result()


def _engine(name: str, settings: EngineSettings, batch_size: int | None) -> MlxLm | Pool:
    from pipeline.engine.baseline import MlxLm
    from pipeline.engine.pool import Pool

    if name in (SINGLE, BATCHED):
        return MlxLm(replace(settings, batch_size=batch_size), batched=name == BATCHED)
    settings = replace(settings, prefix_folder=None, prefix_files=())
    return Pool(replace(settings, speculate="off", draft=None) if name == PLAIN else settings)


def _measure(
    load: Callable[[], Job], rows: int, name: str, batch_size: int | None
) -> tuple[Result, Texts]:
    job = first_rows(load(), rows)
    with (
        store.scratch() as nothing,
        side_walk(job, nothing.answers, Pins(job, None), calls_tools=True) as walk,
    ):
        return _time(walk, name, batch_size)


def _time(walk: Walk, name: str, batch_size: int | None) -> tuple[Result, Texts]:
    for step in walk.plan.model_steps:
        if step.model.url:
            raise JobError(
                f"{step.where()}: bench times this machine's engine, and this step's model is on "
                "a server. `pipeline preview` estimates this job's time."
            )
        if step.spec.probabilities or step.spec.likelihood:
            raise JobError(
                f"{step.where()}: bench compares with mlx-lm's generators, which score nothing. "
                "`pipeline preview` estimates this job's time."
            )
    settings = settings_of(walk.plan)
    engine = _engine(name, settings, batch_size)
    # Not rows of the job, whose prefixes would then be computed already.
    hello = [Message(role="user", content="Warm up.")]
    engine.submit(
        [Request(f"{i}", settings.models[0], hello, Sampling(max_tokens=4)) for i in "ab"]
    )
    while engine.pending:
        engine.step()
    before, recorder = replace(engine.usage, rounds=dict(engine.usage.rounds)), _Recorder(engine)
    walk.executor.attach(ModelBackend(lambda: recorder, lambda event: None), Request)
    started = time.perf_counter()
    survey(walk)
    seconds, usage = time.perf_counter() - started, engine.usage
    finished = sum(count.rows for count in walk.index.outcomes.tally())
    tokens = usage.completion - before.completion
    rounds = {kept: n - before.rounds.get(kept, 0) for kept, n in sorted(usage.rounds.items())}
    drafts = sum(rounds.values())
    return {
        "rows": finished,
        "seconds": seconds,
        "rows_per_second": finished / seconds,
        "tokens": tokens,
        "tokens_per_second": tokens / seconds,
        "peak_memory_bytes": usage.peak_memory_bytes,
        "drafted": usage.drafted - before.drafted,
        "draft_accepted": usage.draft_accepted - before.draft_accepted,
        "mean_accepted_length": sum(k * n for k, n in rounds.items()) / drafts if drafts else None,
        "accepted_lengths": rounds,
        "notices": recorder.notices,
        "machine": machine.description(),
        "models": engine.setups(),
    }, recorder.texts
