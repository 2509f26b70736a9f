import errno
import fcntl
import itertools
import json
import os
import shutil

import pytest

from pipeline.feedback.errors import RunError
from pipeline.inputs.files import find
from pipeline.outputs import MANIFEST, writers, written_outputs
from pipeline.outputs.manifest import Manifest
from pipeline.system import atomic
from tests.outputs.helpers import contents, numbers, records, write


@pytest.fixture(params=["o.jsonl", "o.parquet", "o"])
def output(request, tmp_path):
    return tmp_path / "out" / request.param


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    monkeypatch.setattr(fcntl, "fcntl", lambda descriptor, command: 0)  # a Mac's full sync


def copies(output):
    return sorted(output.with_name("o.kept").glob("[!.]*"))


def limited_place(output):
    return output.with_name("o.run") / "limited" / output.name


def correct(dataset):
    """Change a value, as an editor would, and leave the number of rows alone."""
    file = dataset / "train.jsonl" if dataset.is_dir() else dataset
    if file.suffix == ".parquet":
        import pyarrow as pa
        import pyarrow.parquet as pq

        pq.write_table(pa.table({"n": [7, *pq.read_table(file)["n"].to_pylist()[1:]]}), file)
    else:
        file.write_bytes(file.read_bytes().replace(b"0", b"7", 1))


def list_names_only(output):
    names = [str((output / name).relative_to(output.parent)) for name in contents(output)]
    (output.with_name("o.run") / MANIFEST).write_text(json.dumps(names))


def test_a_larger_dataset_is_kept_and_outlives_the_run_folder(output):
    write(output, numbers(9))
    before = contents(output)
    written = write(output, numbers(2))
    shutil.rmtree(output.with_name("o.run"))
    (copy,) = copies(output)
    assert copy.name == f"o-1{output.suffix}" and contents(copy) == before != contents(output)
    assert written.path == output
    assert written.notices == [
        f"The earlier {output} had 9 rows to this run's 2. It is kept as {copy}."
    ]


def test_rows_are_counted_over_all_splits_and_shards(tmp_path, monkeypatch):
    monkeypatch.setattr(writers, "SHARD_ROWS", 4)
    output = tmp_path / "o"
    write(output, numbers(20), split={"valid": 0.5})
    before = contents(output)
    (output / "notes.txt").write_text("mine")
    write(output, numbers(19))
    assert list(map(contents, copies(output))) == [before]
    assert (output / "notes.txt").read_text() == "mine"


def test_a_correction_is_kept_once(output):
    write(output, numbers(3))
    correct(output)
    corrected = contents(output)
    assert "was changed" in write(output, numbers(5)).notices[0]
    assert not write(output, numbers(5)).notices
    assert list(map(contents, copies(output))) == [corrected]


@pytest.mark.parametrize("name", ["README.md", "valid.jsonl"])
@pytest.mark.parametrize(
    "change",
    [
        lambda file: file.write_text(file.read_text() + "{}\n"),
        lambda file: file.write_text(file.read_text().splitlines(keepends=True)[0]),
        lambda file: file.write_text(""),
        lambda file: file.unlink(),
    ],
)
def test_any_change_to_a_file_of_a_folder_counts(tmp_path, name, change):
    output = tmp_path / "o"
    write(output, numbers(20), split={"valid": 0.5})
    change(output / name)
    changed = contents(output)
    write(output, numbers(20), split={"valid": 0.5})
    assert list(map(contents, copies(output))) == [changed]


def test_a_damaged_parquet_file_is_kept(tmp_path):
    write(output := tmp_path / "o.parquet", numbers(3))
    output.write_bytes(output.read_bytes()[:-20])
    write(output, numbers(3))
    assert len(copies(output)) == 1


def test_nothing_is_kept_where_nothing_would_be_lost(output, tmp_path):
    for count in 0, 0, 2, 2, 5:
        assert not write(output, numbers(count)).notices
    shutil.copytree(output.parent, tmp_path / "moved", copy_function=shutil.copyfile)
    output = tmp_path / "moved" / output.name
    written = write(output, records({"other": n} for n in range(5)))
    written.files[0].write_bytes(b"")
    write(output, numbers(2))
    shutil.rmtree(output) if output.is_dir() else output.unlink()
    write(output, numbers(1))
    assert not output.with_name("o.kept").exists()


def test_copies_are_neither_overwritten_nor_repeated(output):
    for count in 9, 1, 9:
        write(output, numbers(count))
    (first,) = copies(output)
    assert str(first) in write(output, numbers(1)).notices[0]
    correct(first)
    corrected = contents(first)
    for count in 9, 1:
        write(output, numbers(count))
    assert [copy.stem for copy in copies(output)] == ["o-1", "o-2"]
    assert contents(first) == corrected


@pytest.mark.parametrize("pattern", [".", "*", "**/*", "**/*{}"])
def test_inputs_pass_over_copies_and_limited_rows_unless_they_are_named(output, pattern):
    write(output, numbers(9))
    files = write(output, numbers(5)).files
    aside = write(output, numbers(1), limited=True)
    found = find(output.parent / pattern.format(files[0].suffix))
    assert {file.path for file in found.files} == set(files) and not found.unknown
    assert len(find(output.with_name("o.kept")).files) == 1
    assert [file.path for file in find(aside.path).files] == aside.files


