import random
from array import array
from dataclasses import replace
from itertools import groupby

import pytest

from pipeline.engine.schedule.prefix_tree import PrefixTree
from pipeline.records import Constraint
from pipeline.records.requests import Reuse
from pipeline.text.tokenizer import tokenizer_of
from tests.engine.fake_model import FLAT, STEPPED, step_loop
from tests.engine.oracle import ask, drain, text, texts


@pytest.fixture
def model(tiny_model):
    return tiny_model()


def random_requests(model, rng):
    stems = [text(rng.randrange(60), seed) for seed in range(3)]
    return [
        ask(
            model,
            key,
            "".join(rng.choices(stems, k=rng.randrange(3))) + text(rng.randrange(3) * 9, key),
            seed=key,
            constraint=rng.choice([None, None, Constraint("regex", "[abc]{2,9}-fixed text-[ab]+")]),
            options={
                "priority": rng.randrange(2),
                "continues": rng.random() < 0.3,
                "reuse": rng.choice([None, Reuse((25, rng.randrange(25, 90)), 0)]),
            },
            max_tokens=rng.choice([1, 5, 30, 90]),
            temperature=rng.choice([0, 0.7]),
            top_p=rng.choice([1, 0.8]),
            frequency_penalty=rng.choice([0, 0.05]),
            repetition_penalty=rng.choice([1, 1.1]),
            stop=rng.choice([(), ("abca",)]),
        )
        for key in range(10)
    ]


@pytest.mark.parametrize("seed", range(12))
def test_no_setting_arrival_order_or_shortage_changes_an_answer(model, monkeypatch, seed):
    # So that even these short prefixes are held at the cost of other rows.
    monkeypatch.setattr("pipeline.engine.schedule.scheduler._DECODING_COST", 0)
    rng = random.Random(seed)
    requests = random_requests(model, rng)
    alone = [drain(step_loop(model, batch=1, step=999), [request])[0] for request in requests]
    engine = step_loop(
        model,
        batch=rng.choice([2, 5, 32]),
        step=rng.choice([3, 40, 999]),
        budget=rng.choice([280, 450, 1 << 30]),
        can_truncate=seed % 2,
        drafts=[False, True, "auto"][seed % 3],
        curve=rng.choice([FLAT, STEPPED]),
        is_async=seed % 4 < 3,
    )
    waiting, answers = rng.sample(requests, len(requests)), []
    withdrawn = replace(requests[0], key="withdrawn")
    engine.submit([withdrawn])
    answers += [answer for answer in engine.step() if answer.key != "withdrawn"]
    for step in range(5000):
        if waiting and rng.random() < 0.3:
            size = rng.randrange(1, 6)
            engine.submit(waiting[:size])
            del waiting[:size]
        engine.withdraw(["withdrawn"] if step == 0 else [])
        answers += engine.step()
        if not waiting and not engine.pending:
            break
    assert sorted(answers, key=lambda answer: int(answer.key)) == alone
    engine.withdraw([request.key for request in requests])
    while engine.scheduler._prefixes.evict():
        pass
    assert not engine.layout.held


@pytest.mark.parametrize("steps", range(8))
@pytest.mark.parametrize("is_async", [False, True])
def test_withdrawn_requests_cost_nothing_more_and_may_come_again(model, steps, is_async):
    requests = [ask(model, key, text(30, key), max_tokens=40) for key in range(6)]
    alone = drain(step_loop(model), requests)
    engine = step_loop(model, batch=2, is_async=is_async)
    engine.submit(requests)
    for _ in range(steps):
        engine.step()
    engine.withdraw([request.key for request in requests])
    usage = replace(engine.usage)
    assert not engine.pending and not list(engine.unfinished())
    if steps % 2:  # or else they come again while a step that fed them is still unread
        assert engine.step() == [] and engine.usage == usage
    assert drain(engine, requests) == alone
    while engine.scheduler._prefixes.evict():
        pass
    assert not engine.layout.held


def test_nested_prefixes_and_samples_are_computed_once(model):
    system, documents = text(80), [text(100, seed) for seed in (1, 2, 3)]
    requests = [
        ask(model, f"{q}-{d}-{n}", document + f"{q}" * 20, system, seed=n, temperature=1)
        for q in range(3)
        for d, document in enumerate(documents)
        for n in range(2)
    ]
    engine = step_loop(model)
    drain(engine, requests)
    prompts = tokenizer_of(model).prompts(requests)
    distinct = len({tuple(prompt[: i + 1]) for prompt in prompts for i in range(len(prompt))})
    assert distinct <= engine.usage.prompt_computed <= distinct + len(requests)
    assert engine.usage.prompt == sum(map(len, prompts))


