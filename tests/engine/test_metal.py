"""The Mac's device: whole jobs through its kernels, and the trial that stands before each."""

import sys
from dataclasses import replace
from itertools import cycle

import mlx.core as mx
import pytest
from tenacity import stop_after_attempt

from pipeline.engine import hardware
from pipeline.engine.devices.metal import delta, kernels, products, scenes, trial
from pipeline.engine.devices.metal.device import MetalDevice
from pipeline.engine.kv import attention, pages
from pipeline.engine.model.specs import AttentionSpec, Quantization
from tests.engine.oracle import ask, check_exact, drain, hard_requests, start, text, texts
from tests.engine.test_pages import counted
from tests.gpu_errors import LASTING, PASSING, VICTIM

OF_MLX = ["joined prompts"]  # at a head size that MLX has no fused kernel for
OPTIONS = [*OF_MLX, "attention", "write", "few commits", "prefix products"]
SPEC = AttentionSpec(4, 2, 32, 32, mx.float32)

pytestmark = pytest.mark.usefixtures("mac", "gpu")


@pytest.fixture
def passing(monkeypatch, metal):
    tried = []
    monkeypatch.setattr(trial, "verdict", lambda *given: tried.append(given) or trial.PASSED)
    return tried


@pytest.fixture
def small_trial(monkeypatch, metal):
    sizes = {"ROWS": 2, "PREFIX": 650, "OWN": 5, "PROMPT": 50, "LARGE_POOL": 0, "_LAYERS": 1}
    for name, size in sizes.items():
        monkeypatch.setattr(scenes, name, size)
    monkeypatch.setattr(products, "LEAST_TOKENS", 2)


@pytest.fixture
def float32_attention(monkeypatch):
    """As on Metal. A CPU's fused attention rounds its scores to the inputs' dtype."""

    def fused(*arrays, **options):
        return real(*(x.astype(mx.float32) for x in arrays), **options).astype(arrays[0].dtype)

    real = mx.fast.scaled_dot_product_attention
    if not hardware.on_metal():
        monkeypatch.setattr(mx.fast, "scaled_dot_product_attention", fused)


def names(device):
    return [name.removeprefix("Metal ") for name in device.kernel_names()]


def run(model, **settings):
    """The kernels that a correct small job used, and what the user was told."""
    engine, requests = (
        start(model, attention="shared", **settings),
        [ask(model, 0, "a", max_tokens=2)],
    )
    check_exact(requests, drain(engine, requests))
    return names(engine.step_loops[model].device), " ".join(engine.notices())


@pytest.mark.parametrize("family", ["llama", "gemma4_text", "gpt_oss", "qwen3_5"])
def test_a_job_through_the_kernels_matches_mlx_lm(tiny_model, passing, family):
    model = tiny_model(family, config={"head_dim": 64})
    engine, requests = (
        start(model, attention="shared", prefill_step=48, speculate="ngram"),
        hard_requests(model),
    )
    check_exact(requests, drain(engine, requests))
    used = {"flash", *OPTIONS, *[delta.OPTION] * (family == "qwen3_5")}
    assert set(names(engine.step_loops[model].device)) == used
    assert engine.usage.drafted


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_so_does_one_whose_rows_share_a_long_prefix(tiny_model, passing, monkeypatch, family):
    model = tiny_model(family)
    engine = start(model, batch_size=20, prefill_step=128, speculate="off")
    paths = [(products, "attend"), (pages, "masked_attention")]
    paths += [(delta, "chunked")] * (family == "qwen3_5")
    calls = [counted(monkeypatch, *path) for path in paths]
    requests = [ask(model, i, text(25 + i, i), text(530), max_tokens=9) for i in range(18)]
    answers = drain(engine, requests)
    assert all(calls)
    check_exact(requests[::6], answers[::6])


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


def test_an_option_is_tried_once_and_one_variable_turns_our_kernels_off(
    tiny_model, passing, monkeypatch
):
    assert run(tiny_model()) == run(tiny_model()) == (OPTIONS, "")
    assert [option for option, *_ in passing] == OPTIONS
    monkeypatch.setenv("PIPELINE_METAL_KERNELS", "0")
    assert run(tiny_model()) == (OF_MLX, "")


def test_a_slower_option_is_left_out_without_a_word(tiny_model, metal, monkeypatch):
    monkeypatch.setattr(
        trial, "verdict", lambda name, *_: [trial.PASSED, trial.SLOWER][name == "write"]
    )
    assert run(tiny_model()) == ([*OF_MLX, "attention", "prefix products"], "")


def test_a_wrong_result_is_named_once_and_remembered(tiny_model, metal, monkeypatch):
    monkeypatch.setattr(trial, "verdict", lambda *_: "gave wrong results")
    used, notices = run(tiny_model())
    assert not used and notices.count("Metal attention gave wrong results") == 1
    monkeypatch.setattr(trial, "verdict", None)
    assert run(tiny_model()) == ([], "")


@pytest.fixture
def trials_run(monkeypatch, tmp_path):
    """Gives the trial's process a program, which sees how many `earlier` ones there have been."""
    monkeypatch.setattr(trial.verdict.retry, "sleep", lambda _: None)

    def use(program):
        log = str(tmp_path / "trials")
        count = (
            f"import os, sys; f = open({log!r}, 'a'); earlier = f.tell(); f.write('.'); f.close()"
        )
        monkeypatch.setattr(trial, "_COMMAND", [sys.executable, "-Sc", f"{count}\n{program}"])

    return use