@pytest.mark.parametrize("changed", [False, True])
def test_a_limited_run_leaves_a_larger_or_changed_dataset_alone(output, changed):
    write(output, numbers(2 if changed else 9))
    if changed:
        correct(output)
    before = contents(output)
    for count in 3, 4:
        written = write(output, numbers(count), limited=True)
        assert written.path == limited_place(output) and written.rows == {"train": count}
        assert str(written.path) in written.notices[0]
    assert contents(output) == before and not copies(output)
    assert written_outputs(output.with_name("o.run")) == {output.name}
    assert write(output, numbers(10)).path == output
    assert len(copies(output)) == changed


def test_a_limited_run_writes_the_output_where_nothing_would_be_lost(output):
    for count in 2, 2, 3:
        written = write(output, numbers(count), limited=True)
        assert written.path == output and not written.notices


def test_limited_rows_are_replaced_by_the_same_rule(output):
    write(output, numbers(9))
    place = write(output, numbers(3), limited=True).path
    correct(place)
    corrected = contents(place)
    write(output, numbers(3), limited=True)
    larger = contents(place)
    written = write(output, numbers(2), limited=True)
    assert list(map(contents, copies(output))) == [corrected, larger]
    assert f"o-limited-2{output.suffix}" in written.notices[1]


def test_an_output_that_is_a_link_stays_one(output, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    output.parent.mkdir()
    output.symlink_to(disk / output.name)
    write(output, numbers(9))
    before = contents(output)
    assert write(output, numbers(2), limited=True).path == limited_place(output)
    write(output, numbers(2))
    assert output.is_symlink() and list(map(contents, copies(disk / output.name))) == [before]


@pytest.mark.parametrize(("count", "reason"), [(2, "had 5 rows"), (5, "by hand"), (9, "by hand")])
def test_a_dataset_known_only_by_name_is_kept(output, count, reason):
    write(output, numbers(5))
    correct(output)
    list_names_only(output)
    before = contents(output)
    assert write(output, numbers(count), limited=True).path == limited_place(output)
    assert reason in write(output, numbers(count)).notices[0]
    assert not write(output, numbers(10)).notices
    assert list(map(contents, copies(output))) == [before]


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [("o.jsonl", 3, 5)]
    + [(name, old, 3) for name in ("o.jsonl", "o.parquet", "o") for old in (0, 3)],
)
def test_a_dataset_known_only_by_name_is_replaced_if_nothing_is_lost(tmp_path, name, old, new):
    write(output := tmp_path / name, numbers(old))
    list_names_only(output)
    assert not write(output, numbers(new)).notices and not copies(output)


def test_both_forms_of_ledger_name_the_outputs(tmp_path):
    folder = tmp_path / "o.run"
    assert written_outputs(folder) == set()
    folder.mkdir()
    (folder / MANIFEST).write_text('["o/README.md", "o/train/train-00000.jsonl", "o.jsonl"]')
    assert written_outputs(folder) == {"o", "o.jsonl"}
    write(tmp_path / "o.parquet", numbers(1))
    assert written_outputs(folder) == {"o", "o.jsonl", "o.parquet"}


class Killed(BaseException):
    pass


def fail_from(patch, step, error):
    """Make this change to the disk fail, and all after it: tidying up too."""
    budget = itertools.count(step, -1)

    def failing(operation):
        def attempt(*args, **options):
            if next(budget) <= 0:
                raise error
            return operation(*args, **options)

        return attempt

    for name in "mkdir", "link", "sendfile", "rename", "replace", "unlink", "rmdir":
        patch.setattr(os, name, failing(getattr(os, name)))


def no_links(*_):
    raise OSError(errno.EPERM, os.strerror(errno.EPERM))


@pytest.mark.parametrize("case", ["larger", "smaller", "changed", "names only", "limited"])
@pytest.mark.parametrize("error", [Killed(), OSError(errno.ENOSPC, "No space left")], ids=repr)
@pytest.mark.parametrize("plain_disk", [False, True])
def test_a_failure_at_any_step_loses_nothing_and_blames_nobody(
    output, monkeypatch, case, error, plain_disk
):
    if plain_disk:
        monkeypatch.setattr(atomic, "_exchange", lambda *_: False)
        monkeypatch.setattr(os, "link", no_links)
    limited, root = case == "limited", output.parent
    write(root / output.name, numbers(3))
    new = contents(root / output.name)
    for step in itertools.count():
        output = root / str(step) / output.name
        write(output, numbers(2 if case in ("smaller", "changed") else 9))
        if case == "changed":
            correct(output)
        elif case == "names only":
            list_names_only(output)
        elif limited:
            write(output, numbers(2), limited=True)
        old = contents(output)
        with monkeypatch.context() as patch:
            fail_from(patch, step, error)
            try:
                write(output, numbers(3), limited=limited)
                break
            except (Killed, RunError):
                pass
        assert contents(output) in (
            [old] if limited else [old, new, {}] if plain_disk else [old, new]
        )
        assert all(contents(copy) == old for copy in copies(output))
        written = write(output, numbers(4), limited=limited)
        assert case == "changed" or "change" not in str(written.notices).replace(str(root), "")
        assert list(map(contents, copies(output))) == (
            [] if limited or case == "smaller" else [old]
        )
        assert not list(output.parent.glob(".*"))
    assert step > 4


def test_a_failure_after_the_replacement_still_says_where_the_copy_is(output, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left")

    write(output, numbers(9))
    monkeypatch.setattr(Manifest, "keep_only", full)
    with pytest.raises(RunError, match=r"No space left.*kept as .*o-1"):
        write(output, numbers(2))
