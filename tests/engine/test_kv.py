"""Quantized and rotating KV, the memory budget, and prefixes on disk."""

import gc
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models.cache import RotatingKVCache

from pipeline.engine import engine as engine_module
from pipeline.engine.kv.buffer import buffers
from pipeline.engine.model.specs import AttentionSpec
from pipeline.feedback.errors import JobError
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

ROTATING = {"max_kv_size": 20}
QUANTIZED = {"kv_bits": 8, "kv_group_size": 32}


def logprobs(answers):
    return [entry["logprob"] for answer in answers for entry in answer.logprobs]


@pytest.mark.parametrize(
    ("family", "attention", "options"),
    [
        ("llama", "shared", QUANTIZED),
        ("gpt_oss", "shared", QUANTIZED),
        ("qwen3_5", "fused", QUANTIZED),
        ("llama", "fused", QUANTIZED | {"kv_bits": 4}),
        ("llama", "fused", QUANTIZED | {"quantized_kv_start": 45}),
        ("gpt_oss", "fused", QUANTIZED),
        ("deepseek_v3", "fused", QUANTIZED),
        ("llama", "fused", ROTATING),
        ("lfm2", "fused", ROTATING),
    ],
)
def test_kv_options_do_not_depend_on_batching_or_chunking(tiny_model, family, attention, options):
    model = tiny_model(family, **options)
    requests = hard_requests(model)[2:8]
    engine = start(model, attention=attention, prefill_step=7)
    together = drain(engine, requests)
    assert engine.step_loops[model].layout.name == attention
    single = start(model, batch_size=1, prefill_step=512, speculate="off")
    alone = [drain(single, [request])[0] for request in requests]
    # Rounding can move a value to the next quantization level, so a rare row may differ.
    agree = [(a, b) for a, b in zip(together, alone, strict=True) if a.text == b.text]
    assert len(agree) >= len(requests) - ("kv_bits" in options)
    assert np.median(np.abs(np.subtract(*map(logprobs, zip(*agree, strict=True))))) < 2e-3
    errors = np.concatenate([logprob_errors(*pair) for pair in zip(requests, alone, strict=True)])
    assert errors.max() > 1e-3, "the option had no effect"
    assert options.get("kv_bits") != 8 or np.median(errors) < 0.05


def test_positions_before_quantized_kv_start_are_exact(tiny_model):
    model = tiny_model(kv_bits=4, kv_group_size=32, quantized_kv_start=200)
    requests = hard_requests(model)
    check_exact(requests, drain(start(model), requests))


def test_eight_bits_take_at_most_sixty_percent_and_skipped_layers_are_named(tiny_model):
    def row_bytes(**options):
        model = tiny_model("llama", "bfloat16", {"head_dim": 64}, dtype="bfloat16", **options)
        return start(model).step_loops[model].layout.snapshot_bytes(1024)

    assert row_bytes(kv_bits=8) <= 0.6 * row_bytes()
    assert "skips layers 0, 2 " in " ".join(start(tiny_model("gpt_oss", **QUANTIZED)).notices())


def test_max_kv_size_keeps_the_first_four_and_the_latest(tiny_model):
    model = tiny_model(chat_template=False, **ROTATING)
    engine = start(model)
    (answer,) = drain(engine, [ask(model, 0, text(70), max_tokens=60)])
    network, tokenizer = stock(model.name)
    caches = [RotatingKVCache(20, keep=4) for _ in network.layers]
    tokens = tokenizer.encode(text(70) + answer.text)
    best = [network(mx.array([[token]]), cache=caches).argmax().item() for token in tokens[:-1]]
    assert best[69:] == tokens[70:]
    layout = engine.step_loops[model].layout
    assert layout.snapshot_bytes(256) == layout.snapshot_bytes(100_000)


@pytest.mark.parametrize(
    ("family", "attention"),
    [("llama", "shared"), ("lfm2", "shared"), ("gpt_oss", "shared"), ("lfm2", "fused")],
)
def test_a_small_budget_changes_no_answer(tiny_model, monkeypatch, family, attention):
    model = tiny_model(family)
    requests = [ask(model, i, text(9 + 50 * i, i), text(40), max_tokens=20) for i in range(5)]
    real = engine_module.Assembly
    monkeypatch.setattr(engine_module, "Assembly", lambda *a: real(*a[:4], 800_000, *a[5:]))
    engine = start(model, attention=attention)
    check_exact(requests, drain(engine, requests))
    assert "do not fit" in drain(engine, [ask(model, "huge", text(2000))])[0].error


