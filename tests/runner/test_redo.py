"""`--redo` and `--fresh` reach the rows that they are given, and can be undone."""

import json

import pytest

import pipeline
from pipeline import JobError

A = {"name": "a", "prompt": "{{ text }}"}
B = {"name": "b", "prompt": "Judge {{ a }}"}
both_flags = pytest.mark.parametrize(
    ("anew", "back"), [("--redo=a", "--undo-redo=a"), ("--fresh", "--undo-fresh")]
)


@pytest.fixture
def done(project, never_twice):
    project.input([{"id": n, "text": f"fox {n}"} for n in range(6)])
    project.run(steps=[A, B], sampling={"temperature": 1})
    return project


def generated(project, *flags):
    result = project.cli("run", "--json", *flags)
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)["requests"]["generated"]


def changed(before, after):
    return [n for n, pair in enumerate(zip(before, after, strict=True)) if pair[0] != pair[1]]


@both_flags
@pytest.mark.parametrize(
    ("narrowing", "rows"),
    [([], [*range(6)]), (["--limit=2"], [0, 1]), (["--where", "id in [1, 4] and b"], [1, 4])],
)
def test_it_is_narrowed_repeated_and_undone_step_by_step(done, anew, back, narrowing, rows):
    versions = [done.column("a")]
    for _ in range(2):
        assert generated(done, anew, *narrowing) == 2 * len(rows)
        assert generated(done) == 0
        assert all(changed(each, done.column("a")) == rows for each in versions)
        versions.append(done.column("a"))
    for version in versions[1::-1]:
        assert generated(done, back) == 0 and done.column("a") == version
    assert done.cli("run", back).exit_code == 2
    assert generated(done, anew, *narrowing) == 2 * len(rows)


@both_flags
def test_undoing_keeps_the_answers_of_rows_that_had_none_before(done, anew, back):
    before = done.column("a")
    done.input([{"id": n, "text": f"fox {n}"} for n in range(8)])
    generated(done, anew)
    added = done.column("a")[6:]
    assert generated(done, back) == 0 and done.column("a") == before + added


@pytest.mark.parametrize("narrowing", [[], ["--limit=2"], ["--where", "id < 2"]])
@pytest.mark.parametrize(
    "steps",
    [
        [A, B | {"gold": "text"}],
        [A | {"name": "x"}, B | {"prompt": "Judge {{x}}"}],
        [A, B | {"prompt": "Judge {{ a }}{% if false %}!{% endif %}"}],
        [A | {"name": "b"}, {"name": "a", "prompt": "Judge {{ b }}"}],
    ],
)
def test_a_redo_stays_through_edits_that_leave_its_calls_alone(done, steps, narrowing):
    generated(done, "--redo=b", *narrowing)
    done.run()
    redone = done.column("b")
    assert done.generated(steps=steps) == 0 and done.column(steps[1]["name"]) == redone


def test_a_redo_that_was_stopped_goes_on_under_another_name(done):
    before = done.column("b")
    done.cli("run", "--redo=b", "--set=target=1")
    steps = [A | {"name": "x"}, {"name": "y", "prompt": "Judge {{ x }}"}]
    done.run(steps=steps)
    assert changed(before, done.column("y")) == [*range(6)]
    assert generated(done, "--undo-redo=y") == 0 and done.column("y") == before


def test_a_redo_of_one_prompt_leaves_the_answers_to_another(done):
    before = done.column("b")
    done.run(steps=[A, B | {"prompt": "Rate {{ a }}"}])
    generated(done, "--redo=b")
    assert done.generated(steps=[A, B]) == 0 and done.column("b") == before


def test_a_redo_that_failed_does_not_spread_to_the_prompt_from_before(done, monkeypatch):
    done.job(steps=[A | {"prompt": "{{ text }}?"}, B])
    with monkeypatch.context() as patch:
        patch.setenv("FAKE_LOAD_ERROR", "no weights")
        assert done.cli("run", "--redo=a").exit_code
    assert done.generated(steps=[A, B]) == 0


def test_a_new_step_moves_no_redo_to_another(done):
    sets = [{"name": name, "set": f"text ~ '{name}'"} for name in "xyz"]
    asks = [{"name": "a", "prompt": "{{ y }}"}, {"name": "b", "prompt": "{{ z }}"}]
    done.run(steps=[*sets[1:], *asks])
    generated(done, "--redo=b")
    assert done.generated(steps=[*sets, *asks]) == 0


@pytest.mark.parametrize(
    ("first", "group", "cost"),
    [({"sampling": {"n": 4}}, {"vote": "a"}, 4), ({}, {"collect": "a", "by": "id % 2"}, 3)],
)
def test_where_redoes_the_whole_group_that_a_row_stands_for(done, first, group, cost):
    done.run(steps=[A | first, group | {"name": "result"}])
    assert generated(done, "--redo=a", "--where=result and id == 1") == cost


