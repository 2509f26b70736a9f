"""Several models in one engine, and the options that pick a model's weights."""

import json
from dataclasses import replace
from functools import partial

import mlx.core as mx
import pytest
from mlx.utils import tree_flatten
from mlx_lm import load
from mlx_lm.tuner.utils import linear_to_lora_layers

from pipeline.engine import engine as engine_module
from pipeline.engine import hardware
from pipeline.engine.devices.base import Device
from pipeline.engine.model import compatibility
from pipeline.feedback.errors import JobError, RunError
from pipeline.records import EngineSettings, Model
from tests.engine import tiny
from tests.engine.oracle import ask, check_exact, drain, start, texts


@pytest.mark.parametrize("together", [True, False])
def test_each_models_weights_are_loaded_once(tiny_model, monkeypatch, together):
    first, second = tiny_model(), tiny_model("qwen3")
    models, loads, real = (first, second, replace(first, eos_tokens=(127,))), [], Device.load
    monkeypatch.setattr(Device, "load", lambda *a: loads.append(a[2].name) or real(*a))
    monkeypatch.setattr(engine_module, "_MOST_FOR_WEIGHTS", float(together))
    engine = engine_module.Engine(
        EngineSettings(models, batch_size=2, prefill_step=64, attention="shared")
    )
    requests = [ask(models[i % 3], i, f"row {i}") for i in range(9)]
    check_exact(requests, drain(engine, requests))
    assert loads == [first.name, second.name]
    assert len(engine.step_loops) == (3 if together else 1)


def test_running_names_every_row_that_the_next_step_finishes(tiny_model):
    model = tiny_model()
    engine = start(model, batch_size=2)
    engine.submit([ask(model, i, "x", max_tokens=1) for i in range(6)])
    engine.withdraw(["5"])
    done = []
    while engine.pending:
        suspects = engine.running()
        done += (keys := [answer.key for answer in engine.step()])
        assert set(keys) <= set(suspects) and len(suspects) <= 4  # two steps are under way
    assert sorted(done) == list("01234")


def save_adapter(folder, model, kind="lora"):
    network, _ = load(model.name)
    network.freeze()
    settings = {"rank": 4, "scale": 1.0, "dropout": 0.0}
    linear_to_lora_layers(network, 2, settings, use_dora=kind == "dora")
    trained = dict(tree_flatten(network.trainable_parameters()))
    trained = {name: mx.random.normal(value.shape) / 5 for name, value in trained.items()}
    mx.save_safetensors(str(folder / "adapters.safetensors"), trained)
    config = {"num_layers": 2, "lora_parameters": settings, "fine_tune_type": kind}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return str(folder)


@pytest.mark.parametrize("kind", ["lora", "dora"])
def test_an_adapter_is_applied(tiny_model, either_path, tmp_path, kind):
    base = tiny_model(config=(biased := {"attention_bias": True}))
    tuned = tiny_model(config=biased, adapter_path=save_adapter(tmp_path, base, kind))
    request = ask(tuned, 0, "Hello")
    answers = drain(start(tuned, attention="shared"), [request])
    check_exact([request], answers)
    assert texts(answers) != texts(drain(start(base), [ask(base, 0, "Hello")]))


def test_an_adapter_for_another_model_is_refused(tiny_model, tmp_path):
    with pytest.raises(JobError, match="incompatible tensors"):
        start(tiny_model("gpt2", adapter_path=save_adapter(tmp_path, tiny_model())))


def test_a_models_own_code_runs_only_when_trusted(tmp_path):
    folder = tiny.checkpoint(tmp_path, model_file="own.py")
    (folder / "own.py").write_text(
        "from mlx_lm.models.llama import Model, ModelArgs\nopen(__file__ + '.ran', 'w').close()\n"
    )
    with pytest.raises(JobError, match="trust_remote_code: true"):
        start(Model(str(folder)))
    assert not (folder / "own.py.ran").exists()
    start(Model(str(folder), trust_remote_code=True))
    assert (folder / "own.py.ran").exists()


@pytest.mark.parametrize(("memory", "budget"), [(None, 900), (5000, 5000)])
def test_metal_is_told_the_budget_and_none_of_it_is_wired(monkeypatch, memory, budget):
    told = {}
    monkeypatch.setattr(hardware, "on_cpu", lambda: False)
    monkeypatch.setattr(mx.metal, "is_available", lambda: True)
    monkeypatch.setattr(mx, "device_info", lambda: {"max_recommended_working_set_size": 1000})
    for name in ("set_memory_limit", "set_wired_limit"):
        monkeypatch.setattr(mx, name, partial(told.__setitem__, name))
    assert hardware.claim_memory(memory) == budget
    assert told == {"set_memory_limit": budget}


@pytest.mark.parametrize("changed", [None, lambda queries: queries])
def test_a_changed_mlx_lm_is_named(monkeypatch, changed):
    monkeypatch.setattr("mlx_lm.models.base.scaled_dot_product_attention", changed)
    with pytest.raises(RunError, match=r"has changed models\.base\.scaled_dot_product_attention"):
        compatibility.check()


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_unfinished_answers_go_on_to_the_same_text_in_another_engine(tiny_model, family):
    model = tiny_model(family)
    options = {"max_tokens": 30, "temperature": 1.0, "frequency_penalty": 0.5, "logprobs": None}
    requests = [ask(model, i, f"row {i}", seed=i, **options) for i in range(3)]
    whole = drain(first := start(model, attention="shared"), requests)
    first.submit(requests)
    for _ in range(8):
        first.step()
    saved = {each.key: each for each in first.unfinished()}
    second = start(model, attention="shared")
    assert drain(second, [replace(r, resume=saved.get(r.key)) for r in requests]) == whole
    kept = sum(len(each.tokens) for each in saved.values())
    assert kept and second.usage.completion == sum(a.completion_tokens for a in whole) - kept


def test_long_log_probabilities_are_unpacked_a_few_answers_at_a_time(tiny_model, monkeypatch):
    monkeypatch.setattr("pipeline.engine.step_loop._LOGPROB_BYTES_PER_STEP", 100)
    engine, counts = start(model := tiny_model()), []
    engine.submit([ask(model, i, "x", logprobs=20) for i in range(4)])
    while engine.pending:
        counts.append(len(engine.step()))
    assert counts[-4:] == [1] * 4


def test_a_later_step_overtakes_rows_that_have_not_begun_and_blocks_go_in_order(tiny_model):
    engine, order = start(model := tiny_model(), batch_size=1), []
    engine.submit([ask(model, i, "x" * (1 + i), options={"block": i // 2}) for i in range(4)])
    engine.running()
    engine.submit([ask(model, "later", "y", options={"priority": 1})])
    while engine.pending:
        order += [answer.key for answer in engine.step()]
    assert order == ["later", "1", "0", "3", "2"]
