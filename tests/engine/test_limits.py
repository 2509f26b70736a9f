"""How far an answer goes: the default limit, the model's context, and loops."""

import json
import tempfile
from dataclasses import replace
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

from pipeline.answers.loops import LEAST_TOKENS
from pipeline.engine.model import weights
from pipeline.records import Constraint, Model
from pipeline.system import hub
from pipeline.text.completion import Completion
from pipeline.text.tokenizer import context_length, tokenizer_of
from pipeline.text.watches import LoopWatch
from tests.engine import tiny
from tests.engine.fake_model import STEPPED, FakeLayout, say, scripted, step_loop, with_tokens
from tests.engine.oracle import ask, drain, start, text

THINK = ["<think>", "</think>"]
LOOP = "The tide comes in, and so "


def written(request, script):
    """The completion of a model that says this much, with no engine around it."""
    tokenizer = tokenizer_of(request.model)
    completion = Completion(request, tokenizer.prompts([request])[0], tokenizer, None)
    for token in tokenizer.encode(script)[len(completion.tokens) - completion.prompt_length :]:
        if not completion.finish_reason:
            completion.append(token)
    return completion


@pytest.mark.parametrize(
    ("ending", "opening", "options", "limit"),
    [
        ("", "", {}, 2048),
        ("<think>", "", {}, 8192),
        ("", "<think>", {}, 8192),
        ("", "Hm</think>", {}, 8192),
        ("", "", {"thinking": True}, 8192),
    ],
)
def test_the_default_limit_is_higher_once_the_model_reasons(
    tmp_path, ending, opening, options, limit
):
    model = with_tokens(tmp_path, THINK, tiny.TEMPLATE + ending)
    request = ask(model, 0, "Hi", max_tokens=None, logprobs=None, options=options)
    script = opening + text(9000)
    whole = written(request, script).answer()
    assert (whole.finish_reason, whole.completion_tokens) == ("length", limit)
    for length in 512, limit - 20:
        begun = written(request, script[:length]).unfinished()
        assert request.token_limit(begun.reasoning is not None) >= begun.completion_tokens
        assert written(replace(request, resume=begun), script).answer() == whole


def test_the_default_limit_stays_within_the_context(tmp_path):
    model = with_tokens(tmp_path, THINK)
    (tmp_path / "config.json").write_text('{"max_position_embeddings": 3000}')
    answer = written(ask(model, 0, "Hi", max_tokens=None), "<think>" + text(4000)).answer()
    assert (answer.finish_reason, answer.prompt_tokens + answer.completion_tokens) == (
        "length",
        3000,
    )


