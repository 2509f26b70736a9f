import gc
import random
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from pipeline import JobError
from tests import fakes

RELEASE = Path(__file__).parent / "release-0.1.0"
ROWS = 400


@pytest.fixture
def checkpoint(project):
    # Every tenth answer is longer than a page of the database.
    project.input([f"{n} [[say {'x' * 20_000}]]" if n % 10 == 0 else f"{n}" for n in range(ROWS)])
    project.run()
    return project.run_folder / "checkpoint.sqlite"


def test_a_checkpoint_of_the_first_release_resumes_with_nothing_regenerated(project):
    """Never remake this fixture: if it fails, users' stored answers are being orphaned."""
    shutil.copytree(RELEASE, project.folder, dirs_exist_ok=True)
    project.run_folder.mkdir(parents=True)
    shutil.copy(RELEASE / "checkpoint.sqlite", project.run_folder)
    result = project.cli("run", "--set", "target=99")  # so that the index is built again too
    assert result.exit_code == 0 and not fakes.read_log(project.log, "load")
    assert project.rows() == project.rows("expected.jsonl") != []


def test_a_newer_checkpoint_is_refused_untouched(project, checkpoint):
    with closing(sqlite3.connect(checkpoint)) as db:
        db.execute("PRAGMA user_version = 99")
    before = checkpoint.read_bytes()
    with pytest.raises(JobError, match="newer release"):
        project.run(fresh=True)
    assert project.cli("status").exit_code == project.cli("prune", "--yes").exit_code == 2
    assert checkpoint.read_bytes() == before


def test_a_copy_with_its_log_is_read_and_left_as_it_is(project, checkpoint):
    with closing(sqlite3.connect(checkpoint)) as db:
        db.execute("PRAGMA user_version = 99")
        files = {file: file.read_bytes() for file in (checkpoint, Path(f"{checkpoint}-wal"))}
    for file, data in files.items():
        file.write_bytes(data)
    assert "newer release" in project.cli("status").stderr
    assert {file: file.read_bytes() for file in files} == files


def test_every_command_works_with_apples_sqlite(project, monkeypatch):
    """It refuses to open a WAL database read-only while the log's two files are absent."""

    class Refusing(sqlite3.Connection):
        def execute(self, *_):
            error = sqlite3.OperationalError("unable to open database file")
            error.sqlite_errorcode = sqlite3.SQLITE_CANTOPEN
            raise error

    def connect(name, stock=sqlite3.connect, **options):
        file, read_only, _ = str(name).removeprefix("file://").partition("?mode=ro")
        if read_only and not all(Path(file + suffix).exists() for suffix in ("-wal", "-shm")):
            return Refusing(":memory:")
        return stock(name, **options)

    monkeypatch.setattr(sqlite3, "connect", connect)
    project.input(["a"])
    assert project.generated() == 1
    for command in ("status", "export", "report", "prune"):
        assert project.cli(command).exit_code == 0, command
    file = project.run_folder / "checkpoint.sqlite"
    file.write_bytes(overwrite(file.read_bytes(), 0, 100))
    assert project.generated() == 0


def overwrite(data, start, length):
    return data[:start] + random.Random(0).randbytes(length) + data[start + length :]


@pytest.mark.parametrize(
    ("damage", "saved"),
    [
        (lambda data: overwrite(data, 0, 4096), 1),
        (lambda data: overwrite(data, data.index(b'"text": ') // 4096 * 4096, 4096), 0.7),
        (lambda data: data[: data.rindex(b'"text": ') // 4096 * 4096], 0.7),
        (lambda data: b"not a database" * 100, 0),
        (lambda data: b"", 0),
    ],
    ids=["header", "page", "truncated", "replaced", "emptied"],
)
def test_a_damaged_checkpoint_is_set_aside_and_salvaged(project, checkpoint, damage, saved):
    rows, damaged = project.rows(), damage(checkpoint.read_bytes())
    checkpoint.write_bytes(damaged)
    assert project.run()["requests"]["reused"] >= saved * ROWS
    (aside,) = project.run_folder.glob("checkpoint.damaged-*.sqlite")
    assert aside.read_bytes() == damaged and project.rows() == rows
    assert "damaged" in (project.run_folder / "run.log").read_text()


def test_a_changed_byte_in_an_answer_costs_that_answer(project, checkpoint):
    rows = project.rows()
    checkpoint.write_bytes(checkpoint.read_bytes().replace(b'"text": "xx', b'"text": "xy', 1))
    assert project.generated(target=ROWS) == 1 and project.rows() == rows


def test_a_lost_page_of_the_index_costs_no_answer(project, checkpoint):
    rows, data = project.rows(), checkpoint.read_bytes()
    checkpoint.write_bytes(overwrite(data, data.rindex(b"\xa5_meta") // 4096 * 4096, 4096))
    assert project.generated() == 0 and project.rows() == rows
    assert list(project.run_folder.glob("checkpoint.damaged-*"))


def test_a_run_leaves_no_checkpoint_open(project):
    """SQLite closes a file only once its last statement is freed, and a cursor can hold one."""
    project.input([{"words": ["one two three", "four five six"]}] * 2)
    steps = [{"name": "w", "explode": "words"}, {"dedup": "{{ w }}", "similarity": 0.8}]
    gc.disable()
    try:
        project.run(steps=steps)
        opened = [file.path for file in psutil.Process().open_files()]
    finally:
        gc.enable()
    assert not [path for path in opened if str(project.folder.resolve()) in path]
