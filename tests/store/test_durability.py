"""What a power cut would find. A kill cannot show it, since the system's cache outlives one."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from pipeline.store import database
from pipeline.system import atomic


@pytest.fixture
def synced(monkeypatch):
    """The inode of each file and folder that is synced, and the path that it had then."""
    paths = {}
    monkeypatch.setattr(atomic, "sync", lambda path: paths.setdefault(path.stat().st_ino, path))
    return paths


@pytest.mark.parametrize("output", ["out/rows.jsonl", {"path": "out/rows", "format": "chat"}])
def test_a_dataset_is_on_the_disk_before_it_takes_its_name(project, synced, output):
    project.input(["a"])
    project.run(output=output)
    (dataset,) = set((project.folder / "out").iterdir()) - {project.run_folder}
    for path in dataset, *dataset.rglob("*"):
        assert synced[path.stat().st_ino] != path
    assert dataset.parent.stat().st_ino in synced


def test_a_commit_waits_for_the_disk(tmp_path):
    database.create(file := tmp_path / "checkpoint.sqlite")
    with closing(database.connect_to_write(file)) as db:
        assert db.execute("PRAGMA synchronous").fetchone() == (2,)  # FULL
        assert db.execute("PRAGMA fullfsync").fetchone() == (1,)


def test_a_deleted_checkpoints_log_is_not_replayed_into_the_next(tmp_path):
    database.create(file := tmp_path / "checkpoint.sqlite")
    log = Path(f"{file}-wal")
    with closing(database.connect_to_write(file)) as db:
        db.execute("INSERT INTO answers VALUES ('key', 'of another checkpoint')")
        db.commit()
        stale = log.read_bytes()
    file.unlink()
    log.write_bytes(stale)
    database.create(file)
    with closing(sqlite3.connect(file)) as db:
        assert db.execute("SELECT * FROM answers").fetchall() == []
