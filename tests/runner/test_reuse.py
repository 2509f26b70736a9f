"""What an edit regenerates, shown by counting requests."""

import shutil
import time
from datetime import datetime

import pytest

from pipeline import JobError
from tests import fakes

ASK = {"name": "ask", "prompt": "{{ prompt }}?"}
JUDGE = {"name": "judge", "prompt": "Judge {{ ask }}", "choices": ["good", "bad"]}


@pytest.fixture
def finished(project):
    project.input([f"row {n}" for n in range(6)])
    assert project.generated(steps=[ASK, JUDGE], sampling={"temperature": 1}) == 12
    return project


def test_a_finished_job_loads_no_model(finished):
    assert finished.run()["requests"] == {"generated": 0, "reused": 12}
    assert len(fakes.read_log(finished.log, "load")) == 1


@pytest.mark.parametrize(
    ("edit", "generated"),
    [
        ({"steps": [ASK, JUDGE | {"prompt": "Rate {{ ask }}"}]}, 6),
        ({"steps": [ASK | {"system": "Be brief."}, JUDGE]}, 12),
        ({"steps": [ASK, JUDGE, {"keep": "judge == 'good'"}]}, 0),
        ({"steps": [{"set": "1", "name": "one"}, ASK, JUDGE | {"name": "v", "retries": 9}]}, 0),
        ({"output": "out/rows.parquet"}, 0),
        ({"run": {"batch_size": 2, "attention": "fused", "speculate": False}}, 0),
        ({"sampling": {"temperature": 1.0, "top_p": 1, "seed": 0}}, 0),
        ({"sampling": {"temperature": 1, "seed": 1}}, 12),
        ({"sampling": {"temperature": 1, "n": 3}}, 24),
        ({"input": {"path": "in.jsonl", "repeat": 2}}, 12),
        ({"model": {"name": "./model", "kv_bits": 8}}, 12),
        ({"fresh": True}, 12),
    ],
)
def test_an_edit_generates_only_what_it_touches(finished, edit, generated):
    assert finished.generated(**edit) == generated


def test_the_output_mirrors_the_input(finished):
    before = finished.column("ask")
    finished.input(["new", "row 5", "row 0"])
    summary = finished.run()
    assert (summary["requests"]["generated"], summary["departed"]) == (2, 4)
    assert finished.column("ask")[1:] == [before[5], before[0]]


def test_a_model_is_its_weights_and_not_its_place(finished):
    shutil.copytree(finished.folder / "model", finished.folder / "copy")
    assert finished.generated(model="./copy") == 0
    fakes.fake_model(finished.folder / "copy", weights="retrained")
    assert finished.generated() == 12


def test_a_model_and_its_adapter_each_keep_their_own_answers(finished):
    finished.write("tuned/adapter_config.json", "{}")
    finished.write("tuned/adapters.safetensors", "trained")
    assert finished.generated(model={"name": "./model", "adapter_path": "tuned"}) == 12
    assert finished.generated(model="./model") == 0
    finished.job(model={"name": "./model", "adapter_path": "tuned"})
    tuned = finished.cli("export").exit_code, finished.column("ask")
    finished.run()
    assert tuned == (0, finished.column("ask"))


def test_a_hub_model_stays_at_its_first_revision(project, monkeypatch):
    from dataclasses import replace

    commits = iter(["first", "second"])
    monkeypatch.setattr("pipeline.system.hub.folder", lambda model: None)
    monkeypatch.setattr("pipeline.system.hub.pin", lambda m: replace(m, fingerprint=next(commits)))
    project.input(["a"])
    project.run(model="org/name")
    project.input(["a", "b"])
    assert project.generated() == 1


def test_files_that_a_job_names_are_part_of_it(project):
    project.input(["a"])
    for kind in ("integer", "boolean"):
        project.write("schema.json", f'{{"type": "{kind}"}}')
        assert project.generated(schema="schema.json") == 1
    for word in ("one", "three"):
        project.input([{"word": word}], "table.jsonl")
        assert project.generated(tables={"t": "table.jsonl"}, prompt="{{ t[0].word }}") == 1


def test_fresh_discards_nothing_if_the_job_is_wrong(finished):
    with pytest.raises(JobError):
        finished.run(fresh=True, steps=[ASK | {"prompt": "{{ typo }}"}])
    assert finished.generated(steps=[ASK, JUDGE]) == 0


def test_prune_says_how_many_and_keeps_what_is_used(finished):
    finished.run(steps=[ASK, JUDGE | {"prompt": "Rate {{ ask }}"}])
    assert "uses 6 of 18 stored" in finished.cli("prune", input="n\n").stdout
    assert "uses 6 of 18 stored" in finished.cli("prune", "--yes").stdout
    assert "uses 0 of 12 stored" in finished.cli("prune").stdout
    assert finished.generated() == 0
    assert finished.generated(steps=[ASK, JUDGE]) == 6


def test_prune_sees_past_a_new_row_that_holds_up_dedup(finished):
    finished.run(steps=[ASK, {"dedup": "{{ ask }}"}, JUDGE])
    finished.input(["new", *(f"row {n}" for n in range(6))])
    assert "uses 0 of 12 stored" in finished.cli("prune", "--yes").stdout


def test_requests_keep_the_date_of_the_first_run_outside_their_keys(
    project, submitted, monkeypatch
):
    def run_on(day, *flags):
        monkeypatch.setattr(time, "time", lambda: datetime(2025, 3, day, 12).timestamp())
        assert project.cli("run", *flags).exit_code == 0
        return [(request.date[:10], request.seed) for request in submitted[-1]]

    project.input(["first", "second"])
    project.job()
    (first,), (second,) = run_on(1, "--limit", "1"), run_on(2)
    assert first[0] == second[0] == "2025-03-01"
    assert run_on(3, "--fresh") == [("2025-03-03", first[1]), ("2025-03-03", second[1])]
    project.input(["first", "second", "third"])
    assert run_on(4, "--undo-fresh")[0][0] == "2025-03-01"
