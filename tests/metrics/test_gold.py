"""Which rows count, and as what. Each row's `say` is what the fake model answers."""

import json
import sqlite3
import subprocess
import sys
from contextlib import closing

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import pipeline
from pipeline.runner import run
from pipeline.runner.walk import Walk
from tests.conftest import ROOT

LABEL = {"name": "label", "prompt": "{{ _meta.id }} [[say {{ say }}]]", "gold": "want"}
SAMPLED = {"sampling": {"n": 3, "temperature": 1}}
FIRST = {"name": "first", "prompt": "{{ cue | default('') }} hello"}
ERROR = {"cue": "[[error]]"}


def rows(*pairs):
    return [{"want": want, "say": say, **dict(*rest)} for want, say, *rest in pairs]


def counted(summary, step="label"):
    """The rows that were right, and all that counted."""
    metrics = summary["metrics"][step]
    return round(metrics["accuracy"] * metrics["rows"]), metrics["rows"]


def test_a_job_of_one_step_is_measured_everywhere(project):
    project.input(rows(("Cat", " cat"), ("dog", "cat"), ("dog", "DOG"), ("dog", "dog")))
    project.job(**LABEL)
    result = project.cli("run", "--json")
    metrics = json.loads(result.stdout)["metrics"]["label"]
    assert (metrics["rows"], metrics["accuracy"], metrics["majority"]) == (4, 0.75, 0.75)
    assert metrics["confusion"] == {"Cat": {"Cat": 1}, "dog": {"dog": 2, "Cat": 1}}
    assert project.status()["metrics"]["label"] == metrics
    for text in (result.stderr, project.cli("status").stdout):
        assert "label, against its gold: 75.0% of 4 rows right" in text
        assert "Wrong at in.jsonl:2: cat, not dog" in text
    assert "marks" not in json.dumps(project.rows())


def test_rows_without_a_gold_are_not_counted(project):
    given = rows((None, "a"), ("", "a"), (" ", "a"), ([], "a"), (0, "0"), (False, "true"))
    project.input([*given, {"say": "a"}])
    assert counted(project.run(steps=[LABEL])) == (1, 2)


def test_an_invented_field_is_wrong_unless_the_null_may_be_padding(project):
    got = {"name": "Tern", "fee": 40}
    given = [{"want": got | {"fee": fee}, "got": got} for fee in (None, 40)]
    step = {"name": "label", "set": "got", "gold": "want"}
    project.input(given)
    assert counted(project.run(steps=[step])) == (1, 2)
    pq.write_table(pa.Table.from_pylist(given), project.folder / "in.parquet")
    assert counted(project.run(input="in.parquet")) == (2, 2)
    spelled = step | {"gold": '{"name": want.name, "fee": want.fee}'}
    assert counted(project.run(steps=[spelled])) == (1, 2)


def test_an_object_of_blank_columns_is_no_gold(project):
    project.input([{"name": "", "fee": None}, {"name": "Tern", "fee": None}])
    step = {"name": "label", "set": '{"name": "Tern"}', "gold": '{"name": name, "fee": fee}'}
    assert counted(project.run(steps=[step])) == (1, 1)


def test_a_gold_that_counts_nothing_is_told(project):
    project.input(rows((None, "a")))
    project.job(steps=[LABEL])
    assert "No row was counted" in project.cli("run").stderr
    assert project.status()["metrics"] == {
        "label": {"rows": 0, "accuracy": None, "interval": None, "majority": None}
    }
    assert "No row was counted" in (project.run_folder / "report.html").read_text()


def test_changing_gold_generates_nothing(project):
    project.input(rows(("a", "a"), ("b", "a")))
    step = LABEL | SAMPLED
    assert project.run(steps=[step | {"gold": None}])["metrics"] == {}
    for gold, right in ("want", 3), ("say", 6):
        summary = project.run(steps=[step | {"gold": gold}])
        assert counted(summary) == (right, 6) and summary["requests"]["generated"] == 0


def test_failures_are_wrong_and_only_earlier_filters_excuse(project):
    project.input(
        rows(
            ("a", "a", {"drop": "early"}),
            ("a", "a", {"drop": "late"}),
            ("a", "a", ERROR),
            ("a", "a]] [[error"),
            ("a", "a", {"later": "[[error]]"}),
            ("a", "a"),
        )
    )
    early, late = ({"keep": f"drop | default('') != '{when}'"} for when in ("early", "late"))
    last = {"name": "last", "prompt": "{{ later | default('') }} bye"}
    summary = project.run(steps=[FIRST, early, LABEL, late, last])
    assert counted(summary) == (3, 5)
    assert summary["metrics"]["label"]["confusion"] == {"a": {"a": 3, "(no answer)": 2}}


