"""No everyday command destroys work."""

import json
import shutil

import pytest

import pipeline
from pipeline import RunError
from pipeline.feedback.errors import once_each
from tests import fakes

CALL = {"name": "result", "python": "tools:step"}


@pytest.fixture
def finished(project):
    project.input([f"row {n}" for n in range(8)])
    project.run(sampling={"temperature": 1})
    return project


def test_a_limit_leaves_a_larger_dataset_alone(finished):
    before = finished.rows()
    for flag in ("--limit=3", "--set=input.limit=3"):
        output = json.loads(finished.cli("run", flag, "--json").stdout)["output"]
        assert finished.rows() == before and finished.rows(output) == before[:3]
    assert "limited" in finished.cli("export", "--limit=2").stdout and finished.rows() == before


@pytest.mark.parametrize("command", ["run", "export"])
def test_a_smaller_dataset_does_not_replace_a_larger_one(finished, command):
    before = finished.rows()
    finished.input(["row 0"])
    assert "rows-1.jsonl" in finished.cli(command).stderr
    assert finished.rows("out/rows.kept/rows-1.jsonl") == before and len(finished.rows()) == 1


def test_prune_under_a_limit_deletes_only_what_those_rows_left_behind(finished):
    finished.run(system="New.")
    assert "uses 3 of 16" in finished.cli("prune", "--yes", "--limit=3").stdout
    assert finished.generated() == 0 and finished.generated(system=None) == 3


def test_prune_spares_what_lies_past_a_target(finished):
    assert "uses 0 of 8" in finished.cli("prune", "--yes", "--set=target=2").stdout


@pytest.mark.parametrize("typo", ["tools.py", "template"])
def test_prune_spares_what_a_typo_hides(project, typo):
    project.input([{"text": f"row {n}"} for n in range(4)])
    project.write("tools.py", sound := "def step(row):\n    return 1")
    steps = [CALL, {"prompt": "{{ text }}"}]
    project.run(steps=steps)
    if typo == "template":
        project.job(steps=[CALL, {"prompt": "{{ text.typo }}"}])
    else:
        project.write("tools.py", "def step(row):\n    return typo")
    said = project.cli("prune", "--yes").stdout
    assert "uses 0 of" in said and "--force" in said
    assert "uses 0 of" not in project.cli("prune", "--dry-run", "--force").stdout
    project.write("tools.py", sound)
    assert project.generated(steps=steps) == 0


def test_prune_cleans_up_after_the_rows_that_did_not_fail(project):
    project.input([{"text": "a"}, {"text": "b"}, {"other": 1}])
    for prompt in ("{{ text }}", "{{ text }}?"):
        project.run(prompt=prompt)
    assert "uses 2 of 4" in project.cli("prune", "--yes").stdout


def test_bad_rows_at_the_head_do_not_stop_a_job_that_is_within_its_rate(project, monkeypatch):
    monkeypatch.setattr("pipeline.runner.session.COMMIT_SECONDS", 0)
    project.input([{"id": n} | ({"text": "a"} if n >= 1200 else {}) for n in range(3000)])
    assert project.run(prompt="{{ text }} {{ id }}")["rows"]["kept"] == 1800
    with pytest.raises(RunError, match="of 3,000 rows failed"):
        project.run(prompt="{{ text }}? {{ id }}", run={"max_error_rate": 0.3})


def other_job(project, *arguments):
    keys, file = project.keys, project.file
    project.file = project.folder / "other.yaml"
    project.job(system="Other.", output="out/rows.parquet")
    result = project.cli(*arguments)
    project.keys, project.file = keys, file
    return result


@pytest.mark.parametrize("command", ["prune --yes --force", "run --fresh", "export", "preview"])
def test_another_job_with_the_same_stem_touches_nothing_of_this_one(finished, command):
    assert json.loads(other_job(finished, "status", "--json").stdout)["requests"]["generated"] == 0
    before = finished.status()
    assert other_job(finished, *command.split()).exit_code == 0
    assert finished.status() == before and finished.generated(target=9) == 0


def test_two_jobs_that_shared_a_released_folder_both_keep_their_answers(finished):
    finished.run(system="Other.", output="out/rows.parquet")
    finished.job(system=None, output="out/rows.jsonl")
    (finished.run_folder / "job.json").unlink()
    (finished.run_folder / "written.json").write_text('["rows.jsonl", "rows.parquet"]')
    assert "uses 8 of 16" in finished.cli("prune", "--yes").stdout
    assert json.loads(other_job(finished, "run", "--json").stdout)["requests"]["generated"] == 0
    assert finished.generated() == 0


def test_a_change_of_format_stays_in_its_folder_even_after_a_move(finished):
    for output in ("out/rows.parquet", "out/rows", "out/rows.jsonl"):
        assert finished.generated(output=output) == 0
    moved = shutil.copytree(finished.folder, finished.folder / "elsewhere")
    (moved / "job.yaml").write_text(json.dumps(finished.keys | {"output": "out/rows.parquet"}))
    assert pipeline.run(moved / "job.yaml")["requests"]["generated"] == 0
    assert [folder.name for folder in moved.glob("out/*.run")] == ["rows.run"]


def test_touching_the_input_does_not_end_the_run(project):
    path = project.folder / "in.jsonl"
    project.write("tools.py", f"import os\ndef step(row):\n    os.utime({str(path)!r}, (1, 1))")
    project.input(["a", "b"])
    assert project.run(steps=[CALL])["rows"]["kept"] == 2


def test_rejected_rows_are_written_after_ctrl_c(project):
    def step(row):
        raise KeyboardInterrupt

    project.input([{"n": n} for n in range(6)])
    keys = {"input": project.folder / "in.jsonl", "output": project.folder / "out/rows.jsonl"}
    with pytest.raises(KeyboardInterrupt):
        pipeline.run(pipeline.Job(steps=[{"keep": "n % 2"}, CALL | {"python": step}], **keys))
    assert len(project.rejected()) == 3


def test_many_notices_of_one_kind_silence_no_other(project, monkeypatch, caplog):
    progress = [f"Downloaded {size} GB so far." for size in range(200)]
    monkeypatch.setattr(fakes.FakeEngine, "notices", lambda _: [*progress, "A kernel failed."])
    project.input(["a"])
    project.run()
    assert caplog.text.count("A kernel failed.") == 1


def test_the_limit_on_warnings_is_announced():
    warn = once_each((told := []).append, most=2)
    for text in "aabcd":
        warn(text)
    assert told == ["a", "b", "Further warnings about rows are not shown."]
