"""Times a sample of a job on whatever answers it, so that every contender is counted alike."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, TypedDict

from pipeline import store
from pipeline.feedback.errors import JobError
from pipeline.job import Job
from pipeline.records import Answer, Request
from pipeline.records.engine import Setup
from pipeline.runner.counts import causes
from pipeline.runner.models import Pins
from pipeline.runner.session import ALL_CODE, Session, first_rows, scratch_session, unoptimized
from pipeline.steps.item import Item

Texts = dict[str, str]  # by step, row and turn, which are the same on any model
CountTokens = Callable[[Request, Answer], int]


class ServerSetup(TypedDict):
    url: str
    models: list[str]  # its names for the job's
    concurrency: int


class Result(TypedDict, total=False):
    name: str
    rows: int
    rows_failed: int
    failure: str | None  # an example of the commonest cause
    seconds: float
    rows_per_second: float
    tokens: int
    tokens_per_second: float
    speed_up: float
    peak_memory_bytes: int | None  # a server's is unknown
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
    server: ServerSetup


@contextmanager
def sample_session(job: Job, rows: int) -> Iterator[Session]:
    """Over the first rows, with no stored answers. Raises `JobError` if they cannot be timed."""
    job = unoptimized(first_rows(job, rows))  # what is skipped would differ between contenders
    with (
        store.scratch() as nothing,
        scratch_session(job, nothing.answers, Pins(job, None), ALL_CODE) as session,
    ):
        for step in session.plan.model_steps:
            if step.model.url:
                raise JobError(
                    f"{step.where()}: bench times this machine's engine, and this step's model is "
                    "on a server. `pipeline preview` estimates this job's time. To compare the "
                    "two, name a local model in the job and the server in --url."
                )
            if step.spec.probabilities or step.spec.likelihood:
                raise JobError(
                    f"{step.where()}: bench compares with mlx-lm's generators, which score "
                    "nothing. `pipeline preview` estimates this job's time."
                )
        yield session


def time_session(
    session: Session, count: CountTokens = lambda request, answer: answer.completion_tokens
) -> tuple[Result, Texts]:
    """A row that fails adds its time, but no row and no tokens."""
    ledger = _Ledger()
    session.walk.on_answer = ledger.add
    started = time.perf_counter()
    ended = session.survey()["rows"]
    seconds = time.perf_counter() - started
    cut = ledger.cut_rows()
    failed = ended["failed"] - len(cut)
    rows = ended["kept"] + ended["filtered"] + len(cut)
    tokens = sum(count(*each) for each in ledger.useful_work(cut))
    return {
        "rows": rows,
        "rows_failed": failed,
        "failure": _failure(session, cut) if failed else None,
        "seconds": seconds,
        "rows_per_second": rows / seconds,
        "tokens": tokens,
        "tokens_per_second": tokens / seconds,
    }, ledger.texts()


def _failure(session: Session, cut: set[Item]) -> str:
    examples = [example for _, example in causes(session.index)]
    cut_reasons = tuple(item.reason for item in cut if item.reason)
    return next((each for each in examples if not each.endswith(cut_reasons)), examples[0])


class _Asked(NamedTuple):
    """What one row asked at one step."""

    item: Item
    exchanges: list[tuple[Request, Answer]]


class _Ledger:
    def __init__(self) -> None:
        self._asked: dict[str, _Asked] = {}

    def add(self, step: str, item: Item, request: Request, answer: Answer) -> None:
        place = f"{step} {item.identity}"
        # A later pass takes a row through its steps again, as a new item.
        if place not in self._asked or self._asked[place].item is not item:
            self._asked[place] = _Asked(item, [])
        self._asked[place].exchanges.append((request, answer))

    def cut_rows(self) -> set[Item]:
        """Those that failed with truncated text. The model did all that the job allowed it."""
        last = {item: exchanges[-1] for item, exchanges in self._asked.values()}
        return {item for item in last if item.status == "failed" and _was_cut(item, *last[item])}

    def useful_work(self, cut: set[Item]) -> list[tuple[Request, Answer]]:
        """Equal requests were answered once."""
        distinct = {}
        for item, exchanges in self._asked.values():
            if item.status != "failed" or item in cut:
                for request, answer in exchanges:
                    distinct[request.text_key, request.sampling.max_tokens] = request, answer
        return list(distinct.values())

    def texts(self) -> Texts:
        return {
            f"{place} {turn}": text_of(answer)
            for place, asked in self._asked.items()
            for turn, (_, answer) in enumerate(asked.exchanges)
            if not answer.error
        }


def _was_cut(item: Item, request: Request, answer: Answer) -> bool:
    if answer.error:
        return False
    # Prose from a server that ignores the schema would have failed at any length.
    is_json = answer.text.lstrip().startswith(("{", "[", '"'))
    if request.model.url and request.constraint and answer.is_truncated and answer.text:
        return is_json
    return answer.is_truncated or bool(item.cuts)


def text_of(answer: Answer) -> str:
    """In the form that a server's and an engine's have in common: servers parse and respace."""
    calls = [call["name"] + "".join(call["arguments"].split()) for call in answer.tool_calls or []]
    return "\n".join([answer.beside_calls.strip(), *calls])