def test_each_sample_counts_even_if_its_row_failed_before_it(project):
    project.input(rows(("0", "x"), ("1", "x"), ("0", "x", ERROR)))
    number = {"name": "number", "set": "_meta.sample % 2", "gold": "want"}
    summary = project.run(steps=[FIRST, LABEL | SAMPLED, number, {"best": "number"}])
    assert counted(summary) == (0, 9)
    assert counted(summary, "number") == (2 + 1, 9)


@pytest.mark.parametrize(
    "steps",
    [[LABEL | SAMPLED | {"when": "want"}], [LABEL | SAMPLED, {"collect": "label", "name": "all"}]],
)
def test_samples_count_under_when_and_before_collect(project, steps):
    project.input(rows(("a", "a"), ("a", "b"), ("a", "a", ERROR)))
    summary = project.run(steps=[FIRST, *steps])
    assert counted(summary) == (3, 9)
    assert [each["line"] for each in summary["metrics"]["label"]["mistakes"]] == [2, 3]


def test_a_vote_counts_once_and_its_share_is_its_confidence(project):
    votes = [7, 7, 7], [1, 2, 2], [3, 3, 4], [None] * 3, [5, 5, 5]
    project.input(
        {"want": want, "votes": each, **(ERROR if want == 5 else {})}
        for want, each in zip([7, 2, 4, 1, 5], votes, strict=True)
    )
    vote = {"vote": "votes[_meta.sample]", "gold": "want"}
    summary = project.run(steps=[FIRST | SAMPLED, vote])
    metrics = summary["metrics"]["vote"]
    assert counted(summary, "vote") == (2, 5) and metrics["unanswered"] == 2
    assert metrics["thresholds"] == [
        {"confidence": 0.66, "kept": 3 / 5, "accuracy": 2 / 3},
        {"confidence": 1, "kept": 1 / 5, "accuracy": 1},
    ]
    assert [(m["line"], m["answer"]) for m in metrics["mistakes"]] == [
        (3, "3"),
        (4, None),
        (5, None),
    ]


def test_a_vote_by_name_counts_each_group_once(project):
    project.input(rows(("a", "x", ERROR), ("b", "x"), ("a", "x"), ("a", "a"), ("a", "a")))
    summary = project.run(steps=[FIRST, {"vote": "say", "by": "want", "gold": "want"}])
    assert counted(summary, "vote") == (1, 2)


def test_a_repeat_counts_only_the_rows_that_it_saw(project):
    project.input(rows(("a", "a"), ("a", "?"), ("b", "?"), ("a", "a", ERROR)))
    again = {"name": "label", "when": "say == '?'", "set": "'a'", "gold": "want"}
    summary = project.run(steps=[FIRST, LABEL, again])
    assert counted(summary) == (1, 4) and counted(summary, "label 2") == (1, 2)


def test_a_loop_counts_the_last_round(project):
    project.input(rows((1, 1), (2, 2), (1, 2), (9, 9), (0, 0)))
    body = [{"name": "got", "set": "round", "gold": "want"}]
    summary = project.run(steps=[{"while": "round <= say", "rounds": 3, "steps": body}])
    assert counted(summary, "got") == (2, 4)
    assert summary["metrics"]["got"]["mae"] == (1 + 6) / 4


def test_gold_may_read_the_column_that_its_step_replaces(project):
    project.input(rows(("a", "a"), ("a", "b")))
    step = {"name": "want", "when": "true", "python": "own:say", "gold": "want"}
    project.write("own.py", "def say(row):\n    return row['say']\n")
    assert counted(project.run(steps=[step]), "want") == (1, 2)


def test_rows_past_the_target_are_not_counted(project):
    project.input(rows(*[("a", "b"), ("a", "a")] * 20))
    assert counted(project.run(steps=[LABEL, {"keep": "label == 'a'"}], target=3)) == (3, 6)


def interrupt_once(monkeypatch, when):
    advance = Walk._advance

    def interrupting(walk, *arguments):
        advance(walk, *arguments)
        if when(walk):
            monkeypatch.setattr(Walk, "_advance", advance)
            raise KeyboardInterrupt

    monkeypatch.setattr(Walk, "_advance", interrupting)
    monkeypatch.setattr("pipeline.executor.engine.STOP_SECONDS", 0)