def test_a_model_that_cannot_fit_is_refused_with_both_figures(tiny_model):
    with pytest.raises(JobError, match=r"needs at least [\d.]+ [MG]B.* allows 10 MB"):
        start(tiny_model(), memory=10_000_000)


@pytest.mark.parametrize(("family", "attention"), [("gpt_oss", "shared"), ("qwen3_5", "fused")])
def test_nothing_accumulates_between_steps_or_between_rows(tiny_model, family, attention):
    def held():
        gc.collect()
        mx.synchronize()
        return mx.get_active_memory(), len(gc.get_objects())

    model, endless = tiny_model(family), {"max_tokens": 220, "logit_bias": ((127, -100),)}
    engine = start(model, attention=attention, speculate="off")
    engine.submit([ask(model, i, f"long {i}", **endless) for i in range(2)])
    levels = []
    for steps in 20, 180:
        assert not any(engine.step() for _ in range(steps))
        levels.append(held())
    drain(engine, [])
    for lap in range(2):  # of more rows than the prefix tree remembers
        drain(engine, [ask(model, f"{lap}{i}", f"{lap}{i:02}", max_tokens=2) for i in range(64)])
        levels.append(held())
    for (memory, objects), (later_memory, later_objects) in levels[:2], levels[2:]:
        assert later_memory <= 1.01 * memory and later_objects <= objects + 40


def long_requests(model):
    return [ask(model, i, f"{i}?", text(300)) for i in range(3)]


@pytest.mark.parametrize(
    ("family", "before", "after"),
    [
        ("llama", "shared", "fused"),
        ("llama", "fused", "shared"),
        ("gemma3_text", "shared", "fused"),
        ("gemma4_text", "fused", "shared"),
        ("qwen3_5", "shared", "fused"),
        ("qwen3_5", "fused", "shared"),
    ],
)
def test_a_saved_prefix_serves_the_next_run(
    tiny_model, either_path, tmp_path, family, before, after
):
    model = tiny_model(family)
    requests = long_requests(model)
    drain(start(model, attention=before, prefill_step=256, prefix_folder=str(tmp_path)), requests)
    engine = start(model, attention=after, prefix_folder=str(tmp_path))
    check_exact(requests[:1], drain(engine, requests[:1]))
    assert engine.usage.prompt_computed < 30


@pytest.mark.parametrize("kernels", ["01", "10"])
def test_a_prefix_passes_between_wide_and_narrow_kv(
    tiny_model, cpu_kernels, monkeypatch, tmp_path, kernels
):
    requests, found = long_requests(model := tiny_model(precision="bfloat16")), []
    for setting in kernels:
        monkeypatch.setenv("PIPELINE_CPU_KERNELS", setting)
        engine = start(model, attention="shared", prefill_step=256, prefix_folder=str(tmp_path))
        found.append(logprobs(drain(engine, requests)[:1])[0])
    assert found[0] == pytest.approx(found[1], abs=5e-3)
    assert engine.usage.prompt_computed < 30 * len(requests)


