"""Times a sample of a job on this engine and on mlx-lm's generators."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import replace
from multiprocessing import get_context
from typing import TYPE_CHECKING

from pipeline.commands.bench_timing import Result, Texts, sample_session, time_session
from pipeline.executor.engine import EngineBackend
from pipeline.feedback.errors import RunError
from pipeline.job import Job
from pipeline.records import EngineSettings, Message, Request, Sampling
from pipeline.runner.models import settings_of
from pipeline.runner.session import Session
from pipeline.system import machine
from pipeline.workers import Notice, Restart
from pipeline.workers.inline import InlineWorker

if TYPE_CHECKING:
    from pipeline.engine.baseline import MlxLm
    from pipeline.engine.engine import Engine

SINGLE = "mlx-lm"
BATCHED = "mlx-lm batched"
PLAIN = "pipeline, no speculation"
OURS = "pipeline"

_LEAST_BATCH = 4
_LARGEST_BATCH = 256


def compare(
    load: Callable[[], Job],
    rows: int,
    names: list[str],
    served: Iterable[tuple[Result, Texts]] = (),
) -> Iterator[Result]:
    """A result for each contender, then those of servers. The first's texts are the reference."""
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
        yield {"name": name, **result, **_agreement(texts, reference)}
    for result, texts in served:
        yield result | _agreement(texts, reference)


def _agreement(texts: Texts, reference: Texts) -> Result:
    agreeing = sum(reference.get(key) == text for key, text in texts.items())
    return {"texts": len(texts), "texts_agreeing": agreeing}


def _at_best_batch_size(load: Callable[[], Job], rows: int, requests: int) -> tuple[Result, Texts]:
    """Starts with every request in one batch, and halves that for as long as it is faster."""
    size = min(1 << (requests - 1).bit_length(), _LARGEST_BATCH)
    tried = []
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


def _engine(name: str, settings: EngineSettings, batch_size: int | None) -> MlxLm | Engine:
    from pipeline.engine.baseline import MlxLm
    from pipeline.engine.engine import Engine

    if name in (SINGLE, BATCHED):
        return MlxLm(replace(settings, batch_size=batch_size), batched=name == BATCHED)
    settings = replace(settings, prefix_folder=None, prefix_files=())
    return Engine(replace(settings, speculate="off", draft=None) if name == PLAIN else settings)


def _measure(
    load: Callable[[], Job], rows: int, name: str, batch_size: int | None
) -> tuple[Result, Texts]:
    with sample_session(load(), rows) as session:
        return _time(session, name, batch_size)


def _time(session: Session, name: str, batch_size: int | None) -> tuple[Result, Texts]:
    settings = settings_of(session.plan)
    engine = _engine(name, settings, batch_size)
    # Not rows of the job, whose prefixes would then be computed already.
    hello = [Message(role="user", content="Warm up.")]
    engine.submit(
        [Request(f"{i}", settings.models[0], hello, Sampling(max_tokens=4)) for i in "ab"]
    )
    while engine.pending:
        engine.step()
    before = replace(engine.usage, rounds=dict(engine.usage.rounds))
    events: list[Notice | Restart] = []
    session.walk.executor.attach(
        EngineBackend(lambda: InlineWorker(engine), events.append), Request
    )
    result, texts = time_session(session)
    usage = engine.usage
    rounds = {kept: n - before.rounds.get(kept, 0) for kept, n in sorted(usage.rounds.items())}
    rounds = {kept: n for kept, n in rounds.items() if n}  # or only the warm-up kept that many
    drafts = sum(rounds.values())
    return {
        **result,
        "peak_memory_bytes": usage.peak_memory_bytes,
        "drafted": usage.drafted - before.drafted,
        "draft_accepted": usage.draft_accepted - before.draft_accepted,
        "mean_accepted_length": sum(k * n for k, n in rounds.items()) / drafts if drafts else None,
        "accepted_lengths": rounds,
        "notices": [event.text for event in events if isinstance(event, Notice)],
        "machine": machine.description(),
        "models": engine.setups(),
    }, texts
