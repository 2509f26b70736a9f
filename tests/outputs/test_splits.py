"""Nothing that is held out is also trained on."""

import random

import pytest

from pipeline.feedback.errors import JobError
from pipeline.job.output import Split
from pipeline.steps.exports.splits import split_of
from tests import fakes
from tests.documents.samples import workbook

KEEP = [{"keep": "true"}]
SPLIT = {"valid": 0.3, "test": 0.2}
SAMPLED = {"temperature": 1, "n": 3}


def splits(project, folder, pick=lambda row: row["prompt"]):
    files = (project.folder / folder).glob("*.jsonl")
    return {file.stem: {pick(row) for row in project.rows(file)} for file in files}


def are_apart(found):
    return sum(map(len, found.values())) == len(set().union(*found.values())) and len(found) > 1


def test_a_group_has_the_split_that_it_had_in_earlier_releases():
    found = [split_of(str(n), Split(valid=0.2, test=0.1)) for n in range(2000)]
    assert (found.count("valid"), found.count("test")) == (374, 212)


@pytest.mark.parametrize(
    ("names", "by"),
    [
        (None, None),
        ("doc{}", None),
        ("HumanEval/{}", None),
        ("ticket#{}", None),
        ("doc{}", "prompt[-1]"),
    ],
)
def test_a_source_row_keeps_its_split_through_samples_pieces_and_later_jobs(project, names, by):
    rows = [{"prompt": f"Row {n}"} | ({"id": names.format(n)} if names else {}) for n in range(30)]
    project.input(rows)
    steps = [{"sampling": SAMPLED}, {"name": "part", "explode": "[1, 2]"}]
    source = {"path": "in.jsonl", "repeat": 2}
    project.run(input=source, steps=steps, output={"path": "one", "split": SPLIT | {"by": by}})
    first = splits(project, "one")
    assert are_apart(first)
    files = [f"one/{name}.jsonl" for name in first]
    project.input([row for file in files for row in project.rows(file)], "all.jsonl")
    project.run(input="all.jsonl", steps=[{"name": "n", "explode": "[1]"}], output="two.parquet")
    project.run(input="two.parquet", steps=KEEP, output={"path": "three", "split": SPLIT})
    assert splits(project, "three") == first


def test_a_grids_copies_keep_their_splits_in_a_later_job(project):
    source = {"grid": {"prompt": ["Ask"]}, "repeat": 40}
    project.run(input=source, sampling={"temperature": 1}, output={"path": "one", "split": SPLIT})
    project.run(output="all.jsonl")
    project.run(input="all.jsonl", steps=KEEP, output={"path": "two", "split": SPLIT})
    first, second = (splits(project, name, lambda row: row["response"]) for name in ("one", "two"))
    assert first == second and len(first) == 3


@pytest.mark.parametrize("output", [{}, {"format": "parquet"}, {"columns": ["prompt"]}])
@pytest.mark.parametrize("split", [None, {"valid": 0.5}])
def test_a_dataset_that_is_read_keeps_its_splits(project, output, split):
    project.input(f"Row {n}" for n in range(30))
    project.run(steps=KEEP, output={"path": "plain", "split": SPLIT})
    project.run(output={"path": "one", "split": SPLIT} | output)
    project.run(input="one", output={"path": "two", "split": split})
    assert splits(project, "two") == splits(project, "plain")
    project.run(output="all.jsonl")
    project.run(input="all.jsonl", output="three")
    assert splits(project, "three") == splits(project, "plain")


@pytest.mark.parametrize(
    ("train", "held_out", "split"),
    [
        ("train-00000-of-00001-a09b74b3.jsonl", "test-00000-of-00001-3c9f.jsonl", "test"),
        ("train/a.jsonl", "test/a.jsonl", "test"),
        ("gsm_train.jsonl", "gsm_test.jsonl", "test"),
        ("Train.jsonl", "dev.jsonl", "valid"),
        ("TRAIN.JSONL", "TEST.JSONL", "test"),
        ("train.jsonl", "test.JSONL", "test"),
    ],
)
def test_held_out_files_are_known_by_their_usual_names(project, train, held_out, split):
    project.input(["Learn"], f"data/{train}")
    project.input(["Hold"], f"data/{held_out}")
    project.run(input="data", steps=KEEP, output="set")
    assert splits(project, "set") == {"train": {"Learn"}, split: {"Hold"}}