def options_of_a_new_engine():
    notices = []
    device = MetalDevice(0, notices.append, gpu_fault=False)
    device.make_pages(SPEC, 0)
    return names(device), " ".join(notices)


@pytest.mark.parametrize("ending", ["sys.exit(1)", "os.kill(os.getpid(), 9)"])
@pytest.mark.parametrize("message", PASSING + LASTING)
def test_a_bad_moment_in_a_trial_costs_no_kernel(trials_run, message, ending):
    failure = f"print({message!r}, file=sys.stderr); {ending}"
    trials_run(f"if earlier in (1, 2): {failure}\nprint('passed')")
    assert options_of_a_new_engine() == (OPTIONS, "")


@pytest.mark.parametrize(
    ("program", "told"),
    [
        ("os.kill(os.getpid(), 9)", "failed (exit status -9)"),
        (f"sys.exit({VICTIM!r})", f"failed ({VICTIM[:40]}"),
        (
            "import faulthandler as f, time; f.dump_traceback_later(0.01, exit=1); time.sleep(9)",
            "hung",
        ),
    ],
)
def test_a_trial_that_never_ends_is_named_and_tried_in_the_next_run(trials_run, program, told):
    trials_run(program)
    used, notices = options_of_a_new_engine()
    assert not used and notices.count(f"The trial of Metal attention {told}") == 1
    trials_run("print('passed')")
    assert options_of_a_new_engine() == (OPTIONS, "")


def test_a_gpu_fault_sets_the_kernels_aside_for_that_run_only(tiny_model, passing):
    assert run(tiny_model(), gpu_fault=True) == (OF_MLX, "")
    assert run(tiny_model()) == (OPTIONS, "")


def test_the_trial_runs_in_a_process_of_its_own():
    spec = AttentionSpec(2, 1, 32, 32, mx.bfloat16, 50, 0, Quantization(32, 4))
    once = trial.verdict.retry_with(stop=stop_after_attempt(1))
    if hardware.on_metal():
        assert once("attention", spec, []) in (trial.PASSED, trial.SLOWER)
    else:
        with pytest.raises(trial.Undecided, match="No Metal"):
            once("attention", spec, [])


@pytest.mark.parametrize(("seconds", "verdict"), [(1, trial.PASSED), (3, trial.SLOWER)])
def test_a_right_option_passes_only_if_it_wins(small_trial, monkeypatch, seconds, verdict):
    times = cycle([2, seconds])
    monkeypatch.setattr(trial, "_seconds", lambda _: next(times))
    assert trial.run("attention", SPEC, []) == verdict


@pytest.mark.parametrize("option", ["flash", *OPTIONS])
def test_each_option_is_right_in_bfloat16_and_is_what_its_race_times(
    small_trial, float32_attention, monkeypatch, option
):
    module, name = {
        "flash": (attention, "_fused"),
        "joined prompts": (pages, "masked_attention"),
        "attention": (kernels.Attention, "attend"),
        "write": (kernels, "Writer"),
        "few commits": (kernels, "beginning"),
        "prefix products": (products, "attend"),
    }[option]
    calls = counted(monkeypatch, module, name)
    spec = AttentionSpec(2, 1, 64, 64, mx.bfloat16)
    others = {"write": ["attention"], "few commits": ["attention", "write"]}.get(option, [])
    others += ["attention"] * (option == "prefix products")
    assert trial.run(option, spec, others) in (trial.PASSED, trial.SLOWER)
    for options, used in (others, False), ([option, *others], True):
        calls.clear()
        scenes.PagesScene(options, spec).work(option)()
        assert bool(calls) == used


@pytest.mark.parametrize(
    ("file", "right", "wrong"),
    [
        ("attend", "distance <= 0", "distance <= 1"),
        ("merge", "SINKS ? 1.0f : 0.0f", "0.0f"),
        ("merge", "sum / total", "1.01f * sum / total"),
        ("attend", "scale * float", "1.01f * scale * float"),
        ("write", "if (d < VALUE)", "if (d < VALUE - 1)"),
    ],
)
def test_a_wrong_kernel_fails_its_trial(small_trial, plant, file, right, wrong):
    plant(file, right, wrong)
    assert "wrong results" in trial.run("write", replace(SPEC, dtype=mx.bfloat16), ["attention"])


def test_a_fused_prompt_that_ignores_sinks_under_a_window_fails_its_trial(small_trial, monkeypatch):
    def fused(*arrays, window_size, sinks, **options):
        sinks = None if window_size > 0 else sinks
        return real(*arrays, window_size=window_size, sinks=sinks, **options)

    real = mx.fast.scaled_dot_product_attention
    monkeypatch.setattr(mx.fast, "scaled_dot_product_attention", fused)
    assert "wrong results" in trial.run("flash", AttentionSpec(2, 1, 64, 64, mx.float32), [])


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16])
@pytest.mark.parametrize("factor", [1.0, 1.01])
def test_a_chunked_recurrence_passes_unless_it_is_one_percent_off(
    small_trial, monkeypatch, dtype, factor
):
    real = mx.fast.gated_delta_update
    monkeypatch.setattr(mx.fast, "gated_delta_update", lambda *x: [y * factor for y in real(*x)])
    verdict = trial.run(delta.OPTION, delta.DeltaSpec((2, 32), (4, 32), dtype), [])
    assert ("wrong results" in verdict) == (factor > 1)
