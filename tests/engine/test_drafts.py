import random
from array import array
from dataclasses import replace
from functools import cache

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models.cache import KVCache

from pipeline.engine.drafts import ngram
from pipeline.feedback.errors import JobError
from pipeline.records import Constraint, Model
from tests.engine import tiny
from tests.engine.oracle import (
    ask,
    check_exact,
    drain,
    hard_requests,
    logprob_errors,
    start,
    stock,
    text,
    texts,
)
from tests.engine.tiny import dflash_draft

CASES = [
    *((family, "shared", "ngram") for family in ("qwen3", "gemma4_text", "qwen3_5")),
    *((family, "shared", "dflash") for family in ("gemma4_text", "qwen3_5")),
    ("qwen3_5", "shared", "another"),
    ("gemma4_text", "fused", "ngram"),
    ("qwen3", "fused", "dflash"),
    ("qwen3", "fused", "another"),
]


def requests_for(model):
    few = tuple((token, 4.0) for token in (0, 1, 3))  # text that repeats, so drafts are often right
    extra = [
        ask(model, "loop", "ab" * 9, logit_bias=few, max_tokens=70, frequency_penalty=0.01),
        ask(model, "hot", "ab" * 9, logit_bias=few, max_tokens=70, temperature=0.5, stop=("ddbb",)),
    ]
    return hard_requests(model)[3:] + extra


@cache
def undrafted(model, attention):
    return drain(start(model, attention=attention, speculate="off"), requests_for(model))


@pytest.mark.parametrize(("family", "attention", "method"), CASES)
def test_drafts_change_no_answer(tiny_model, tmp_path, family, attention, method):
    model = tiny_model(family)
    drafts = {
        "another": tiny_model(family, config={"seed": 1}),
        "dflash": dflash_draft(tmp_path)[0],
    }
    settings = {"speculate": "draft", "draft": drafts[method]} if method in drafts else {}
    engine = start(model, attention=attention, **{"speculate": "ngram", **settings})
    plain, answers = undrafted(model, attention), drain(engine, requests_for(model))
    assert [replace(a, logprobs=None, scores=None) for a in answers] == [
        replace(a, logprobs=None, scores=None) for a in plain
    ]
    assert engine.usage.draft_accepted
    assert engine.usage.completion == sum(answer.completion_tokens for answer in answers)


@pytest.mark.parametrize("family", ["qwen3", "gemma4_text", "qwen3_5", "lfm2", "mamba2"])
def test_a_model_that_drafts_for_itself_is_always_right(tiny_model, either_path, family):
    model = tiny_model(family)
    engine = start(model, attention="shared", speculate="draft", draft=model)
    options = {"logit_bias": ((127, -100),), "max_tokens": 30, "frequency_penalty": 0.5}
    drain(engine, [ask(model, i, text(9 * i), temperature=i % 2, **options) for i in range(3)])
    assert engine.usage.draft_accepted == engine.usage.drafted > 50


def test_drafted_tokens_count_towards_the_repetition_penalty(tiny_model):
    model = tiny_model()
    requests = [ask(model, i, text(9, i), max_tokens=30, repetition_penalty=3.0) for i in range(3)]
    engine = start(model, speculate="draft", draft=model)
    assert texts(drain(engine, requests)) == texts(drain(start(model, speculate="off"), requests))
    assert engine.usage.draft_accepted


@pytest.mark.parametrize("family", ["gemma4_text", "qwen3_5", "lfm2"])
def test_a_draft_model_of_any_shared_family_takes_tokens_back(tiny_model, family):
    model, rule = tiny_model(family), Constraint("regex", "[a-z]{3}[0-9][a-zA-Z]{60}")
    engine = start(model, attention="shared", speculate="draft", draft=model)
    # The draft knows nothing of the grammar, so it errs early, and later only if it rewinds badly.
    letters = tuple((token, 50.0) for token in range(52))
    drain(
        engine,
        [
            ask(model, i, text(i), constraint=rule, logit_bias=letters, max_tokens=64)
            for i in range(3)
        ],
    )
    assert 0.75 * engine.usage.drafted < engine.usage.draft_accepted < engine.usage.drafted


def test_padded_passes_take_drafts_too(tiny_model):
    model = tiny_model("deepseek_v3")
    engine, requests = start(model, speculate="ngram"), requests_for(model)
    assert texts(drain(engine, requests)) == texts(drain(start(model, speculate="off"), requests))
    assert engine.usage.draft_accepted


