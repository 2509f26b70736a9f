"""Each released format of the checkpoint opens whole."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from pipeline.store.answers import seal
from pipeline.store.database import FORMAT

FIXTURES = Path(__file__).parent / "formats"
every_format = pytest.mark.parametrize("version", range(1, FORMAT + 1))


def restore(project, version):
    shutil.copytree(FIXTURES, project.folder, dirs_exist_ok=True)
    project.run_folder.mkdir(parents=True)
    return shutil.copy(FIXTURES / f"{version}.sqlite", project.run_folder / "checkpoint.sqlite")


def written(project):
    """The rows, less a mark that the releases which made the fixtures did not write."""
    rows = project.rows()
    for row in rows:
        row["_meta"].pop("truncated_columns", None)
    return rows


def format_of(file):
    with closing(sqlite3.connect(file)) as db:
        return db.execute("PRAGMA user_version").fetchone()[0]


@every_format
def test_a_run_makes_only_the_calls_that_are_missing(project, version):
    file = restore(project, version)
    assert format_of(file) == version
    assert project.cli("run").exit_code == 0 and format_of(file) == FORMAT
    assert written(project) == project.rows("expected.jsonl")
    (request,) = project.requests()
    assert bool(request["resumed"]) == (version > 1)
    assert (project.folder / "calls").read_text() == "Volcanoes [[slow]]\n"


@every_format
def test_commands_that_only_read_leave_it_as_it_is(project, version):
    before = (file := restore(project, version)).read_bytes()
    assert project.status()["rows"]["kept"] == 4
    for command in ("export", "report"):
        assert project.cli(command).exit_code == 0
    assert written(project) == project.rows("expected.jsonl")[:4]
    assert file.read_bytes() == before and not (project.folder / "calls").exists()


@every_format
def test_prune_finds_every_result_in_use(project, version):
    restore(project, version)
    assert "no longer uses 0 of" in project.cli("prune", "--force", "--yes").stdout


def test_a_cut_answer_of_format_2_goes_on(project):
    restore(project, 2)
    assert project.cli("run", "--set", "sampling.max_tokens=50").exit_code == 0
    assert project.requests()[0]["resumed"] == 40


@every_format
def test_answers_of_the_first_release_are_warned_of_once(project, version):
    restore(project, version)
    warned = ["release 0.1.0" in project.cli("run").stderr for _ in range(2)]
    assert warned == [version == 1, False]


def test_a_templates_refusal_of_format_1_is_asked_again(project):
    with closing(sqlite3.connect(restore(project, 1))) as db, db:
        memory = "SELECT key FROM answers WHERE record LIKE '%run.memory%'"
        (key,) = db.execute(memory).fetchone()
        refusal = {"error": "the model's chat template refused it", "finish_reason": "error"}
        sealed = seal(key, json.dumps(refusal))
        db.execute("UPDATE answers SET record = ? WHERE key = ?", (sealed, key))
    assert project.cli("run").exit_code == 0 and written(project) == project.rows("expected.jsonl")
