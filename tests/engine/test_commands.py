"""`pipeline cache`, `bench` and `check`, on tiny models."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import replace

import pytest
from click.testing import CliRunner
from mlx_lm import generate as mlx_lm_generate
from mlx_lm import sample_utils
from mlx_lm.generate import main as mlx_lm_main
from mlx_lm.models.cache import load_prompt_cache

from pipeline.cli import main
from pipeline.commands import bench
from pipeline.engine.baseline import MlxLm
from pipeline.records import EngineSettings
from pipeline.system import machine
from tests.engine.oracle import ask, drain, start, stock, text, texts

DOCUMENT = text(100).strip()


def cache(model, path, *flags):
    arguments = ["cache", "--model", model.name, "--prompt", "-", "--prompt-cache-file", str(path)]
    result = CliRunner().invoke(main, [*arguments, *flags], input=DOCUMENT)
    assert result.exit_code == 0, result.output
    assert "Peak memory" in result.output
    return path.with_suffix(".safetensors")


def continued(file, monkeypatch, capsys, *flags):
    arguments = ["--prompt-cache-file", str(file), "--prompt", "Why?", "-m", "12", "--verbose", "F"]
    monkeypatch.setattr("sys.argv", ["generate", *arguments, *flags])
    mlx_lm_main()
    return capsys.readouterr().out.removesuffix("\n")


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3_5"])
def test_mlx_lm_and_a_job_both_continue_from_the_file(
    tiny_model, tmp_path, monkeypatch, capsys, family
):
    model = tiny_model(family)
    file, request = cache(model, tmp_path / "doc"), ask(model, 0, DOCUMENT + "Why?")
    network, tokenizer = stock(model.name)
    prompt = tokenizer.apply_chat_template(request.messages, add_generation_prompt=True)
    expected = mlx_lm_generate(network, tokenizer, prompt, max_tokens=12)
    assert continued(file, monkeypatch, capsys) == expected
    engine = start(model, prefix_files=(str(file),))
    assert texts(drain(engine, [request])) == [expected]
    assert engine.usage.prompt_computed <= len("Why?_\n_assistant\n")


@pytest.mark.parametrize(
    "options",
    [
        {"kv_bits": 8, "kv_group_size": 32},
        {"kv_bits": 8, "kv_group_size": 32, "quantized_kv_start": 9},
        {"max_kv_size": 30},
    ],
)
def test_kv_flags_reach_the_file(tiny_model, tmp_path, monkeypatch, capsys, options):
    model = replace(tiny_model(chat_template=False), **options)
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    file = cache(model, tmp_path / "doc.safetensors", "--ignore-chat-template", *flags)
    request, engine = ask(model, 0, DOCUMENT + "Why?"), start(model, prefix_files=(str(file),))
    (expected,) = texts(drain(start(model), [request]))
    assert texts(drain(engine, [request])) == [expected]
    assert (engine.usage.prompt_computed == 4) is ("quantized_kv_start" not in options)
    theirs = continued(file, monkeypatch, capsys, "--ignore-chat-template", "--kv-group-size=32")
    assert len(theirs) > 0
    (layer, *_) = load_prompt_cache(str(file))
    assert getattr(layer, "max_size", None) == options.get("max_kv_size")
    assert getattr(layer, "bits", None) == (None if len(options) == 3 else options.get("kv_bits"))
    if "kv_bits" in options:  # mlx-lm rounds its own way from here on, and rotates its own way
        assert theirs[:1] == expected[:1]


def test_check_names_the_step_or_the_row_whose_constraint_does_not_compile(tiny_model, project):
    broken = {"type": "array", "items": {"$ref": "#"}, "minItems": 1}
    project.input([{"prompt": "a", "own": {"type": "null"}}, {"prompt": "b", "own": broken}])
    project.job(model=tiny_model().name, steps=[{"schema": "own"}])
    assert "in.jsonl:2, at response: the schema cannot be compiled" in project.cli("check").stdout
    project.job(steps=[{}, {"name": "b", "schema": broken}])
    assert re.search(r"job.yaml:\d+: steps.1.schema: .*compiled", project.cli("check").stderr)


def test_check_names_an_unenforced_keyword_once(tiny_model, project):
    tags = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}
    project.input([{"prompt": "a", "own": tags | {"maxItems": most}} for most in (2, 3)])
    steps = [{"name": "a", "schema": "own"}, {"name": "b", "schema": tags}]
    project.job(model=tiny_model().name, steps=steps)
    said = project.cli("check").output
    assert said.count("uniqueItems") == 2
    assert "the schema of a row: uniqueItems" in said and "steps.1.schema: uniqueItems" in said


def test_bench_agrees_with_mlx_lm_and_writes_nothing(tiny_model, tmp_path, monkeypatch):
    threads = lambda count, context: ThreadPoolExecutor(count)  # noqa: E731  (saves four imports)
    monkeypatch.setattr("pipeline.commands.bench.ProcessPoolExecutor", threads)
    job = {
        "model": tiny_model().name,
        "input": {"grid": {"topic": ["a", "bb", "ccc"]}},
        "sampling": {"max_tokens": 20},
        "steps": [
            {"name": "talk", "turns": ["{{ topic }}", "More"], "sampling": {"max_tokens": 5}},
            {"name": "code", "prompt": "{{ topic }}", "regex": "[0-9] of these [a-z]"},
        ],
        "output": "out/a.jsonl",
        "run": {"attention": "shared", "prefill_step": 64},
    }
    (tmp_path / "job.yaml").write_text(json.dumps(job))
    result = CliRunner().invoke(main, ["bench", str(tmp_path / "job.yaml"), "--json"])
    assert result.exit_code == 0, result.output
    results = json.loads(result.stdout)["results"]
    assert [(r["rows"], r["texts"], r["texts_agreeing"]) for r in results] == [(3, 9, 9)] * 4
    assert [bool(r["accepted_lengths"]) for r in results] == [False, False, False, True]
    assert [path.name for path in tmp_path.iterdir()] == ["job.yaml"]
    assert results[1]["batch_sizes_tried"][:2] == [16, 8]

    block = CliRunner().invoke(main, ["bench", str(tmp_path / "job.yaml"), "--speculation"]).stdout
    assert block.startswith("```\n") and block.endswith("```\n")
    assert machine.description() in block
    assert re.search("Layout:  shared\n  Kernels: (only those of MLX|Metal)", block)


@pytest.mark.parametrize(
    ("fastest", "tried"), [(32, [32, 16]), (8, [32, 16, 8, 4]), (4, [32, 16, 8, 4])]
)
def test_bench_finds_mlx_lms_best_batch_size_below_one_that_crashes(monkeypatch, fastest, tried):
    def measure(load, rows, name, size):
        if size > 32:
            raise BrokenProcessPool
        return {"tokens_per_second": 100 - abs(size - fastest)}, {}

    monkeypatch.setattr(bench, "_in_own_process", measure)
    (result,) = bench.compare(None, 100, [bench.BATCHED])
    assert (result["batch_size"], result["batch_sizes_tried"]) == (fastest, tried)


def test_mlx_lm_samples_its_whole_batch_in_one_call(tiny_model, monkeypatch):
    model, sorted_rows, top_p = tiny_model(), [], sample_utils.apply_top_p
    monkeypatch.setattr(
        sample_utils, "apply_top_p", lambda x, p: sorted_rows.append(len(x)) or top_p(x, p)
    )
    engine = MlxLm(EngineSettings((model,)), batched=True)
    options = {"temperature": 1, "top_p": 0.9, "logit_bias": ((127, -100),)}
    drain(engine, [ask(model, i, "x", seed=i, **options) for i in range(6)])
    assert set(sorted_rows) == {6}
