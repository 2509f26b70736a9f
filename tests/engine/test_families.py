"""Batching faults are silent, so every kind of cache is held against the stock model."""

from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest

from pipeline.engine.kv.layout import Feed
from pipeline.records import Model
from pipeline.system import hub
from tests.engine import tiny
from tests.engine.oracle import (
    ask,
    check_exact,
    drain,
    greedy_text,
    hard_requests,
    logprob_errors,
    start,
    stock,
    text,
    texts,
)
from tests.engine.tiny import FAMILIES, SHARED

CASES = [(f, "shared") for f in SHARED] + [(f, "fused") for f in FAMILIES]
USUAL = [(f, "shared" if f in SHARED else "fused") for f in FAMILIES]
UNPADDED = ("mamba", "fused")
# seed_oss multiplies by its embedding itself.
OTHER_PATHS = [("qwen3_5", "fused"), ("gpt_oss", "fused"), ("seed_oss", "shared"), UNPADDED]

pytestmark = pytest.mark.usefixtures("gpu")


def run(model, attention):
    engine, requests = start(model, attention=attention), hard_requests(model)
    answers = drain(engine, requests)
    assert engine.step_loops[model].layout.name == attention
    assert engine.usage.prompt_computed < 0.6 * engine.usage.prompt
    return requests, answers


@pytest.mark.parametrize(("family", "attention"), [*CASES, UNPADDED])
def test_float32_matches_mlx_lm(tiny_model, family, attention):
    check_exact(*run(tiny_model(family), attention))


@pytest.mark.parametrize(("family", "attention"), [*USUAL, *OTHER_PATHS])
def test_so_do_the_cpu_kernels(tiny_model, cpu_kernels, family, attention):
    check_exact(*run(tiny_model(family), attention))


@pytest.mark.parametrize(
    ("family", "attention", "precision"),
    [*((*case, "4bit") for case in USUAL), *((f, "fused", "bfloat16") for f in tiny.REAL_HEADS)],
)
def test_low_precision_stays_within_rounding(tiny_model, family, attention, precision):
    requests, answers = run(tiny_model(family, precision, dtype="bfloat16"), attention)
    texts(answers)
    errors = [logprob_errors(r, a) for r, a in zip(requests, answers, strict=True) if a.logprobs]
    assert max(np.median(row) for row in errors if len(row) > 4) < 0.12


def test_the_oracle_notices_a_wrong_prefix(tiny_model):
    for family in FAMILIES:
        model = tiny_model(family)
        right, wrong = (ask(model, 0, "q", text(20, seed), max_tokens=8) for seed in (1, 2))
        (answer,) = drain(start(model), [right])
        assert logprob_errors(wrong, answer).max() > 2e-3, family


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3_5"])
def test_a_prompt_that_ends_where_a_cached_prefix_does(tiny_model, family):
    model = replace(tiny_model(family), chat_template=False)
    stem = text(40)
    prompts = [stem + "a", stem + "b", stem, stem[:-1], stem + "a", stem[:20]]
    requests = [ask(model, i, prompt) for i, prompt in enumerate(prompts)]
    together = texts(drain(start(model), requests))
    assert together == [texts(drain(start(model), [request]))[0] for request in requests]


@pytest.mark.parametrize("family", ["llama", "gemma4_text", "qwen3_5"])
@pytest.mark.parametrize("logits", [(49, 1), (1, 49), (40, 5, 0, 33)])
def test_long_feeds_that_want_many_logits_and_few_share_a_pass(tiny_model, family, logits):
    model = tiny_model(family)
    layout = start(model).step_loops[model].layout
    texts = np.random.default_rng(0).integers(100, size=(len(logits), 50)).tolist()
    feeds = [Feed(layout.open(None, 0, 50), 0, *pair) for pair in zip(texts, logits, strict=True)]
    assert all(layout.reserve(feed.kv, 0, 50) for feed in feeds)
    whole = stock(model.name)[0](mx.array(texts))
    expected = mx.concatenate([row[50 - count :] for row, count in zip(whole, logits, strict=True)])
    assert mx.abs(layout.forward(feeds) - expected).max() < 2e-3


def test_a_model_that_misreads_batch_masks_runs_alone_and_says_so(tiny_model, monkeypatch):
    from mlx_lm.models import llama

    # Any model may assume that every row is at the same position.
    monkeypatch.setattr(
        llama,
        "create_attention_mask",
        lambda h, cache=None, **_: "causal" if h.shape[1] > 1 else None,
    )
    monkeypatch.setattr(
        llama, "scaled_dot_product_attention", lambda *a, **k: _stock_attention(*a, **k)
    )
    model = tiny_model()
    engine, requests = start(model), hard_requests(model)
    check_exact(requests, drain(engine, requests))
    assert engine.step_loops[model].layout.name == "single"
    assert "a row at a time" in " ".join(engine.notices())
    assert engine.usage.prompt_computed < 0.6 * engine.usage.prompt


def _stock_attention(*args, **kwargs):
    from mlx_lm.models.base import scaled_dot_product_attention

    return scaled_dot_product_attention(*args, **kwargs)


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3_5"])
def test_a_next_turn_computes_only_what_is_new(tiny_model, family):
    model = tiny_model(family)
    engine = start(model)
    first = ask(model, 1, text(100), options={"continues": True})
    (reply,) = drain(engine, [first])
    before = engine.usage.prompt_computed
    for key, said in enumerate([reply.text, "rewritten by the template"]):
        turn = [{"role": "assistant", "content": said}, {"role": "user", "content": "more"}]
        second = replace(first, key=f"turn{key}", messages=first.messages + turn)
        trusted = ((1, 0, len(said)),)
        check_exact([second], drain(engine, [replace(second, trusted=trusted)]))
        assert engine.usage.prompt_computed - before < 70
        before = engine.usage.prompt_computed


def test_real_gpt2_takes_raw_prompts(either_path):
    model = hub.pin(Model("openai-community/gpt2"))
    prompts = ["The capital of France is", "Once upon a time, in a land far away,"]
    requests = [ask(model, i, p, max_tokens=5, logprobs=None) for i, p in enumerate(prompts)]
    answers = drain(start(model, attention="shared"), requests)
    assert texts(answers) == [greedy_text(request) for request in requests]


def test_scores_too_large_for_half_precision_stay_in_shared(tmp_path, monkeypatch):
    def as_on_metal(*arrays, **options):
        """Its fused attention accumulates in float32, and is what the probe compares with."""
        return real(*(x.astype(mx.float32) for x in arrays), **options).astype(arrays[0].dtype)

    real = mx.fast.scaled_dot_product_attention
    monkeypatch.setattr(mx.fast, "scaled_dot_product_attention", as_on_metal)
    network, config = tiny.build("qwen2")
    attention = tiny.randomize(network).layers[0].self_attn
    attention.q_proj.bias, attention.k_proj.bias = mx.full(64, 6.0), mx.full(32, 6.0)
    network.set_dtype(mx.bfloat16)
    model = Model(str(tiny.save_tokenizer(tiny.save(tmp_path, network, config))), dtype="bfloat16")
    errors = [logprob_errors(*pair) for pair in zip(*run(model, "shared"), strict=True)]
    assert np.median(np.concatenate(errors)) < 0.03
