"""Logits that are not numbers fail their row, and no other."""

import math

import mlx.core as mx
import pytest

from pipeline.records import Constraint, Model, Score
from pipeline.system import hub
from pipeline.text.tokenizer import tokenizer_of
from tests.engine import tiny
from tests.engine.fake_model import hashed, step_loop
from tests.engine.oracle import ask, drain, start, text, texts


def kinds(model, prompt):
    """A request for each path through the sampler, and one that is scored."""
    options = [{}, {"temperature": 1, "top_p": 0.5}, {"temperature": 1, "top_k": 3}]
    options.append({"constraint": Constraint("regex", "[ab]{9}"), "frequency_penalty": 1})
    options.append({})
    *written, last = (ask(model, f"{prompt}{n}", prompt, **each) for n, each in enumerate(options))
    return [*written, Score.of(last, choices=("ab", "cd"))]


@pytest.mark.parametrize("drafts", [False, True])
@pytest.mark.parametrize(
    ("where", "value"), [(77, math.nan), (77, math.inf), (slice(None), -math.inf)]
)
def test_a_row_fails_from_the_token_at_which_its_logits_do(tiny_model, drafts, where, value):
    model = tiny_model()
    spoiler = tokenizer_of(model).vocab["#"]

    def logits(tokens):
        values = hashed(tokens)
        values[[spoiler, *tokenizer_of(model).stop_tokens]] = -math.inf  # which is no fault
        if spoiler in tokens and len(tokens) > len("_user\n#_\n_assistant\n"):
            values[where] = value
        return values

    good, bad = kinds(model, "a"), kinds(model, "#")
    answers = drain(step_loop(model, logits, drafts=drafts), [*bad, *good])
    assert all("not numbers" in answer.error for answer in answers[: len(bad)])
    assert answers[len(bad) :] == drain(step_loop(model, logits), good)


def spoiled(folder, name, place, precision="float32"):
    tiny.checkpoint(folder, precision=precision, tie_word_embeddings=False)
    weights = mx.load(str(folder / "model.safetensors"))
    weights[name][place] = math.nan
    mx.eval(weights)
    mx.save_safetensors(str(folder / "model.safetensors"), weights, {"format": "mlx"})
    return hub.pin(Model(str(folder)))


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "4bit"])
def test_a_weight_that_is_no_number_fails_every_row(tmp_path, either_path, precision):
    name = "model.layers.1.mlp.down_proj." + ("scales" if precision == "4bit" else "weight")
    model = spoiled(tmp_path, name, (0, 0), precision)
    answers = drain(start(model, attention="auto"), kinds(model, "Hi"))
    assert all("not numbers" in answer.error for answer in answers)


@pytest.mark.parametrize("layout", ["shared", "fused"])
def test_what_a_failed_row_leaves_in_memory_spoils_no_other(tmp_path, either_path, layout):
    spoiler = 120  # which the probe of a layout does not draw
    model = spoiled(tmp_path, "model.embed_tokens.weight", spoiler)
    letter = tokenizer_of(model).decode([spoiler])
    options = {"max_tokens": 4, "logprobs": None, "logit_bias": ((spoiler, -99),)}
    good = [ask(model, key, text(key, key), text(30), **options) for key in range(8)]
    bad = ask(model, "bad", letter + text(40), text(30), **options)
    engine = start(model, attention=layout, prefill_step=999)
    expected = drain(start(model, attention=layout), good)
    failed, *answers = drain(engine, [bad, *good])
    assert engine.setups()[0]["layout"] == layout
    assert "not numbers" in failed.error
    assert texts(answers) == texts(expected)
