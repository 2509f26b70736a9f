import errno
import itertools
import os
from decimal import Decimal

import pyarrow.parquet as pq
import pytest

from pipeline.feedback.errors import JobError, RunError
from pipeline.job import Output
from pipeline.outputs import DatasetInfo, check_output, writers
from pipeline.records import Model
from pipeline.system import atomic
from tests.outputs.helpers import contents, load, numbers, records, write


def test_an_empty_split_gets_no_file(tmp_path):
    write(tmp_path / "set", numbers(100), split={"valid": 0.5})
    written = write(tmp_path / "set", numbers(2), split={"valid": 1e-9})
    assert set(contents(tmp_path / "set")) == {"README.md", "train.jsonl"}
    assert "valid" in written.notices[0]


@pytest.mark.parametrize("output_format", ["jsonl", "parquet"])
def test_shards_load_as_one_table(tmp_path, monkeypatch, output_format):
    from datasets import load_dataset

    monkeypatch.setattr(writers, "SHARD_ROWS", 20)
    monkeypatch.setattr(writers, "_GROUP_ROWS", 10)
    for count in 200, 100:  # the second must leave no shard of the first
        written = write(
            tmp_path / "set", numbers(count), format=output_format, split={"valid": 0.1}
        )
    assert len(list((tmp_path / "set/train").iterdir())) == 5
    loaded = load_dataset(str(tmp_path / "set"), cache_dir=str(tmp_path / "cache"))
    train, valid = list(loaded["train"]["n"]), list(loaded["validation"]["n"])
    assert train == sorted(set(range(100)) - set(valid)) and len(valid) == written.rows["valid"]
    if output_format == "parquet":
        assert pq.read_table(tmp_path / "set/train")["n"].to_pylist() == train


def test_datasets_loads_jsonl_whose_later_rows_differ(tmp_path, monkeypatch):
    from datasets import load_dataset

    monkeypatch.setattr(writers, "SHARD_ROWS", 1)
    early = {"no": None, "mixed": 1, "grid": [], "qa": {"tags": []}, "void": None, "x": 1}
    late = {"no": "a", "mixed": {"b": []}, "grid": [[1]], "qa": {"tags": [{"t": True}]}, "x": 0.5}
    late |= {"1:30": "new", "price": Decimal("1.50")}
    write(tmp_path / "set", records([early, late]))
    loaded = load_dataset(str(tmp_path / "set"), cache_dir=str(tmp_path / "cache"))["train"]
    assert loaded[0] == early | {"1:30": None, "price": None}
    assert loaded[1] == late | {"void": None, "price": "1.50"}


def test_the_card_tells_how_the_dataset_was_made(tmp_path):
    models = [Model("org/model", "abc123", adapter_path="/home/someone/adapter")]
    facts = DatasetInfo({"prompt": "Fix this:\n```\ncode\n```"}, models, {"kept": 3, "failed": 1})
    write(tmp_path / "set", numbers(3), facts)
    card = (tmp_path / "set/README.md").read_text()
    assert "| org/model | abc123 | adapter |" in card and "3 kept, 1 failed" in card
    assert "````yaml\nprompt: |-\n  Fix this:\n  ```" in card


@pytest.mark.parametrize(("output", "file"), [("a.jsonl", "a.jsonl"), ("set", "set/README.md")])
def test_a_file_that_the_job_did_not_write_is_never_replaced(tmp_path, output, file):
    (tmp_path / "set").mkdir()
    (tmp_path / file).write_text("mine")
    spec = Output.model_validate({"path": tmp_path / output})
    with pytest.raises(JobError, match="did not write it"):
        check_output(spec, spec.run_folder)
    with pytest.raises(RunError, match="did not write it"):
        write(spec.path, numbers(1))
    assert (tmp_path / file).read_text() == "mine"


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "set"])
def test_a_full_disk_leaves_the_last_output_as_it_was(tmp_path, name):
    def failing():
        yield from numbers(9)
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    write(tmp_path / name, numbers(3))
    before = contents(tmp_path)
    with pytest.raises(RunError, match="No space left"):
        write(tmp_path / name, failing())
    assert contents(tmp_path) == before


@pytest.mark.parametrize("can_exchange", [True, False])
def test_a_kill_at_any_step_mixes_no_shards_and_loses_no_other_file(
    tmp_path, monkeypatch, can_exchange
):
    monkeypatch.setattr(writers, "SHARD_ROWS", 2)
    monkeypatch.setattr(atomic, "sync", lambda path: None)
    if not can_exchange:
        monkeypatch.setattr(atomic, "_exchange", lambda *_: False)
    mine = {"notes.txt": b"1", "adapters/weights": b"2", "train/notes.txt": b"3"}

    class Killed(BaseException):
        pass

    def dying(operation, budget):
        def attempt(*args, **options):
            if next(budget) <= 0:  # and nothing after it works either, not even tidying up
                raise Killed
            return operation(*args, **options)

        return attempt

    def stored(folder):
        return [row["n"] for file in sorted(folder.rglob("*.jsonl")) for row in load(file)]

    for step in itertools.count():
        folder = tmp_path / str(step) / "set"
        write(folder, numbers(6))
        for name, data in mine.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(data)
        with monkeypatch.context() as patch:
            budget = itertools.count(step, -1)
            for name in "rename", "replace", "unlink", "rmdir":
                patch.setattr(os, name, dying(getattr(os, name), budget))
            try:
                write(folder, numbers(3))
                break
            except Killed:
                pass
        if can_exchange or folder.exists():
            assert stored(folder) in ([0, 1, 2, 3, 4, 5], [0, 1, 2])
        write(folder, numbers(1))
        assert stored(folder) == [0]
        assert mine.items() <= contents(folder).items()
        assert sorted(path.name for path in folder.parent.iterdir()) == [
            "set",
            "set.kept",
            "set.run",
        ]
    assert step > 10
