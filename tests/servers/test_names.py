"""The answers of two models are never stored or used as one's."""

import pytest

import pipeline
from pipeline import JobError, RunError
from tests.servers.mock import completion, named


def load(server, model):
    server.reply = lambda body: named(model, completion(model))


@pytest.fixture
def swapped(project, server):
    """One row is answered, and the server has another model for the next."""
    load(server, "small.gguf")
    project.run()
    load(server, "large.gguf")
    project.input(["a", "b"])


def test_one_name_at_two_addresses_is_refused(project, server, other_server):
    urls = [f"--vary=model.url={each.model['url']}" for each in (server, other_server)]
    compared = project.cli("compare", *urls)
    assert compared.exit_code == 2 and "both have a model named teacher" in compared.stderr
    with pytest.raises(JobError, match="both have a model named teacher"):
        project.run(steps=[{"name": "x"}, {"name": "y", "model": other_server.model}])
    assert project.cli("check").exit_code == 2
    assert not server.bodies and not other_server.bodies


@pytest.mark.parametrize("keys", [{}, {"name": "renamed", "sampling": {"max_tokens": 4000}}])
def test_another_models_answer_stops_the_run_and_is_not_stored(project, server, swapped, keys):
    with pytest.raises(RunError, match=r"now answers with large\.gguf.*--redo "):
        project.run(**keys)
    load(server, "small.gguf")
    project.run()
    assert project.column(keys.get("name", "response")) == ["small.gguf"] * 2


@pytest.mark.parametrize("flags", [["--fresh"], ["--redo", "response"]])
def test_asking_anew_moves_the_job_to_the_new_model(project, swapped, flags):
    assert project.cli("run", *flags).exit_code == 0
    project.input(["a", "b", "c"])
    project.run()
    assert project.column("response") == ["large.gguf"] * 3


def test_a_new_prompt_may_have_a_new_model(project, swapped):
    project.run(prompt="{{ prompt }}?")
    assert project.column("response") == ["large.gguf"] * 2


def test_a_job_may_allow_its_model_to_vary(project, server, swapped):
    project.run(model=server.model | {"may_vary": True})
    assert project.column("response") == ["small.gguf", "large.gguf"]


def test_a_call_from_python_is_held_to_its_model_too(project, server, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    load(server, "small.gguf")
    both = [{"prompt": "a"}, {"prompt": "b"}]
    pipeline.generate(both[:1], model=server.model)
    load(server, "large.gguf")
    with pytest.raises(RunError, match="now answers with"):
        pipeline.generate(both, model=server.model)
    rows = pipeline.generate(both, model=server.model, fresh=True)
    assert [row["response"] for row in rows] == ["large.gguf"] * 2


@pytest.mark.parametrize(
    ("name", "replies", "exit_code"),
    [
        ("gpt", ["gpt-2024-08-06", "gpt", "gpt-2024-08-06"], 0),
        ("gpt", ["gpt", "gpt-2024-08-06", "gpt-2024-11-20"], 1),
        ("gpt", ["gpt", "gpt-mini"], 1),
        ("m", ["/models/Qwen.gguf", "qwen.gguf", "qwen:latest"], 0),
        ("m", ["run-1/final", "run-2/final"], 1),
        ("openrouter/auto", ["one", "another"], 0),
    ],
)
def test_which_names_are_one_model(project, server, name, replies, exit_code):
    project.input([str(number) for number in range(len(replies))])
    server.script(*(named(model, completion("Text")) for model in replies))
    project.job(model=server.model | {"name": name, "concurrency": 1})
    assert project.cli("run").exit_code == exit_code
