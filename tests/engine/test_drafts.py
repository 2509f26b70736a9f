import random
from array import array
from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models.cache import KVCache

from pipeline import hub
from pipeline.engine.drafts import dflash, ngram
from pipeline.engine.drafts.governor import Governor
from pipeline.errors import JobError
from pipeline.records import Model
from tests.engine import tiny
from tests.engine.oracle import ask, drain, hard_requests, start, stock, text, texts

CASES = [("qwen3", "shared"), ("qwen3", "fused"), ("gemma3_text", "fused")]


def dflash_draft(folder, **changes):
    _, config = tiny.config_of("qwen3", num_hidden_layers=2, block_size=5, num_target_layers=4)
    config["dflash_config"] = {"target_layer_ids": [0, 2], "mask_token_id": 3}
    config |= {"architectures": [dflash.ARCHITECTURE], **changes}
    module = tiny.randomize(dflash.DraftModel(dflash.DraftArgs.from_dict(config)))
    return hub.pin(Model(str(tiny.save(folder, module, config)))), module


def requests_for(model):
    few = tuple((token, 4.0) for token in (0, 1, 3))  # text that repeats, so drafts are often right
    extra = [
        ask(model, "loop", "ab" * 9, logit_bias=few, max_tokens=70, frequency_penalty=0.01),
        ask(model, "hot", "ab" * 9, logit_bias=few, max_tokens=70, temperature=0.5, stop=("ddbb",)),
    ]
    return hard_requests(model)[3:] + extra


@pytest.mark.parametrize("method", ["ngram", "itself", "another", "dflash"])
@pytest.mark.parametrize(("family", "attention"), CASES)
def test_drafts_change_no_answer(tiny_model, tmp_path, family, attention, method):
    model = tiny_model(family)
    drafts = {"itself": model, "another": tiny_model("llama"), "dflash": dflash_draft(tmp_path)[0]}
    settings = {"speculate": "draft", "draft": drafts[method]} if method in drafts else {}
    pool = start(model, attention=attention, **{"speculate": "ngram", **settings})
    requests = requests_for(model)
    plain = drain(start(model, attention=attention, speculate="off"), requests)
    answers = drain(pool, requests)
    assert [replace(a, logprobs=None) for a in answers] == [
        replace(a, logprobs=None) for a in plain
    ]
    assert pool.usage.draft_accepted
    assert pool.usage.completion == sum(answer.completion_tokens for answer in answers)
    assert (pool.usage.draft_accepted == pool.usage.drafted) is (method == "itself")


def test_padded_passes_take_drafts_too(tiny_model):
    model = tiny_model("deepseek_v3")
    pool, requests = start(model, speculate="ngram"), requests_for(model)
    assert texts(drain(pool, requests)) == texts(drain(start(model, speculate="off"), requests))
    assert pool.usage.draft_accepted


@pytest.mark.parametrize("attention", ["shared", "fused"])
def test_dflash_logits_follow_the_published_recipe(tiny_model, either_path, tmp_path, attention):
    model = tiny_model("qwen3")
    draft, module = dflash_draft(tmp_path)
    pool = start(model, attention=attention, speculate="draft", draft=draft)
    pool.submit([ask(model, i, text(3 + 9 * i, i), text(30), max_tokens=99) for i in range(3)])
    for _ in range(12):
        pool.step()
    generator = pool.generators[model]
    rows = generator.scheduler.seat()
    got = np.array(generator._speculator._proposer.logits(rows)).reshape(len(rows), 4, -1)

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
    monkeypatch.setattr("pipeline.engine.model.weights._widens", lambda *_: False)  # as on a GPU
    model = tiny_model("qwen3", "bfloat16")
    pool = start(model, speculate="draft", draft=dflash_draft(tmp_path)[0])
    caches = pool.generators[model].layout._network.example
    assert {cache.keys.dtype for cache in caches} == {mx.bfloat16}


def test_a_draft_for_another_model_is_refused(tiny_model, tmp_path):
    other = tiny.save_tokenizer(tiny.checkpoint(tmp_path / "other"), extra=["<new>"])
    for draft, cause in [
        (Model(str(other)), "another tokenizer"),
        (dflash_draft(tmp_path / "a", num_target_layers=9)[0], "num_target_layers is 9"),
        (dflash_draft(tmp_path / "b", architectures=["Eagle"])[0], "only DFlashDraftModel"),
    ]:
        with pytest.raises(JobError, match=cause):
            start(tiny_model("qwen3"), speculate="draft", draft=draft)


def test_recurrent_state_turns_speculation_off_and_says_so(tiny_model):
    model = tiny_model("lfm2")
    pool = start(model, speculate="ngram")
    texts(drain(pool, requests_for(model)[-1:]))
    assert not pool.usage.drafted and "Speculation is off" in " ".join(pool.notices())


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


class Row:
    def __init__(self):
        self.tokens = array("i", [0])


@pytest.mark.parametrize(
    ("last_cost", "loops", "pays"), [(1.2, True, True), (64, True, False), (16, False, False)]
)
def test_auto_drafts_only_while_it_pays(last_cost, loops, pays):
    proposer = ngram.NgramProposer(Governor({1: 1, 64: last_cost}, False, 99), 7)
    row, rng, sizes = Row(), random.Random(0), []
    for step in range(600):
        sizes.append(len(proposer.propose([row], 1)[0]))
        row.tokens.append(step % 5 if loops else rng.randrange(12))
    assert np.mean(sizes[-100:]) == pytest.approx(6 if pays else 0, abs=0.3)


def test_slow_steps_make_drafts_dearer():
    governor, chances = Governor({1: 1, 64: 1.2}, False, 99), np.full(8, 0.5)
    assert governor.worth_feeding(8, chances) == 8
    for _ in range(30):
        governor.timed(8, 20)
    assert governor.worth_feeding(8, chances) == 0
