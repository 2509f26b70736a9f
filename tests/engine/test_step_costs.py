"""Scheduling and drafting by what a step costs, on a fake model and a simulated clock."""

import random
import zlib
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from pipeline.engine.drafts.governor import Governor
from pipeline.engine.schedule.costs import TILE, StepCosts
from pipeline.records import Constraint
from tests.engine.fake_model import STEPPED, step_loop
from tests.engine.oracle import ask, drain, text

LINEAR = [(1, 1.0), (4, 4.0), (256, 256.0)]
CPU = [(1, 1.0), (4, 1.4), (16, 2.8), (64, 8.0), (256, 30.0)]


def looping(share):
    """Repeats the token from seven back this often, and never stops."""

    def logits(tokens):
        rng = random.Random(zlib.crc32(np.array(tokens).tobytes()))
        token = tokens[-7] if rng.random() < share and tokens[-7] < 90 else rng.randrange(12)
        return 20.0 * (np.arange(128) == token)

    return logits


@pytest.fixture
def timed(tiny_model, monkeypatch):
    def run(requests, logits, curve, stall=0.0, **options):
        """The engine, and its seconds. A step with drafts costs `stall` beside its tokens."""
        engine, costs, now = (
            step_loop(requests[0].model, logits, curve=curve, **options),
            StepCosts(curve),
            [0.0],
        )
        launch = engine.launch

        def charged(plan, unread):
            now[0] += float(costs.seconds(sum(entry.size for entry in plan)))
            now[0] += stall * any(entry.draft for entry in plan)
            return launch(plan, unread)

        engine.launch = charged
        monkeypatch.setattr("pipeline.engine.step_loop.perf_counter", lambda: now[0])
        engine.answers = drain(engine, requests)
        return engine, now[0]

    return run


def chat(model, rows, tokens=96, **options):
    rng = random.Random(rows)
    lengths = (tokens if rng.random() < 0.8 else rng.randrange(5, tokens) for _ in range(rows))
    options |= {"logprobs": None}
    return [
        ask(model, i, text(rng.randrange(20, 120), i), max_tokens=n, **options)
        for i, n in enumerate(lengths)
    ]


@pytest.mark.parametrize("rows", [50, 80, 150])
@pytest.mark.parametrize("constraint", [None, Constraint("regex", "([a-l]{2,9}, said the row; )+")])
def test_tiles_are_within_five_percent_of_the_least(tiny_model, timed, rows, constraint):
    requests = chat(tiny_model(), rows, constraint=constraint, logit_bias=((127, -100),))
    engine, _ = timed(requests, looping(0), STEPPED, batch=64, step=512, drafts="auto")
    least = engine.usage.prompt_computed + engine.usage.completion - rows
    assert sum(-(-sum(sizes) // TILE) for sizes in engine.layout.passes) <= 1.05 * least / TILE


def test_runs_too_short_to_prefill_every_saved_answer_still_finish_them(tiny_model):
    options = {"max_tokens": 100, "logprobs": None, "logit_bias": ((127, -100),)}
    requests = [ask(tiny_model(), i, text(30, i), **options) for i in range(16)]
    whole = drain(step_loop(requests[0].model, looping(0)), requests)
    saved, finished, costs = {}, {}, StepCosts(CPU)
    for _ in range(20):
        engine = step_loop(requests[0].model, looping(0), batch=16, step=128, curve=CPU)
        left = [request for request in requests if request.key not in finished]
        engine.submit([replace(request, resume=saved.get(request.key)) for request in left])
        seconds = 120  # enough to prefill 1,000 tokens, of the 2,400 that the rows come to
        while engine.pending and seconds > 0:
            finished |= {answer.key: answer for answer in engine.step()}
            seconds -= costs.seconds(sum(engine.layout.passes[-1]))
        saved |= {answer.key: answer for answer in engine.unfinished()}
    assert [finished.get(request.key) for request in requests] == whole


def test_taking_turns_changes_no_answer_and_seldom_the_batch(tiny_model):
    requests = chat(tiny_model(), 40, 40, temperature=1)
    alone = drain(step_loop(requests[0].model, looping(0.5), 1, 999), requests)
    engine, batches = step_loop(requests[0].model, looping(0.5), 32, 9999, curve=STEPPED), []
    launch = engine.launch
    engine.launch = lambda plan, x: batches.append({e.sequence for e in plan}) or launch(plan, x)
    assert drain(engine, requests) == alone
    assert max(map(len, batches[3:])) == 32
    assert sum(a != b for a, b in pairwise(batches)) < len(batches) / 2


@pytest.mark.parametrize("curve", [LINEAR, CPU, STEPPED], ids=["linear", "cpu", "stepped"])
@pytest.mark.parametrize(("share", "stall"), [(0.0, 0), (0.6, 5), (0.95, 20)])
@pytest.mark.parametrize("rows", [1, 12])
def test_auto_is_never_three_percent_slower(tiny_model, timed, curve, share, stall, rows):
    requests = chat(tiny_model(), rows, 300)
    stall *= StepCosts(curve).seconds(rows) / 10
    off, auto = (
        timed(requests, looping(share), curve, stall, batch=16, drafts=d) for d in (False, "auto")
    )
    assert auto[0].answers == off[0].answers
    assert auto[1] <= 1.03 * off[1]


@pytest.mark.parametrize(("curve", "rows", "gain"), [(CPU, 1, 2), (STEPPED, 20, 1.3)])
def test_auto_drafts_where_tokens_are_cheap(tiny_model, timed, curve, rows, gain):
    requests = chat(tiny_model(), rows, 300)
    off, auto = (timed(requests, looping(0.97), curve, batch=32, drafts=d) for d in (False, "auto"))
    assert off[1] > gain * auto[1]


def test_drafts_fill_the_last_tile_and_begin_no_other():
    governor = Governor(StepCosts(STEPPED))
    assert governor.best_draft_count(40, np.full(99, 0.3)) == 24
    assert governor.best_draft_count(64, np.full(99, 0.3)) == 0


def test_the_rows_that_end_the_job_get_the_drafts(tiny_model):
    model = tiny_model()
    requests = [ask(model, i, text(30, i), max_tokens=400 if i == 0 else 100) for i in range(8)]
    engine, drafted = step_loop(model, looping(0.85), 8, 999, drafts="auto", curve=CPU), np.zeros(8)
    engine._speculator.observe = lambda *_: None
    launch = engine.launch

    def counted(plan, unread):
        for entry in plan if len(plan) == 8 else []:
            drafted[int(entry.sequence.request.key)] += len(entry.draft)
        return launch(plan, unread)

    engine.launch = counted
    drain(engine, requests)
    assert drafted[0] > 3 * drafted[1:].mean() and drafted[0] > 50


@pytest.mark.parametrize(("slow_steps", "allows"), [(1, True), (2, False)])
def test_one_slow_step_is_not_blamed_on_drafts(slow_steps, allows):
    governor = Governor(StepCosts(STEPPED))
    governor.observe(16, 0, 0, 1.25, prefill=False)
    for _ in range(slow_steps):
        governor.observe(16, 8, 4, 60.0, prefill=False)
    assert governor.allows(prefill=False) is allows and governor.allows(prefill=True)


@pytest.mark.parametrize(("curve", "rows"), [(LINEAR, 1), (CPU, 16), (STEPPED, 26)])
def test_a_batch_is_efficient_from_two_thirds_of_the_best_rate(curve, rows):
    assert StepCosts(curve).efficient_batch == pytest.approx(rows, abs=1)
