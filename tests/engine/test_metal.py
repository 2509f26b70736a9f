"""The Mac's backend: whole jobs through its kernels, and the trial that stands before each."""

import sys

import mlx.core as mx
import pytest

from pipeline.engine import device
from pipeline.engine.backends.metal import trial
from pipeline.engine.model.specs import AttentionSpec, Quantization
from tests.engine.oracle import ask, check_exact, drain, hard_requests, start, text, texts

BOTH = ["Metal attention", "Metal write"]
SPEC = AttentionSpec(4, 2, 32, 32, mx.float32)

pytestmark = pytest.mark.usefixtures("mac")


@pytest.fixture
def passing(monkeypatch, metal):
    tried = []
    monkeypatch.setattr(trial, "verdict", lambda *given: tried.append(given) or trial.PASSED)
    return tried


@pytest.fixture
def small_trial(monkeypatch, metal):
    for name, size in ("ROWS", 2), ("PREFIX", 70), ("OWN", 5):
        monkeypatch.setattr(trial, name, size)


def run(model, **settings):
    """The kernels that a correct small job used, and what the user was told."""
    pool, requests = (
        start(model, attention="shared", **settings),
        [ask(model, 0, "a", max_tokens=2)],
    )
    check_exact(requests, drain(pool, requests))
    return pool.generators[model].runner.backend.kernel_names(), " ".join(pool.notices())


@pytest.mark.parametrize("family", ["llama", "gemma4_text", "gpt_oss", "qwen3_5"])
def test_a_job_through_the_kernels_matches_mlx_lm(tiny_model, passing, family):
    model = tiny_model(family, config={"head_dim": 64})
    pool, requests = (
        start(model, attention="shared", prefill_step=48, speculate="ngram"),
        hard_requests(model),
    )
    check_exact(requests, drain(pool, requests))
    assert pool.generators[model].runner.backend.kernel_names() == BOTH
    assert pool.usage.drafted


def test_quantized_pages_and_saved_prefixes_go_through_the_kernels(
    tiny_model, passing, monkeypatch, tmp_path
):
    model = tiny_model(kv_bits=8, kv_group_size=32)
    requests = [ask(model, i, f"{i}?", text(280), max_tokens=6) for i in range(2)]
    settings = {"attention": "shared", "prefill_step": 256, "prefix_folder": str(tmp_path / "kv")}
    first = texts(drain(start(model, **settings), requests))
    assert texts(drain(again := start(model, **settings), requests)) == first
    assert again.usage.prompt_computed < 60
    monkeypatch.setenv("PIPELINE_METAL_KERNELS", "0")
    assert texts(drain(start(model, attention="shared"), requests)) == first


def test_a_kernel_is_tried_once_and_one_variable_turns_all_off(tiny_model, passing, monkeypatch):
    assert run(tiny_model()) == run(tiny_model()) == (BOTH, "")
    assert [name for name, _ in passing] == ["attention", "write"]
    monkeypatch.setenv("PIPELINE_METAL_KERNELS", "0")
    assert run(tiny_model()) == ([], "")


def test_a_slower_kernel_is_left_out_without_a_word(tiny_model, metal, monkeypatch):
    verdicts = {"attention": trial.PASSED, "write": trial.SLOWER}
    monkeypatch.setattr(trial, "verdict", lambda name, _: verdicts[name])
    assert run(tiny_model()) == (BOTH[:1], "")


@pytest.mark.parametrize(
    ("program", "told"),
    [
        ("import os; os.abort()", "crashed (exit status -6)"),
        ("import time; time.sleep(60)", "hung"),
    ],
)
def test_a_kernel_that_kills_its_process_is_named_once(tiny_model, monkeypatch, program, told):
    monkeypatch.setattr(trial, "_COMMAND", [sys.executable, "-c", program])
    monkeypatch.setattr(trial, "_TIMEOUT", 60 if "abort" in program else 0.2)
    used, notices = run(tiny_model("gpt_oss"))
    assert not used and notices.count(f"The Metal attention kernel {told}") == 1
    monkeypatch.setattr(trial, "verdict", None)
    assert run(tiny_model("gpt_oss")) == ([], "")


def test_a_gpu_fault_retires_the_kernels(tiny_model, passing):
    assert run(tiny_model())[0] == BOTH
    used, notices = run(tiny_model(), gpu_fault=True)
    assert not used and "GPU faulted" in notices
    assert run(tiny_model()) == ([], "")


def test_the_trial_runs_in_a_process_of_its_own():
    verdict = trial.verdict(
        "attention", AttentionSpec(2, 1, 32, 32, mx.bfloat16, 50, 0, Quantization(32, 4))
    )
    assert verdict in (trial.PASSED, trial.SLOWER) if device.on_metal() else "No Metal" in verdict


@pytest.mark.parametrize("kernel", ["attention", "write"])
@pytest.mark.parametrize(("seconds", "verdict"), [(1, trial.PASSED), (3, trial.SLOWER)])
def test_a_right_kernel_passes_only_if_it_wins(small_trial, monkeypatch, kernel, seconds, verdict):
    ours = trial.KERNELS[kernel]
    monkeypatch.setattr(trial._Scene, "seconds", lambda s: seconds if type(s._pages) is ours else 2)
    assert trial.run(kernel, SPEC) == verdict


def test_the_race_takes_real_times(small_trial):
    assert trial.run("attention", SPEC) in (trial.PASSED, trial.SLOWER)


@pytest.mark.parametrize(
    ("file", "right", "wrong", "told"),
    [
        ("attend", "distance <= 0", "distance <= 1", "wrong results"),
        ("merge", "SINKS ? 1.0f : 0.0f", "0.0f", "wrong results"),
        ("write", "if (d < VALUE)", "if (d < VALUE - 1)", "wrong results"),
        ("merge", "float sum", "float float sum", "failed"),
    ],
)
def test_a_wrong_kernel_fails_its_trial(small_trial, plant, file, right, wrong, told):
    plant(file, right, wrong)
    assert told in trial.run("write" if file == "write" else "attention", SPEC)