def test_rows_that_arrive_one_by_one_still_share(model):
    engine = step_loop(model)
    for key in range(6):
        drain(engine, [ask(model, key, str(key), text(300))])
    assert engine.usage.prompt_computed < 3 * 300


@pytest.mark.parametrize(("can_truncate", "computed"), [(True, 3), (False, 203)])
def test_part_of_a_snapshot_is_used_only_where_kv_can_be_cut(tiny_model, can_truncate, computed):
    model = tiny_model(chat_template=False)
    engine = step_loop(model, can_truncate=can_truncate)
    drain(engine, [ask(model, i, text(300) + str(i)) for i in range(2)])
    before = engine.usage.prompt_computed
    drain(engine, [ask(model, "part", text(300)[:200] + "!!!")])
    assert engine.usage.prompt_computed - before == computed


def test_a_finished_row_gives_its_place_at_once_and_prefill_is_chunked(model):
    stop = min(tokenizer_of(model).stop_tokens)
    engine = step_loop(model, batch=2, step=16)
    options = {"logit_bias": ((stop, -100),)}
    short = [ask(model, key, text(5, key), max_tokens=3, **options) for key in range(4)]
    engine.submit([ask(model, "long", text(50), max_tokens=60, **options), *short])
    order = []
    while engine.pending:
        order += [answer.key for answer in engine.step()]
    assert order[-1] == "long"
    assert max(map(len, engine.layout.passes)) == 2
    assert max(size for sizes in engine.layout.passes for size in sizes) == 16


def test_later_steps_go_first(model):
    engine = step_loop(model, batch=1)
    engine.submit([ask(model, "early", "a")])
    engine.submit([ask(model, "late", "b", options={"priority": 1})])
    assert [row.request.key for row in engine.scheduler.admit()] == ["late"]


@pytest.mark.parametrize("at_once", [1, 5, 18])
def test_a_row_waits_beside_those_with_its_prefix_whenever_they_came(model, at_once):
    engine, order = step_loop(model, batch=1), []
    requests = [ask(model, i, text(40, i % 6) + str(i), text(30), max_tokens=1) for i in range(18)]
    for first in range(0, 18, at_once):
        engine.submit(requests[first : first + at_once])
    while engine.pending:
        order += [int(answer.key) % 6 for answer in engine.step()]
    assert len(list(groupby(order))) == 6


def test_rows_that_share_only_a_system_prompt_keep_their_order_of_arrival(model):
    engine, order = step_loop(model, batch=1), []
    for key in range(8):
        engine.submit([ask(model, key, str(key) * (1 + 5 * key), text(50), max_tokens=1)])
    while engine.pending:
        order += [int(answer.key) for answer in engine.step()]
    assert order == list(range(8))


def test_a_row_too_large_for_the_budget_fails_alone(model):
    requests = [ask(model, 0, text(400)), ask(model, 1, "small"), ask(model, 2, text(5000))]
    large, small, overlong = drain(step_loop(model, budget=200), requests)
    assert "do not fit in run.memory" in large.error
    assert "context is 4096" in overlong.error
    assert texts([small]) == texts(drain(step_loop(model), [requests[1]]))


def test_the_tree_keeps_each_insertions_tokens_and_empties():
    rng, tree = random.Random(0), PrefixTree()
    rows = [array("i", rng.choices(range(3), k=rng.randrange(9))) for _ in range(200)]
    leaves = [tree.insert(row, live=False) for row in rows]
    for row, leaf in zip(rows, leaves, strict=True):
        assert [token for node in leaf.path() for token in node.tokens] == list(row)
        assert not row or leaf.ref_count == sum(other[: len(row)] == row for other in rows)
    for leaf in leaves:
        tree.remove(leaf)
    assert not tree.root.children


def test_kept_kv_waits_for_the_request_that_continues_it(model):
    engine, system, document = step_loop(model), text(30), text(200, 1)
    drain(engine, [ask(model, 0, document + "Ask.", system, options={"continues": True})])
    drain(engine, [ask(model, 1, "Only the system prompt is the same.", system)])
    before = engine.usage.prompt_computed
    drain(engine, [ask(model, 2, document + "Judge.", system)])
    assert engine.usage.prompt_computed - before < 30
