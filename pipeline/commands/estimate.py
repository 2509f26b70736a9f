"""How long the rest of a job will take, from a few rows and a few seconds of measurement.

A few rows do not fill a batch and pay for a shared prefix alone, so their time says little. They
give the amount of work in a row; short probes give the speed of prefill and of a full batch. A
server may charge for a probe, so it is timed by those rows alone.
"""

from __future__ import annotations

import os
import time
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from itertools import pairwise

from pipeline.executor.server import ServerBackend
from pipeline.feedback.summary import ServerUsage
from pipeline.records import Answer, Message, Request, Sampling, Score
from pipeline.workers import Submit, Worker

BATCH = 64  # of the decoding probe, unless the job sets one
PROBE_CHARACTERS = 4000
PROBE_TOKENS = 10
SLACK = 1.5  # KV memory for each token held, given that caches grow in blocks


@dataclass(frozen=True, slots=True)
class Estimate:
    requests: int
    seconds: float | None  # None if a server's answers were all stored, so that none was timed
    memory_bytes: int
    servers: dict[str, ServerUsage] = field(default_factory=dict)  # by host


@dataclass(frozen=True, slots=True)
class _Cost:
    seconds: float
    prefilled: int
    decoded: int
    steps: int


def estimate(
    worker: Callable[[], Worker],
    servers: ServerBackend,
    upcoming: list[Request],
    count: float,
    sample: list[tuple[Request, Answer]],
    batch_size: int | None,
) -> Estimate:
    """`upcoming` are some of the `count` requests that could be sent now. `sample` holds the
    answers of a few whole rows."""
    sample = [pair for pair in sample if pair[0].priority >= upcoming[0].priority]
    rows = count / sum(request.priority == upcoming[0].priority for request, _ in sample)
    served = [pair for pair in sample if pair[0].model.url]
    seconds = 0.0
    memory = 0
    if local := [pair for pair in sample if not pair[0].model.url]:
        seconds, memory = _of_engine(worker(), upcoming, rows, local, batch_size)
    by_model = Counter(request.model for request, _ in served)
    paces = [(servers.seconds_each(model), number) for model, number in by_model.items()]
    # Servers work while the engine does.
    waits = [pace * number * rows for pace, number in paces if pace is not None]
    longest = max([seconds, *waits]) if len(waits) == len(paces) else None
    return Estimate(round(len(sample) * rows), longest, memory, _usage(served, rows))


def _usage(served: list[tuple[Request, Answer]], rows: float) -> dict[str, ServerUsage]:
    hosts: dict[str, list[Answer]] = {}
    for request, answer in served:
        hosts.setdefault(request.model.host, []).append(answer)
    return {
        host: {
            "requests": round(rows * len(answers)),
            "prompt_tokens": round(rows * sum(each.prompt_tokens for each in answers)),
            "completion_tokens": round(rows * sum(each.completion_tokens for each in answers)),
            "without_usage": round(rows * sum(not each.prompt_tokens for each in answers)),
        }
        for host, answers in hosts.items()
    }


def _of_engine(
    worker: Worker,
    upcoming: list[Request],
    rows: float,
    sample: list[tuple[Request, Answer]],
    batch_size: int | None,
) -> tuple[float, int]:
    """The seconds and the memory for `rows` times the sample's work."""
    earliest = min(request.priority for request, _ in sample)
    first = [request for request, _ in sample if request.priority == earliest]
    upcoming = [request for request in upcoming if not request.model.url] or first
    count = rows * len(first)
    later = _distinct(request for request, _ in sample) - _distinct(first)
    characters = _distinct(upcoming) * count / len(upcoming) + later * rows
    lengths = [_decoded(*pair) for pair in sample]
    decoded = sum(lengths) * rows
    batch = min(batch_size or BATCH, max(round(count), 1))

    probes = _cold(upcoming)
    _measure(worker, [replace(probes[0], messages=[{"role": "user", "content": "Hi"}])], 2, 2)
    prefill = _measure(worker, probes, len(probes), 1)
    per_prefilled = prefill.seconds / max(prefill.prefilled, 1)
    prefilled = characters * prefill.prefilled / max(_distinct(probes), 1)
    few, full = (_measure(worker, probes[:2], size, PROBE_TOKENS) for size in (2, batch))
    few_seconds, full_seconds = (
        max(cost.seconds - cost.prefilled * per_prefilled, cost.seconds / 10)
        for cost in (few, full)
    )
    # A step costs a fixed time, to read the weights, and more for each row in it.
    per_step = min(few_seconds / few.steps, full_seconds / full.steps)
    per_token = (full_seconds - per_step * full.steps) / max(full.decoded, 1)
    steps = max(decoded / batch + max(lengths) / 2, max(lengths))
    seconds = prefilled * per_prefilled + decoded * per_token + steps * per_step

    usage = worker.usage
    requests = round(len(sample) * rows)
    held = SLACK * batch * (prefilled + decoded) / max(requests, 1)
    memory = usage.peak_memory_bytes + round(held * usage.kv_bytes_per_token)
    return seconds, min(memory, usage.memory_budget_bytes or memory)


def _decoded(request: Request, answer: Answer) -> int:
    """Choices are fed a few tokens at a time, which costs about what decoding them would."""
    has_choices = isinstance(request, Score) and request.choices
    return answer.completion_tokens + (answer.scored_tokens if has_choices else 0)


def _prefilled(request: Request) -> list[Message]:
    """A text to score costs about what one more message would."""
    if isinstance(request, Score) and request.text:
        *earlier, last = request.messages or [{"role": "user", "content": ""}]
        return [*earlier, last | {"content": last["content"] + request.text}]
    return request.messages


def _distinct(requests: Iterable[Request]) -> int:
    """The characters in the prompts' prefix tree: about what has to be prefilled."""
    texts = sorted("\n".join(each["content"] for each in _prefilled(r)) for r in requests)
    shared = sum(len(os.path.commonprefix(pair)) for pair in pairwise(texts))  # noqa: RUF071
    return sum(map(len, texts)) - shared


def _cold(upcoming: list[Request]) -> list[Request]:
    """Some real prompts, changed at their start so that none of them is cached."""
    probes: list[Request] = []
    for request in upcoming[:BATCH]:
        first, *rest = _prefilled(request)
        messages = [first | {"content": f"~{first['content']}"}, *rest]
        probes.append(Request("", request.model, messages, tools=request.tools))
        if _distinct(probes) > PROBE_CHARACTERS:
            break
    return probes


def _measure(worker: Worker, probes: list[Request], count: int, tokens: int) -> _Cost:
    sampling = Sampling(max_tokens=tokens)
    began = time.monotonic()
    requests = [
        replace(probes[n % len(probes)], key=f"probe {began} {n}", sampling=sampling)
        for n in range(count)
    ]
    before = replace(worker.usage)
    waiting = {request.key for request in requests}
    worker.send(Submit(requests))
    while waiting:
        waiting -= {event.key for event in worker.poll(0.25) if isinstance(event, Answer)}
    after = worker.usage
    return _Cost(
        time.monotonic() - began,
        after.prompt_computed - before.prompt_computed,
        after.completion - before.completion,
        max(after.steps - before.steps, 1),
    )
