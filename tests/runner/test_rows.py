"""Identity, order, targets and the error rate."""

import itertools
import random

import pytest

from pipeline import JobError, RunError
from tests.fakes import WORDS, FakeEngine


def test_bad_rows_fail_alone_with_their_place(project):
    project.write(
        "in.jsonl", '{"text": "a"}\n{"text": \n{"other": 1}\n{"text": null}\n{"text": "b"}\n'
    )
    summary = project.run(prompt="{{ text }}")
    assert summary["rows"] == {"kept": 2, "filtered": 0, "failed": 3, "pending": 0}
    assert [(each["file"], each["line"], each["step"]) for each in project.rejected()] == [
        ("in.jsonl", 2, "input"),
        ("in.jsonl", 3, "response"),
        ("in.jsonl", 4, "response"),
    ]


def test_ids_may_repeat_unless_they_are_keys(project):
    project.input([{"id": 7, "prompt": "a"}, {"id": 8, "prompt": "b"}, {"id": 7, "prompt": "c"}])
    project.run()
    assert [meta["id"] for meta in project.column("_meta")] == ["7", "8", "7#2"]
    with pytest.raises(JobError, match=r"in.jsonl:3: id '7' is already used at in.jsonl:1"):
        project.run(input={"path": "in.jsonl", "id": "id"})
    assert project.run(input={"path": "in.jsonl", "id": "prompt", "repeat": 2})["rows"]["kept"] == 6
    with pytest.raises(JobError, match="no row has this column"):
        project.run(input={"path": "in.jsonl", "id": "key"})


def test_one_jobs_output_is_anothers_input(project):
    project.input(["a"])
    project.run(output="first.jsonl")
    project.run(input="first.jsonl", output="out/rows.jsonl", name="b", prompt="{{ response }}")
    assert project.rows()[0]["_meta"]["input"] == project.rows("first.jsonl")[0]["_meta"]


@pytest.mark.parametrize("output", ["in.jsonl", "new.jsonl"])
def test_an_output_that_is_an_input_is_refused(project, output):
    project.input(["a"])
    with pytest.raises(JobError, match="read as input"):
        project.run(input="*.jsonl", output=output)
    assert project.rows("in.jsonl") == [{"prompt": "a"}]


def test_scattered_prefixes_are_sent_together_and_written_in_order(project):
    rng = random.Random(0)
    header, *documents = (" ".join(rng.choices(WORDS, k=100)) for _ in range(151))
    prompts = [f"{header} {documents[n % 150]} question {n}" for n in range(3000)]
    project.input(prompts)
    project.run()
    sent = [prompt.partition(" question")[0] for prompt in project.prompts()]
    assert len(list(itertools.groupby(sent))) == 150
    assert project.column("prompt") == prompts


def test_unrelated_rows_start_in_input_order_within_a_window(project, monkeypatch):
    pending, step = [], FakeEngine.step
    monkeypatch.setattr(FakeEngine, "step", lambda self: pending.append(self.pending) or step(self))
    monkeypatch.setattr("pipeline.workers.inline.InlineWorker.capacity", 1500)
    prompts = [f"{n * 7919 % 1000} and {n}" for n in range(4000)]
    project.input(prompts)
    project.run()
    assert project.prompts() == prompts and max(pending) <= 1500


def test_later_steps_go_first(project, submitted):
    project.input(["a"])
    project.run(steps=[{"name": "one"}, {"name": "two", "prompt": "{{ one }}"}])
    assert submitted[1][0].priority > submitted[0][0].priority


def test_a_target_takes_the_first_kept_rows_and_wastes_little(project, monkeypatch):
    monkeypatch.setenv("FAKE_STEP_SECONDS", "0.0001")
    steps = [{"prompt": "p", "choices": list("abc")}, {"keep": "response == 'a'"}]
    summary = project.run(
        input={"repeat": 900}, steps=steps, sampling={"temperature": 1}, target=99
    )
    rows, first = summary["rows"], project.rows()
    assert (summary["state"], rows["kept"], rows["pending"]) == ("complete", 99, 0)
    assert summary["requests"]["generated"] <= 1.15 * (rows["kept"] + rows["filtered"])
    project.run(target=None)
    assert project.rows()[:99] == first


def test_a_target_can_end_inside_a_row_or_run_out(project):
    project.input(["a", "b", "c"])
    assert project.generated(sampling={"temperature": 1, "n": 4}, target=6) == 8
    assert project.column("prompt") == list("aaaabb")
    assert project.run()["rows"]["kept"] == 6
    assert (
        "input ran out before the target of 50" in project.cli("run", "--set", "target=50").stderr
    )


def test_a_job_that_fails_wholesale_stops_early_with_its_cause(project, monkeypatch):
    monkeypatch.setattr("pipeline.runner.session.COMMIT_SECONDS", 0)
    project.input([f"{n} [[say nonsense]]" for n in range(3000)])
    with pytest.raises(RunError, match=r"(?s)max_error_rate.*at response: not one of the choices"):
        project.run(choices=["yes", "no"])
    assert 20 <= project.status()["rows"]["failed"] == len(project.rejected()) < 300
    assert project.run(run={"max_error_rate": 1})["rows"]["failed"] == 3000


def test_quick_failures_at_the_head_do_not_stop_a_sound_job(project, monkeypatch):
    monkeypatch.setattr("pipeline.runner.session.COMMIT_SECONDS", 0)
    project.input([{"x": 1}] * 60 + ["[[error]]"] * 60 + [f"{n}" for n in range(300)])
    assert project.run()["rows"]["kept"] == 300
    with pytest.raises(RunError, match="120 of 420"):
        project.run(run={"max_error_rate": 0.1})


def test_the_jobs_settings_reach_the_engine(project, monkeypatch):
    started, start = [], FakeEngine.__init__
    monkeypatch.setattr(FakeEngine, "__init__", lambda self, s: started.append(s) or start(self, s))
    project.input(["a"])
    project.run(choices=["x"], run={"prefix_cache": "1GB", "speculate": False})
    (settings,) = started
    assert (settings.prefix_folder_bytes, settings.speculate) == (2**30, "off")
    assert settings.prefix_folder.startswith(str(project.run_folder)) and settings.constraints