@pytest.mark.parametrize("step", [{}, {"set": "1 / 0", "optional": True}])
def test_no_step_writes_over_the_note_that_a_row_is_held_out(project, step):
    project.input(["Learn"], "data/train.jsonl")
    project.input(["Hold"], "data/test.jsonl")
    project.run(input="data", steps=[step | {"name": "input"}], output="plain.jsonl")
    project.run(steps=KEEP, output="all.jsonl")
    with pytest.raises(JobError, match=r"steps\.0\.name: _meta\.input is taken"):
        project.run(input="all.jsonl", steps=[step | {"name": "input"}], output="set")


def test_a_workbook_is_held_out_as_any_table_is(project):
    project.input(["Learn"], "data/train.jsonl")
    workbook(Data=[["prompt"], ["Hold"]]).save(project.folder / "data/test.xlsx")
    project.run(input="data", steps=KEEP, output="set")
    assert splits(project, "set") == {"train": {"Learn"}, "test": {"Hold"}}


@pytest.mark.parametrize(
    "output", [{"path": "one", "format": "chat"}, {"path": "one.jsonl", "columns": ["prompt", "a"]}]
)
def test_samples_that_a_job_wrote_without_meta_share_a_split(project, output):
    project.input(f"Row {n}" for n in range(30))
    project.run(steps=[{"name": "a", "sampling": SAMPLED}], output=output)
    project.run(input=output["path"], steps=KEEP, output={"path": "two", "split": SPLIT})
    assert are_apart(splits(project, "two", lambda r: r.get("prompt") or str(r["messages"][0])))


def test_a_test_file_alone_is_a_plain_input(project):
    project.input(["Row"], "test.jsonl")
    project.run(input="test.jsonl", steps=KEEP, output="set")
    assert splits(project, "set") == {"train": {"Row"}}


@pytest.mark.parametrize(
    "output",
    [
        {"format": "chat"},
        {"format": "chat", "columns": ["id"]},
        {"format": "jsonl"},
        {"columns": {"uid": "id", "line": "_meta.source.line", "prompt": "prompt"}},
    ],
)
def test_a_line_that_an_earlier_row_has_in_another_split_is_filtered(project, output):
    project.input({"id": n, "prompt": f"Row {n % 10}"} for n in range(60))
    summary = project.run(output={"path": "out/rows", "split": SPLIT} | output)
    found = splits(project, "out/rows", lambda row: str(row.get("messages") or row["prompt"]))
    assert are_apart(found) and sum(map(len, found.values())) == 10
    assert summary["rows"]["filtered"] == len(project.rejected()) > 10
    assert min(row["line"] for row in project.rejected()) > 10


@pytest.mark.parametrize("target", [None, 25])
@pytest.mark.parametrize("seed", range(4))
def test_the_same_lines_are_filtered_in_whatever_order_rows_finish(
    project, monkeypatch, seed, target
):
    chance, submit = random.Random(seed), fakes.FakeEngine.submit

    def shuffled(engine, requests):
        submit(engine, chance.sample(requests, len(requests)))

    monkeypatch.setattr(fakes.FakeEngine, "submit", shuffled)
    topics = [chance.randrange(8) for _ in range(90)]
    project.input({"id": n, "topic": topic} for n, topic in enumerate(topics))
    output = {"path": "out/rows", "split": SPLIT, "columns": ["id", "response"]}
    prompt = "{{ id }} [[say {{ topic }}]]"
    summary = project.run(prompt=prompt, output=output, target=target, run={"batch_size": 4})
    own = [split_of(str(n), Split(**SPLIT)) for n in range(90)]
    kept = [n for n, topic in enumerate(topics) if own[n] == own[topics.index(topic)]][:target]
    found = splits(project, "out/rows", lambda row: row["id"])
    assert sorted(set().union(*found.values())) == kept
    assert summary["state"] == "complete" and summary["requests"]["generated"] <= 90