@pytest.mark.parametrize("fault", ["model", "kv", "dtype", "flipped", "cut", "header", "empty"])
def test_a_foreign_or_damaged_prefix_is_never_used(tiny_model, tmp_path, fault):
    model = tiny_model()
    drain(start(model, prefill_step=256, prefix_folder=str(tmp_path)), long_requests(model))
    (file,) = tmp_path.iterdir()
    data = bytearray(file.read_bytes())
    if fault == "flipped":
        data[len(data) // 2] ^= 1
    data = {"cut": data[:-99], "header": b"\xff" * 9 + data[9:], "empty": b""}.get(fault, data)
    file.write_bytes(data)
    others = {
        "model": tiny_model(config={"seed": 1}),
        "kv": replace(model, **QUANTIZED),
        "dtype": replace(model, dtype="float16"),
    }
    model = others.get(fault, model)
    engine = start(model, prefill_step=256, prefix_files=(str(file),))
    texts(drain(engine, long_requests(model)))
    assert engine.usage.prompt_computed > 300
    assert "is not used" in " ".join(engine.notices())
    assert file.read_bytes() == data


def test_saved_prefixes_stay_within_their_size(tiny_model, tmp_path):
    model = tiny_model()
    engine = start(
        model, prefill_step=256, prefix_folder=str(tmp_path), prefix_folder_bytes=800_000
    )
    drain(engine, [ask(model, i, f"{i}?", text(300, i // 2)) for i in range(8)])
    sizes = [file.stat().st_size for file in tmp_path.iterdir()]
    assert len(sizes) == 2 and sum(sizes) <= 800_000


def test_a_layers_slots_stay_within_what_metal_can_index(tiny_model, monkeypatch):
    model = tiny_model()
    engine, requests = start(model, attention="fused"), hard_requests(model)
    layout = engine.step_loops[model].layout
    monkeypatch.setattr("pipeline.engine.kv.fused._LAYER_BYTES", 2 * 256 * 2 * 32 * 4)
    check_exact(requests, drain(engine, requests))
    assert layout._slot_count == 2


@pytest.mark.parametrize(("family", "late"), [("llama", 0), ("llama", 20), ("qwen3_5", 0)])
def test_fused_decodes_without_unpacking_its_cache(tiny_model, monkeypatch, family, late):
    model = tiny_model(family, **QUANTIZED, quantized_kv_start=late)
    engine = start(model, attention="fused", prefill_step=256)
    engine.submit([ask(model, 0, text(60), logit_bias=((127, -100),))])
    engine.step()
    monkeypatch.setattr(mx, "dequantize", None)
    assert [answer.completion_tokens for _ in range(20) for answer in engine.step()] == [12]


def test_a_sliding_windows_memory_does_not_grow_with_the_answer(tiny_model):
    model = tiny_model("gpt_oss", config={"num_hidden_layers": 2, "layer_types": None})
    engine, used = start(model, attention="shared", speculate="off"), []
    full, window = engine.step_loops[model].layout._pools
    engine.submit([ask(model, 0, text(600), max_tokens=150, logit_bias=((127, -100),))])
    while engine.pending:
        used.append([pages.size - pages.free for pages in (full, window)])
        engine.step()
    assert np.max(used, axis=0).tolist() == [13, 2]


def test_pools_give_back_memory_that_another_needs(tiny_model, monkeypatch):
    model, real = tiny_model("gpt_oss"), engine_module.Assembly
    monkeypatch.setattr(engine_module, "Assembly", lambda *a: real(*a[:4], 800_000, *a[5:]))
    engine, long = start(model, attention="shared"), [ask(model, "long", text(720))]
    drain(engine, [ask(model, i, text(90, i)) for i in range(4)])
    window = engine.step_loops[model].layout._pools[1]
    before = window.size
    check_exact(long, drain(engine, long))
    assert window.size < before


def test_a_buffer_that_shrinks_frees_its_memory():
    keys, _ = buffers(AttentionSpec(8, 8, 64, 64, mx.float32))
    keys.resize(100, 64)
    before = mx.get_active_memory()
    keys.resize(1, 64)
    mx.synchronize()
    assert before - mx.get_active_memory() > 12_000_000


@pytest.mark.parametrize("attention", ["shared", "fused"])
@pytest.mark.parametrize("family", ["llama", "gemma4_text", "qwen3_5"])
def test_a_prefix_saved_by_the_first_release_still_loads(
    tiny_model, either_path, family, attention
):
    """Each file holds `text(20)`, and was written by that release's `pipeline cache`."""
    model = tiny_model(family, chat_template=False)
    file = Path(__file__).parent / "release-0.1.0" / f"{family}.safetensors"
    with patch("pipeline.engine.kv.saved.identity", lambda *_: '{"weights": "tiny"}'):
        engine = start(model, attention=attention, prefix_files=(str(file),))
    requests = [ask(model, 0, text(20) + "Why?")]
    (answer,), (fresh,) = drain(engine, requests), drain(start(model), requests)
    assert answer.text == fresh.text
    assert logprobs([answer]) == pytest.approx(logprobs([fresh]), abs=2e-3)
    assert engine.usage.prompt_computed == 4


def test_a_row_that_fits_alone_is_not_refused_for_where_its_pages_lie(tiny_model, monkeypatch):
    model, real, page = tiny_model("gpt_oss"), engine_module.Assembly, 2 * 2 * 32 * 4 * 64
    monkeypatch.setattr(
        engine_module, "Assembly", lambda *a: real(*a[:4], int(6.5 * page / 0.7), *a[5:])
    )
    engine, endless = start(model, attention="shared", speculate="off"), ((127, -100),)
    drain(engine, [ask(model, i, "x", max_tokens=1) for i in range(24)])
    first = {"max_tokens": 8, "options": {"priority": 1}, "logit_bias": endless}
    requests = [ask(model, i, text(3, i), **first) for i in range(2)]
    requests.append(ask(model, "long", "hi", max_tokens=230, logit_bias=endless))
    assert drain(engine, requests)[-1].completion_tokens == 230
