"""What `--redo` and `--fresh` did in format 2 still holds, and can be undone."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import pipeline
from pipeline.api import cache

FIXTURES = Path(__file__).parent / "redone-0.2.0"
REVIEWS = json.loads((FIXTURES / "reviews.json").read_text())


@pytest.fixture
def old(project):
    shutil.copytree(FIXTURES, project.folder, dirs_exist_ok=True)
    project.run_folder.mkdir(parents=True)
    for name in "checkpoint.sqlite", "before-fresh.sqlite":
        (project.folder / name).rename(project.run_folder / name)
    return project


def reviews(project, *flags, column="review"):
    result = project.cli("run", *flags)
    assert result.exit_code == 0 and not project.requests(), result.stderr
    return project.column(column)


def test_its_redos_are_undone_one_by_one(old):
    assert reviews(old) == REVIEWS["twice"]
    assert reviews(old, "--undo-redo=review") == REVIEWS["once"]
    assert reviews(old, "--undo-redo=review") == REVIEWS["first"]


def test_its_answers_are_found_when_the_first_run_already_has_an_edit(old):
    old.write("job.yaml", old.file.read_text().replace("name: review", "name: verdict"))
    edit = "--set=input={path: in.jsonl, id: key}"
    assert reviews(old, edit, column="verdict") == REVIEWS["twice"]


@pytest.mark.parametrize("command", [["prune", "--yes"], ["preview", "--rows=1"], ["export"]])
@pytest.mark.parametrize("index_has_rows", [True, False])
def test_every_command_finds_its_answers_under_a_new_id(old, command, index_has_rows):
    if not index_has_rows:  # as after a run with a limit
        with closing(sqlite3.connect(old.run_folder / "checkpoint.sqlite")) as db, db:
            db.execute("DELETE FROM rows WHERE position > 1")
    edit = "--set=input={path: in.jsonl, id: key}"
    assert old.cli(*command, edit).exit_code == 0
    if command == ["export"]:
        assert old.column("review") == REVIEWS["twice"]
    old.log.unlink(missing_ok=True)  # a preview times some requests
    assert reviews(old, edit) == REVIEWS["twice"]


@pytest.mark.parametrize("has_run_since", [False, True])
def test_its_fresh_is_undone_with_the_redos_from_before_it(old, has_run_since):
    if has_run_since:
        reviews(old)
    edit = "--set=sampling.temperature=0.5"
    assert reviews(old, "--undo-fresh", edit) == REVIEWS["before fresh"]
    assert old.cli("run", "--undo-fresh").exit_code == 2


def test_each_call_in_its_cache_keeps_the_results_that_it_had(old, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(old.folder / "cache"))
    monkeypatch.setenv("STAMP", "today")
    monkeypatch.chdir(old.folder)
    cache.folder().mkdir(parents=True)
    shutil.copy(FIXTURES / "answers.sqlite", cache.answers_file())
    steps = [{"name": "v", "python": "tools:stamp"}]
    for count, stamps in (2, ["new"] * 2), (1, ["old"]), (3, ["new", "new", "today"]):
        rows = [{"id": n} for n in range(count)]
        assert list(pipeline.generate(rows, steps=steps, quiet=True)["v"]) == stamps
