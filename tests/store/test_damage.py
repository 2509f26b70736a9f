"""Damage is noticed, and costs no more than the answers that it hit."""

import gzip
import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from pipeline import RunError, store
from pipeline.documents import extractions
from pipeline.records import Model, keys
from pipeline.store import checks, database, shared
from pipeline.store.answers import Answers
from pipeline.store.shared import check_miss
from tests.helpers import run_benchmark

FORMATS = Path(__file__).parent / "formats"
MODEL = Model("some/model")
PINNED = Model("some/model", revision="a" * 40, fingerprint="b" * 32)
# Around each size at which SQLite lays a record out another way, and of many pages.
SIZES = [1, 100, *range(3995, 4015, 3), 4500, 8100, 8200, 70_000]
RECORDS = {keys.digest(size): {"text": ("né " * size)[: size * 3 // 4]} for size in SIZES}


def fill(folder):
    with store.writing(folder) as checkpoint:
        checkpoint.answers.add(list(RECORDS.items()))
        checkpoint.answers.pin(MODEL, PINNED)
        checkpoint.facts.date = "2026-01-02T03:04:05+00:00"
        checkpoint.facts.job = "indexed"
        checkpoint.commit()
    return folder / store.CHECKPOINT


def flip(file, at, bit=0):
    data = bytearray(file.read_bytes())
    data[at] ^= 1 << bit
    file.write_bytes(data)


def forget_digest(file):
    Path(f"{file}-digest").unlink()


def assert_whole(folder):
    with store.reading(folder) as checkpoint:
        assert {key: checkpoint.answers.get(key) for key in RECORDS} == RECORDS
        assert checkpoint.answers.pinned(MODEL) == PINNED
    with store.writing(folder) as checkpoint:
        assert checkpoint.facts.date == "2026-01-02T03:04:05+00:00"


def as_killed(folder, copy):
    return Path(shutil.copytree(folder, copy, ignore=shutil.ignore_patterns("*-shm")))


def test_no_damage_changes_a_dataset_silently():
    states = ["finished", "killed", "copied", "killed shared"]
    table = run_benchmark("damage", "--trials=4", "--rows=3", "--states", *states)
    rows = [line.strip("| ").split(" | ") for line in table.splitlines()[2:]]
    assert [row[0] for row in rows] == states
    for *_, silently_different, most_lost in rows:
        assert silently_different == "0" and int(most_lost) <= 1


def test_every_command_notices_a_changed_value_in_the_index(project):
    project.input(["[[say dose 1 mg]]"])
    project.run()
    file = project.run_folder / store.CHECKPOINT
    flip(file, file.read_bytes().index(b"\xa9dose 1 mg") + 6, bit=3)
    damaged = file.read_bytes()
    for command in (["export"], ["preview"], ["prune", "--force", "--yes"]):
        result = project.cli(*command)
        assert result.exit_code == 1 and "is damaged" in result.stderr
    assert "may be wrong" in project.cli("report").stderr
    assert file.read_bytes() == damaged
    assert "was damaged" in project.cli("run").stderr
    assert project.column("response") == ["dose 1 mg"] and len(project.requests()) == 1


def test_an_index_with_no_digest_is_not_believed(project):
    project.input(["[[say dose 1 mg]]"])
    project.run()
    file = project.run_folder / store.CHECKPOINT
    flip(file, file.read_bytes().index(b"\xa9dose 1 mg") + 6, bit=3)
    forget_digest(file)
    for command in ("export", "run"):
        assert project.cli(command).exit_code == 0
        assert project.column("response") == ["dose 1 mg"]


def test_a_damaged_summary_is_not_shown(project):
    project.input(["a"])
    project.run()
    file = project.run_folder / store.CHECKPOINT
    file.write_bytes(file.read_bytes().replace(b'"generated":', b'"generatee":'))
    forget_digest(file)
    for command in ("status", "report", "export", "run"):
        assert "damaged" in project.cli(command).stderr
    assert project.status()["rows"]["kept"] == 1 and len(project.requests()) == 1


@pytest.mark.parametrize("version", [1, 2, database.FORMAT])
def test_a_flipped_version_is_not_taken_for_another_format(tmp_path, version):
    file = fill(tmp_path)
    forget_digest(file)
    if version < database.FORMAT:
        shutil.copy(FORMATS / f"{version}.sqlite", file)
    for at, bit in (63, 0), (63, 1), (63, 2), (61, 5), (60, 7):
        flip(file, at, bit)
        assert store.find_damage(file)
        flip(file, at, bit)
    assert not store.find_damage(file)


@pytest.mark.parametrize("has_digest", [True, False])
@pytest.mark.parametrize(
    "find",
    [
        lambda data: 0,
        lambda data: data.index(b"fingerprint TEXT"),
        lambda data: data.index(b"a" * 40 + b"b" * 32),
        lambda data: data.index(b"a" * 40 + b'", "'),
        lambda data: data.index(b'date"2026') + 8,
    ],
    ids=["header", "schema", "pin", "copy of the pin", "date"],
)
def test_answers_and_pins_outlive_damage_to_anything_else(tmp_path, find, has_digest):
    file = fill(tmp_path)
    if not has_digest:
        forget_digest(file)
    flip(file, find(file.read_bytes()))
    assert store.find_damage(file)
    assert store.salvage(file).answers == len(RECORDS)
    assert_whole(tmp_path)


def test_salvage_takes_the_latest_version_of_a_record(tmp_path):
    key = keys.digest("replaced")
    with store.writing(tmp_path) as checkpoint:
        for version in range(4):
            checkpoint.answers.put(key, {"version": version, "text": "x" * 3000 * version})
            checkpoint.commit()
        copy = as_killed(tmp_path, tmp_path / "copy")
    flip(copy / store.CHECKPOINT, 0)
    store.salvage(copy / store.CHECKPOINT)
    with store.reading(copy) as checkpoint:
        assert checkpoint.answers.get(key)["version"] == 3


def test_the_index_is_still_trusted_after_a_kill_at_any_point(tmp_path, monkeypatch):
    monkeypatch.setattr(checks, "_LOG_FRAMES", 8)  # so that the log begins anew many times
    (folder := tmp_path / "run").mkdir()
    fill(folder)
    with store.writing(folder) as checkpoint:
        for number in range(8):
            checkpoint.answers.put(keys.digest([number]), {"text": "x" * 3000 * number})
            checkpoint._db.commit()
            as_killed(folder, tmp_path / f"killed before digest {number}")
            if number == 5:
                checkpoint.compact()
            checkpoint.commit()
            as_killed(folder, tmp_path / f"killed after digest {number}")
            with store.reading(folder) as live:
                assert live.facts.job == "indexed"
    for copy in tmp_path.glob("killed*"):
        for _ in range(2):
            with store.writing(copy) as checkpoint:
                assert checkpoint.facts.job == "indexed"


@pytest.mark.parametrize("at", [0, 17, 25, 32 + 3, 32 + 9, 32 + 17, 500, -4096 - 2, -1])
def test_a_log_that_sqlite_would_cut_short_is_noticed(tmp_path, at):
    with store.writing(tmp_path) as checkpoint:
        checkpoint.answers.add(list(RECORDS.items()))
        checkpoint.commit()
        file = as_killed(tmp_path, tmp_path / "copy") / store.CHECKPOINT
    flip(Path(f"{file}-wal"), at)
    assert store.find_damage(file)
    forget_digest(file)
    assert store.find_damage(file)
    assert store.salvage(file).answers >= len(RECORDS) - 1


def test_damage_during_a_run_is_not_vouched_for(tmp_path):
    file = fill(tmp_path)
    with store.writing(tmp_path) as checkpoint:
        flip(file, file.read_bytes().index(b"indexed"))
        with pytest.raises(database.Damaged):
            checkpoint.verify()
    assert store.find_damage(file)


def test_a_key_that_the_shared_index_has_lost_is_noticed(tmp_path):
    file = tmp_path / "answers.sqlite"
    key = keys.digest(SIZES[0])
    with shared.connect(file) as db:
        Answers(db, writable=True).add(list(RECORDS.items()))
        query = "SELECT rootpage FROM sqlite_master WHERE name = 'sqlite_autoindex_answers_1'"
        (page,) = db.execute(query).fetchone()
    assert not shared.salvage_if_damaged(file)
    flip(file, file.read_bytes().index(key.encode(), (page - 1) * 4096) + 31)
    with shared.connect(file) as db:
        check_miss(db, keys.digest("never stored"))
        with pytest.raises(database.Damaged):
            check_miss(db, key)
        assert shared.salvage_if_damaged(file)[0].answers == len(RECORDS)
        # As another process would, which does not know that the file was set aside.
        Answers(db, writable=True).put(keys.digest("late"), {"text": "late"})
    with shared.connect(file) as db:
        assert len(Answers(db, writable=True)) == len(RECORDS) + 1


def test_answers_are_salvaged_from_pages_that_end_in_reserved_bytes(tmp_path):
    """Apple's SQLite makes such files."""
    file = tmp_path / store.CHECKPOINT
    with closing(sqlite3.connect(file)) as db:
        db.execute("PRAGMA user_version = 1")
    empty = bytearray(file.read_bytes())
    empty[20] = 12
    empty[105:107] = (4096 - 12).to_bytes(2)  # where the first page's cells begin
    file.write_bytes(empty)
    with closing(sqlite3.connect(file)) as db, db:
        db.execute("CREATE TABLE answers (key, record)")
        Answers(db, writable=True).add(list(RECORDS.items()))
    assert store.salvage(file).answers == len(RECORDS)


def test_no_part_of_a_damaged_extraction_is_read(tmp_path):
    lines = "".join(json.dumps(["Page", number, "dose 1 mg"]) + "\n" for number in range(5000))
    whole = gzip.compress(lines.encode(), compresslevel=0)
    for data in whole.replace(b"dose 1", b"dose 9", 1), whole[:-1], b"":
        (file := tmp_path / "text.jsonl.gz").write_bytes(data)
        with pytest.raises(RunError, match="is damaged"):
            next(extractions._read(file))


def test_a_header_that_forbids_writing_is_damage(tmp_path):
    forget_digest(file := fill(tmp_path))
    flip(file, 18)
    with pytest.raises(database.Damaged), store.writing(tmp_path):
        pass


@pytest.mark.parametrize("page_size", [4096, 8192])
def test_a_copy_made_by_sqlite_is_not_damaged(tmp_path, page_size):
    (copy := tmp_path / "copy").mkdir()
    with closing(sqlite3.connect(fill(tmp_path))) as db:
        db.execute(f"PRAGMA page_size = {page_size}")
        db.execute("VACUUM INTO ?", (str(copy / store.CHECKPOINT),))
    for _ in range(2):
        assert_whole(copy)
