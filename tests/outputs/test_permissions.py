"""Copies of rows are the user's alone, and a replaced dataset keeps its permissions."""

import os
import stat

import pytest

import pipeline
from pipeline.outputs import writers
from pipeline.system.atomic import atomic_file
from pipeline.system.folders import cache_folder, state_folder
from tests.outputs.helpers import numbers, records, write


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def modes(folder):
    return {str(path.relative_to(folder)): mode(path) for path in (folder, *folder.rglob("*"))}


def refuse(*_):
    raise PermissionError


def test_a_new_dataset_follows_the_umask(tmp_path):
    write(tmp_path / "out/d", numbers(2))
    write(tmp_path / "out/f.jsonl", numbers(2))
    assert modes(tmp_path / "out/d") == {".": 0o755, "README.md": 0o644, "train.jsonl": 0o644}
    assert (mode(tmp_path / "out"), mode(tmp_path / "out/f.jsonl")) == (0o755, 0o644)


@pytest.mark.parametrize(("wanted", "links"), [(0o600, False), (0o664, True), (0o440, True)])
def test_a_file_behind_a_link_and_its_copies_keep_their_mode(tmp_path, monkeypatch, wanted, links):
    if not links:
        monkeypatch.setattr(os, "link", refuse)
    output = tmp_path / "o.jsonl"
    output.symlink_to(tmp_path / "disk/real.jsonl")
    write(output, numbers(3))
    output.chmod(wanted)
    limited = write(output, numbers(1), limited=True).path
    write(output, numbers(2))
    kept = tmp_path / "disk/real.kept"
    assert output.is_symlink() and mode(kept) == 0o700
    assert {mode(output), mode(limited), mode(kept / "real-1.jsonl")} == {wanted}


def test_a_folder_keeps_each_mode_and_a_new_split_gets_the_strictest(tmp_path):
    output = tmp_path / "d"
    write(output, numbers(40))
    output.chmod(0o750)
    (output / "train.jsonl").chmod(0o600)
    before = modes(output)
    write(output, numbers(30), split={"valid": 0.5})
    assert modes(output) == before | {"valid.jsonl": 0o600}
    assert modes(tmp_path / "d.kept/d-1") == before


def test_rows_stay_private_when_their_shards_become_one_file(tmp_path, monkeypatch):
    monkeypatch.setattr(writers, "SHARD_ROWS", 2)
    write(tmp_path / "d", numbers(5))
    (tmp_path / "d/train").chmod(0o700)
    (tmp_path / "d/train/notes.txt").write_text("mine")
    write(tmp_path / "d", numbers(1))
    assert (mode(tmp_path / "d/train.jsonl"), mode(tmp_path / "d/train")) == (0o600, 0o700)


@pytest.mark.parametrize("allowed", [True, False])
def test_the_group_is_kept_or_else_the_new_one_gains_nothing(tmp_path, monkeypatch, allowed):
    output = tmp_path / "o.jsonl"
    write(output, numbers(1))
    groups = {*os.getgroups(), *([1, 2] if os.geteuid() == 0 else [])} - {output.stat().st_gid}
    if not groups:
        pytest.skip("this user has one group")
    os.chown(output, -1, min(groups))
    output.chmod(0o640)
    if not allowed:
        monkeypatch.setattr(os, "chown", refuse)
    write(output, numbers(2))
    assert (output.stat().st_gid == min(groups)) is allowed
    assert mode(output) == (0o640 if allowed else 0o600)


def test_nothing_is_readable_while_it_is_written(tmp_path):
    def rows():
        yield {"n": 1}
        assert mode(tmp_path / ".o.jsonl.partial") == 0o700

    write(tmp_path / "o.jsonl", records(rows()))
    (tmp_path / "prefix").touch(0o600)
    with atomic_file(tmp_path / "prefix") as file:
        assert stat.S_IMODE(os.fstat(file.fileno()).st_mode) == 0o600


@pytest.mark.parametrize("command", ["run", "preview", "export", "report", "prune"])
def test_the_run_folder_of_an_earlier_release_is_closed_when_written(project, command):
    project.input(["a"])
    project.run()
    assert mode(project.run_folder) == 0o700
    project.run_folder.chmod(0o755)
    assert project.cli("status").exit_code == 0 and mode(project.run_folder) == 0o755
    assert project.cli(command).exit_code == 0 and mode(project.run_folder) == 0o700


def test_the_cache_and_the_logs_of_schedules_are_private(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    for folder in (cache_folder(), state_folder()):
        folder.mkdir(parents=True)
    pipeline.generate([{"n": 1}], steps=[{"name": "a", "set": "n"}], quiet=True)
    assert (mode(cache_folder()), mode(state_folder())) == (0o700, 0o700)
    assert mode(tmp_path / "cache") == 0o755