@pytest.mark.parametrize("attention", ["shared", "fused"])
def test_dflash_logits_follow_the_published_recipe(tiny_model, either_path, tmp_path, attention):
    model = tiny_model("qwen3")
    draft, module = dflash_draft(tmp_path)
    engine = start(model, attention=attention, speculate="draft", draft=draft)
    engine.submit([ask(model, i, text(3 + 9 * i, i), text(30), max_tokens=99) for i in range(3)])
    for _ in range(12):
        engine.step()
    step_loop = engine.step_loops[model]
    rows = step_loop.scheduler.admit()
    assert all(step_loop.layout.reserve(s.kv, s.computed, s.length + 4) for s in rows)
    got = np.array(step_loop._speculator.proposer.logits(rows)).reshape(len(rows), 4, -1)

    target, _ = stock(model.name)
    for row, logits in zip(rows, got, strict=True):
        h, hidden = target.model.embed_tokens(mx.array([row.tokens[:-1].tolist()])), []
        for layer in target.layers:
            hidden.append(h := layer(h, "causal"))
        caches = [KVCache(), KVCache()]
        module.remember([hidden[0], hidden[2]], caches)
        block = target.model.embed_tokens(mx.array([[row.tokens[-1], 3, 3, 3, 3]]))
        assert np.abs(target.lm_head(module(block, caches))[0, 1:] - logits).max() < 1e-3


def test_a_dflash_draft_takes_its_targets_type(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "pipeline.engine.devices.base.Device._widens", lambda *_: False
    )  # as on a GPU
    model = tiny_model("qwen3", "bfloat16")
    engine = start(model, speculate="draft", draft=dflash_draft(tmp_path)[0])
    specs = engine.step_loops[model].layout._network.specs
    assert {spec.dtype for spec in specs} == {mx.bfloat16}


def test_a_draft_for_another_model_is_refused(tiny_model, tmp_path):
    other = tiny.save_tokenizer(tiny.checkpoint(tmp_path / "other"), extra=["<new>"])
    for draft, cause in [
        (Model(str(other)), "another tokenizer"),
        (dflash_draft(tmp_path / "a", num_target_layers=9)[0], "num_target_layers is 9"),
        (dflash_draft(tmp_path / "b", architectures=["Eagle"])[0], "only DFlashDraftModel"),
    ]:
        with pytest.raises(JobError, match=cause):
            start(tiny_model("qwen3"), speculate="draft", draft=draft)


def test_recurrent_state_in_slots_turns_speculation_off_and_says_so(tiny_model):
    model = tiny_model("lfm2")
    engine = start(model, attention="fused", speculate="ngram")
    texts(drain(engine, requests_for(model)[-1:]))
    assert not engine.usage.drafted and "Speculation is off" in " ".join(engine.notices())


def test_lookup_finds_the_longest_latest_match():
    rng = random.Random(0)
    for _ in range(500):
        tokens = rng.choices([0, 1, 256, 65536], k=rng.randrange(1, 40))
        matches = [
            (length, end)
            for length in range(2, 13)
            for end in range(length, len(tokens))
            if tokens[end - length : end] == tokens[-length:]
        ]
        assert ngram.lookup(array("i", tokens)) == max(matches, default=(0, 0))


@pytest.mark.parametrize("family", ["gemma4_text", "qwen3_5", "lfm2"])
def test_forced_text_is_jumped_over_on_hybrids_and_gemma(tiny_model, either_path, family):
    model, rule = tiny_model(family), Constraint("regex", "([a-z] is a long fixed text; ){2}")
    engine = start(model, attention="shared", speculate="ngram")
    requests = [ask(model, i, text(i), constraint=rule, max_tokens=60) for i in range(3)]
    check_exact(requests, drain(engine, requests))
    assert engine.usage.steps < 20


@pytest.mark.parametrize(("draft_seconds", "told"), [(0.1, False), (9.0, True)])
def test_a_named_draft_always_drafts_and_is_reported_if_it_loses(
    tiny_model, monkeypatch, draft_seconds, told
):
    model, now = tiny_model(), [0.0]
    engine = start(model, attention="shared", speculate="draft", draft=model, block_size=2)
    step_loop = engine.step_loops[model]

    def charge(layout, seconds):
        forward = layout.forward
        layout.forward = lambda *args: now.append(now[-1] + seconds) or forward(*args)

    charge(step_loop.layout, 1.0)
    charge(step_loop._speculator.proposer._layout, draft_seconds)
    for module in "step_loop", "drafts.audit":
        monkeypatch.setattr(f"pipeline.engine.{module}.perf_counter", lambda: now[-1])
    requests = [ask(model, 0, "x", max_tokens=101, logit_bias=((127, -100),))]
    answers = drain(engine, requests)
    assert engine.usage.rounds == {2: 50} and logprob_errors(requests[0], answers[0]).max() < 2e-3
    assert ["about 0.20x the speed" in notice for notice in engine.notices()] == [True] * told