def test_a_stopped_run_counts_finished_rows_and_a_resumed_one_all(project, monkeypatch):
    project.input(rows(("a", "a"), ("a", "b"), ("a", "a", {"slow": True})))
    cue = "{% if slow is defined %}{{ '[[slow]]' if _meta.sample else '[[error]]' }}{% endif %}"
    samples = {"explode": "[0, 1]", "name": "piece"}
    answer = LABEL | {"prompt": cue.replace("_meta.sample", "piece") + LABEL["prompt"]}
    project.job(steps=[samples, answer, {"vote": "label", "gold": "want"}])
    interrupt_once(monkeypatch, lambda walk: walk.window.closed == 2)
    with pytest.raises(KeyboardInterrupt):
        pipeline.run(project.file)
    stopped = project.status()
    assert stopped["state"] == "stopped" and stopped["rows"]["failed"] == 1
    assert counted(stopped, "vote") == (1, 2)  # the last row's vote is still open
    assert counted(project.run(), "vote") == (2, 3)


def test_a_run_stopped_in_the_first_pass_of_by_counts_only_earlier_steps(project, monkeypatch):
    project.input(rows(("a", "a"), ("a", "b"), ("a", "a", ERROR)))
    project.job(steps=[FIRST, LABEL, {"vote": "label", "by": "want", "gold": "want"}])
    interrupt_once(monkeypatch, lambda walk: walk.window.closed == 3)
    with pytest.raises(KeyboardInterrupt):
        pipeline.run(project.file)
    assert counted(project.status()) == (1, 3)
    assert project.status()["metrics"]["vote"]["rows"] == 0


def test_a_large_job_is_sampled_only_while_unfinished(project, monkeypatch):
    monkeypatch.setattr(run, "HURRIED_VALUES", 100)
    project.input(rows(*[("a", "a")] * 200, *[("a", "b")] * 200, ("a", "a]] [[slow")))
    project.job(steps=[LABEL])
    interrupt_once(monkeypatch, lambda walk: walk.window.closed == 400)
    with pytest.raises(KeyboardInterrupt):
        pipeline.run(project.file)
    metrics = project.status()["metrics"]["label"]
    assert metrics["sampled"] == 0.25 and metrics["rows"] == pytest.approx(100, abs=3)
    assert metrics["accuracy"] == pytest.approx(0.5, abs=0.03)
    assert counted(done := project.run()) == (201, 401)
    assert "sampled" not in done["metrics"]["label"]


def test_status_says_when_the_metrics_are_of_another_job(project):
    project.input(rows(("a", "a")))
    project.run(steps=[LABEL])
    project.job(steps=[LABEL | {"gold": "say"}])
    assert "the metrics are that run's" in project.cli("status").stdout


def test_a_summary_of_an_older_release_has_no_metrics(project):
    project.input(["hello"])
    project.run()
    with closing(sqlite3.connect(project.run_folder / "checkpoint.sqlite")) as db, db:
        db.execute("UPDATE runs SET summary = json_remove(summary, '$.metrics')")
    assert project.status()["metrics"] == {}
    assert project.cli("status").exit_code == project.cli("report").exit_code == 0


def test_only_a_run_with_gold_imports_the_statistics(project):
    project.input(rows(("a", "a")))
    project.run(steps=[LABEL])
    script = """if True:
        import sys
        from pipeline.cli import main
        main(["status", sys.argv[1]], standalone_mode=False)
        main(["run", sys.argv[1], "--set", "steps.0.gold=null"], standalone_mode=False)
        assert not {"sklearn", "scipy"} & set(sys.modules)
    """
    subprocess.run([sys.executable, "-c", script, project.file], cwd=ROOT, check=True)


def test_each_sample_that_a_request_asks_for_counts(project):
    body = {"messages": [{"role": "user", "content": "[[say a]]"}], "n": 3, "temperature": 1}
    project.input([{"custom_id": "a", "body": body}])
    assert counted(project.run(name="label", gold="custom_id")) == (3, 3)


def test_each_sample_that_skipped_a_vote_counts(project):
    project.input(rows(("a", "a"), ("a", "b")))
    steps = [FIRST | SAMPLED, {"vote": "first", "when": "say == 'b'"}, LABEL]
    assert counted(project.run(steps=steps)) == (3, 4)