def test_where_that_is_true_for_no_row_leaves_nothing_to_undo(done):
    assert generated(done, "--redo=a", "--where=id > 9") == 0
    assert done.cli("run", "--undo-redo=a").exit_code == 2


def test_fresh_under_the_jobs_own_limit_keeps_the_models_revision(done, monkeypatch):
    taken = []
    monkeypatch.setattr("pipeline.store.Answers.take_pins", lambda self: taken.append(1) or [])
    done.run(fresh=True, input={"path": "in.jsonl", "limit": 2})
    assert not taken and done.generated(input="in.jsonl") == 0
    done.run(fresh=True)
    assert taken


def test_where_redoes_one_of_two_rows_that_share_a_greedy_answer(project, never_twice):
    project.input([{"id": n, "text": "same"} for n in range(2)])
    project.run(steps=[A])
    before = project.column("a")
    assert pipeline.run(project.file, redo="a", redo_where="id == 1")["requests"]["generated"] == 1
    assert changed(before, project.column("a")) == [1]


def test_where_follows_a_row_through_its_splits(done):
    pieces = {"name": "word", "explode": "text.split()"}
    each = {"name": "c", "prompt": "{{ word }}"}
    sampled = {"name": "d", "prompt": "{{ all }}", "sampling": {"n": 3}}
    done.run(steps=[pieces, each, {"name": "all", "collect": "c"}, sampled])
    one = "--where=id == 2 and _meta.sample == 1"
    before = done.column("d")
    assert generated(done, "--redo=d", one) == 1 and changed(before, done.column("d")) == [7]
    assert generated(done, "--redo=c", one) == 2 + 3


def test_where_sees_rows_that_were_filtered(done):
    done.run(steps=[A, {"keep": "a and id > 1 or not a"}, B])
    assert generated(done, "--redo=a", "--where=a and id == 0") == 1
    assert generated(done, "--redo=a", "--where=b and id < 3") == 2


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"redo_where": "id"}, "give --redo STEP or --fresh"),
        ({"redo": "a", "redo_where": "txet"}, "--where: txet is undefined; did you mean text"),
        ({"redo": "a", "redo_where": "id =="}, "--where: "),
        ({"redo": "a", "redo_where": "text > 3"}, "cannot be evaluated for row 0"),
        ({"undo_redo": "a"}, "no step of this name has a --redo"),
    ],
)
def test_a_mistake_asks_nothing_anew(done, keywords, message):
    with pytest.raises(JobError, match=message):
        pipeline.run(done.file, **keywords)
    assert generated(done) == 0


@both_flags
def test_advice_leaves_out_a_flag_that_has_acted(done, monkeypatch, anew, back):
    caution = f"leave out {anew.partition('=')[0]}, which would act again."
    with monkeypatch.context() as patch:
        patch.setenv("FAKE_LOAD_ERROR", "no weights")
        assert done.cli("run", anew).stderr.endswith(f"{caution}\n")
    monkeypatch.setenv("FAKE_STEP_SECONDS", "0.05")
    done.input([{"text": "[[slow]]"}])
    assert done.cli("run", "--for=1s", anew).stderr.endswith(f"{caution}\n")


def test_prune_deletes_what_was_set_aside_and_no_more(done):
    generated(done, "--redo=b", "--where=id < 2")
    generated(done, "--fresh", "--limit=1")
    done.run()
    rows = done.rows()
    assert "uses 4 of 16" in done.cli("prune", "--yes").stdout
    for flags in [], ["--undo-fresh"], ["--undo-redo=b"]:
        assert generated(done, *flags) == 0 and done.rows() == rows


def test_prune_keeps_the_answers_of_an_input_that_went_to_another_output(done):
    done.input([{"id": 9, "text": "owl"}], "other.jsonl")
    other = ["--set=input=other.jsonl", "--set=output=out/other.jsonl"]
    generated(done, *other)
    for flags in other, []:
        assert "uses 0 of 14" in done.cli("prune", "--yes", *flags).stdout
    (done.folder / "out/other.jsonl").unlink()
    generated(done)
    assert "uses 2 of 14" in done.cli("prune", "--yes").stdout


@pytest.mark.parametrize("limit", [["--limit=2"], ["--set=input.limit=2"]])
def test_prune_under_a_limit_keeps_what_the_whole_job_needs(done, limit):
    grouped = [A, {"name": "all", "collect": "a", "by": "id % 2"}, B | {"prompt": "{{ all }}"}]
    done.run(steps=grouped)
    done.cli("prune", "--yes", *limit)
    assert generated(done) == 0
    done.input([{"id": n, "text": "same"} for n in range(3)])
    done.run(steps=[A], sampling=None)
    done.input([{"id": n, "text": "same" if n == 2 else "other"} for n in range(3)])
    done.cli("prune", "--yes", *limit)
    assert generated(done) == 1