def _ends_by_itself(model):
    """Logits under which a prompt's first letter decides how long its answer is."""
    (stop,) = tokenizer_of(model).stop_tokens

    def logits(tokens):
        token = stop if len(tokens) >= 70 + 2 * tokens[6] else (len(tokens) // 3 + tokens[6]) % 9
        return np.eye(128)[token]

    return logits


@pytest.mark.parametrize("budget", [2500, 1 << 30])
def test_a_higher_limit_changes_no_step(tiny_model, budget):
    model = tiny_model()  # whose context is less than the highest limit

    def passes(limit):
        options = {"budget": budget, "curve": STEPPED, "batch": 32, "step": 256}
        engine = step_loop(model, _ends_by_itself(model), **options)
        prompts = (text(2 + key % 7 * 5, key) for key in range(40))
        drain(engine, [ask(model, *each, max_tokens=limit) for each in enumerate(prompts)])
        return engine.layout.passes

    assert passes(512) == passes(2048) == passes(8192)


def test_one_long_answer_does_not_shrink_later_batches(tiny_model):
    model = tiny_model()

    def batch(limit):
        layout = FakeLayout(lambda tokens: np.eye(128)[0], 6000, True)
        engine = step_loop(model, layout=layout, batch=32, step=999)
        engine.submit([ask(model, "long", "Hi", max_tokens=limit, stop_repetition=False)])
        while engine.pending:
            engine.step()
        engine.submit([ask(model, key, str(key), max_tokens=limit) for key in range(32)])
        for _ in range(5):
            engine.step()
        return len(layout.passes[-1])

    assert batch(512) == batch(1500) < 32


@pytest.mark.parametrize(
    ("family", "layout"), [("llama", "shared"), ("llama", "fused"), ("gemma2", "single")]
)
def test_no_layout_reserves_memory_for_the_limit(tiny_model, monkeypatch, family, layout):
    model = tiny_model(family)
    monkeypatch.setattr("pipeline.engine.engine._LEAST_WORKING_BYTES", 6 << 20)
    monkeypatch.setattr("pipeline.engine.engine.Engine._plan_memory", _with_no_spare_memory)

    def running(limit):
        engine = start(model, attention=layout.replace("single", "auto"), batch_size=32)
        engine.submit([ask(model, key, str(key), max_tokens=limit) for key in range(32)])
        for _ in range(12):
            engine.step()
        assert engine.setups()[0]["layout"] == layout
        return sum(bool(each.kv) for each in engine.step_loops[model].scheduler)

    assert 0 < running(512) == running(2048) == running(8192) < 32


def _with_no_spare_memory(engine):
    engine._free_bytes = 0
    engine._sizes = {weights.identity(engine._settings.models[0]): 0}
    engine._all_fit = True


@pytest.mark.parametrize(
    ("opening", "constraint"),
    [("", None), ("<think>", None), ('"', Constraint("schema", '{"type": "string"}'))],
)
def test_a_loop_stops_at_the_same_token_however_it_is_run(tmp_path, opening, constraint):
    model = with_tokens(tmp_path, THINK)
    script = opening + text(30) + LOOP * 100
    keys = {"max_tokens": None, "constraint": constraint}
    stopped = say(model, script, **keys)
    assert stopped.finish_reason == "repetition"
    assert LEAST_TOKENS < len(stopped.tokens) < 1000
    assert say(model, script, drafts=True, **keys) == stopped

    request = ask(model, 0, "Hi", **keys)
    batch = [replace(request, key=key) for key in "ab"] + [request]
    engine = step_loop(model, scripted(request, script), drafts="auto", is_async=False)
    assert drain(engine, batch)[-1] == stopped

    # The second was stored by a run that did not look for loops.
    for length in len(stopped.tokens) - 9, len(stopped.tokens) + 40:
        unwatched = keys | {"max_tokens": length, "stop_repetition": False}
        cut = say(model, script, drafts=True, **unwatched)
        assert cut.finish_reason == "length"
        assert say(model, script, options={"resume": cut}, **keys) == stopped
    assert say(model, script, options={"resume": stopped}, **unwatched) == cut


def test_a_short_answer_is_never_stopped_for_a_loop(smol):
    script = " encyclopedia" * LEAST_TOKENS
    assert len(tokenizer_of(smol).encode(script)) == LEAST_TOKENS
    request = ask(smol, 0, "Hi", max_tokens=None)
    assert written(request, script).finish_reason is None
    assert written(request, script * 2).finish_reason == "repetition"


def test_the_watch_reads_characters_that_tokens_split(smol, monkeypatch):
    seen = []
    monkeypatch.setattr("pipeline.text.watches.has_loop", seen.append)
    script = "a🦊 語é fox " * 60
    tokens = tokenizer_of(smol).encode(script)
    watch = LoopWatch(tokenizer_of(smol), 0)
    for length in *range(watch.due, len(tokens), 31), len(tokens):
        watch.sees_loop(tokens[:length])
    assert all(map(script.startswith, seen)) and seen[-1] == script


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 50}


@pytest.mark.parametrize(
    ("config", "context"),
    [
        ({"rope_scaling": None}, 64),
        ({"rope_scaling": YARN}, 200),
        ({"rope_scaling": YARN, "max_position_embeddings": 200}, 200),
        ({"rope_scaling": {"type": "yarn", "factor": 2}}, 128),
        ({"rope_parameters": YARN}, 200),
        ({"rope_parameters": {"full_attention": YARN, "sliding_attention": {}}}, 200),
        ({"rope_scaling": {"type": "linear", "factor": 2.0}}, 128),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, 128),
        ({"rope_scaling": {"rope_type": "linear", "factor": 8}, "model_type": "gemma3_text"}, 64),
        ({"rope_scaling": YARN | {"rope_type": "llama3"}}, 64),
        ({"rope_scaling": YARN | {"rope_type": "longrope"}}, 64),
    ],
)
def test_scaled_rope_lengthens_the_context(config, context):
    assert context_length({"max_position_embeddings": 64} | config) == context


def test_rope_is_the_same_under_the_names_of_transformers_5(tmp_path):
    def logits(**config):
        folder = tiny.checkpoint(Path(tempfile.mkdtemp(dir=tmp_path)))
        file = folder / "config.json"
        others = {k: v for k, v in json.loads(file.read_text()).items() if "rope_" not in k}
        file.write_text(json.dumps(others | config))
        module = weights.open_lazily(hub.pin(Model(str(folder))))
        return module(mx.arange(60)[None])[0, -1].tolist()

    plain = logits(rope_theta=50.0)
    scaled = logits(rope_theta=50.0, rope_scaling=YARN)
    assert logits(rope_parameters={"rope_type": "default", "rope_theta": 50.0}) == plain
    assert logits(rope_parameters=YARN | {"rope_theta": 50.0}) == scaled != plain
