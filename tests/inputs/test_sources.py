import json
import os
import struct
from datetime import datetime
from types import SimpleNamespace

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline.feedback.errors import JobError, RunError
from pipeline.inputs import Guesses, read_table, with_public_sources
from pipeline.records.values import dumps, loads, plain
from tests.inputs.helpers import source


def save(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def test_a_folder_of_notes_is_read_in_order_without_its_clutter(tmp_path):
    notes = tmp_path / "notes [old]"
    names = [
        "b.TXT",
        "a/z.md",
        ".hidden.txt",
        "~$b.txt",
        "__MACOSX/b.txt",
        "x.run/y.jsonl",
        "c.png",
    ]
    save(notes, dict.fromkeys(names, "text"))
    (notes / "a/loop").symlink_to(notes)
    found = source(tmp_path, path=notes)
    assert [(row.file, row.columns) for row in found.rows()] == [
        ("notes [old]/a/z.md", {"text": "text", "path": "a/z.md"}),
        ("notes [old]/b.TXT", {"text": "text", "path": "b.TXT"}),
    ]
    assert "c.png" in found.notices[0]
    assert [*source(tmp_path, path=notes / "*.txt").files.values()] == [notes / "b.TXT"]


def test_one_unreadable_document_among_several_is_rejected_alone(tmp_path):
    save(tmp_path, {"a.jsonl": '{"n": 1}', "b.txt": "\0", "c.csv": "n\n2"})
    rows = list(source(tmp_path, path=[tmp_path, tmp_path / "a.jsonl"]).rows())
    assert [row.columns for row in rows] == [{"n": 1}, {}, {"n": "2"}]
    assert rows[1].file == "b.txt" and "damaged" in rows[1].error


def test_a_file_that_can_be_read_only_in_part_stops_the_job(tmp_path):
    save(tmp_path, {"a.csv": "n\n1", "b.json": '[{"n": 2},\n{"n": oops},\n{"n": 4}]'})
    with pytest.raises(JobError, match=r"b\.json:2: not valid JSON"):
        list(source(tmp_path, path=tmp_path).rows())


def test_a_document_in_a_format_that_is_not_read_is_a_failed_row(tmp_path):
    save(tmp_path, {"a.txt": "Tides", "b.DOC": "", "c.png": ""})
    text, old = source(tmp_path, path=tmp_path).rows()
    assert text.columns["text"] == "Tides"
    assert old.file == "b.DOC" and "save it as .docx" in old.error


def test_rows_name_an_outside_file_without_its_folders_and_messages_with_them(tmp_path):
    files = ["home/a/in.jsonl", "home/b/in.jsonl", "job/in.jsonl", "job/sub/in.jsonl"]
    save(tmp_path, dict.fromkeys(files, "{}") | {"home/b/bad.json": "oops"})
    opened = source(tmp_path / "job", path=tmp_path / "**/in.jsonl")
    names = ["in.jsonl (2)", "in.jsonl (3)", "in.jsonl", "sub/in.jsonl"]
    assert [row.file for row in opened.rows()] == names
    assert opened.places == {names[0]: "../home/a/in.jsonl", names[1]: "../home/b/in.jsonl"}
    with pytest.raises(JobError, match=r"^\.\./home/b/bad\.json:1: "):
        list(source(tmp_path / "job", path=tmp_path / "home/b/bad.json").rows())


def test_an_earlier_jobs_sources_lose_their_outside_folders():
    def meta(*files):
        own = {"id": "7", "source": {"file": files[0], "line": 1}}
        return own | {"input": meta(*files[1:])} if files[1:] else own

    chained = meta("../x/a.jsonl", "out/b.jsonl", "/home/x/c.csv")
    assert with_public_sources(chained) == meta("a.jsonl", "out/b.jsonl", "c.csv")


def test_a_missing_file_gets_a_suggestion(tmp_path):
    save(tmp_path, {"prompts.jsonl": "{}"})
    with pytest.raises(JobError, match=r"Did you mean prompts\.jsonl"):
        source(tmp_path, path=tmp_path / "promts.jsonl")
    with pytest.raises(JobError, match="no file matches"):
        source(tmp_path, path=tmp_path / "*.csv")


def test_raising_repeat_or_limit_only_adds_rows_at_the_end(tmp_path):
    def rows(**spec):
        return [row.columns for row in source(tmp_path, **spec).rows()]

    grid = {"a": [1, 2], "b": ["x", "y"]}
    cells = [{"a": a, "b": b} for a in (1, 2) for b in "xy"]
    assert rows(grid=grid, repeat=2) == cells * 2
    assert rows(grid=grid, repeat=10**6, limit=5) == [*cells, cells[0]]
    assert rows(repeat=3) == [{}] * 3


@pytest.mark.parametrize("change", ["changed", "vanished"])
def test_a_change_to_the_input_is_noticed(tmp_path, change):
    path = tmp_path / "a.jsonl"
    path.write_text('{"n": 1}')
    opened = source(tmp_path, path=path)
    assert opened.fingerprint == source(tmp_path, path=path).fingerprint
    opened.check_unchanged()
    path.write_text('{"n": 22}') if change == "changed" else path.unlink()
    with pytest.raises(RunError, match=change):
        opened.check_unchanged()
    path.write_text('{"n": 333}')
    assert opened.fingerprint != source(tmp_path, path=path).fingerprint


def replace_unseen(path, text):
    """Write other text of the same length, and set the date back, as unpacking an archive does."""
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:  # the file system's clock is coarse
        path.write_text(text)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_another_file_of_the_same_size_and_date_is_noticed(tmp_path):
    save(tmp_path, {"a.txt": "cat"})
    opened = source(tmp_path, path=tmp_path)
    replace_unseen(tmp_path / "a.txt", "dog")
    assert source(tmp_path, path=tmp_path).fingerprint != opened.fingerprint
    with pytest.raises(RunError, match="changed"):
        opened.check_unchanged()


def test_so_is_another_table_or_reference(project):
    project.input([{"text": "cat"}, {"text": "dog"}])
    save(project.folder, {"styles.csv": "style\nold\n", "test.txt": "cat"})
    steps = [
        {"dedup": "{{ text }}", "against": {"path": "test.txt", "text": "{{ text }}"}},
        {"name": "style", "set": "styles[0].style"},
    ]
    project.run(steps=steps, tables={"styles": "styles.csv"})
    replace_unseen(project.folder / "styles.csv", "style\nnew\n")
    project.run()
    assert project.column("style") == ["new"]
    replace_unseen(project.folder / "test.txt", "dog")
    project.run()
    assert project.column("text") == ["cat"]


def test_a_table_that_is_replaced_while_the_input_is_indexed_is_noticed(project, monkeypatch):
    project.input([{"text": "cat"}])
    save(project.folder, {"styles.csv": "style\nold\n"})
    with monkeypatch.context() as patch:
        patch.setattr(
            "pipeline.runner.indexing.check_unchanged",
            lambda *_: replace_unseen(project.folder / "styles.csv", "style\nnew\n"),
        )
        with pytest.raises(RunError, match=r"styles\.csv changed"):
            project.run(
                steps=[{"name": "style", "set": "styles[0].style"}], tables={"styles": "styles.csv"}
            )
    project.run()
    assert project.column("style") == ["new"]


def test_files_whose_names_are_not_utf_8_stay_distinct(project):
    notes = project.folder / "notes"
    notes.mkdir()
    try:
        for name in b"\xb1.txt", b"\xb2.txt":
            (notes / os.fsdecode(name)).write_text("same")
    except OSError:
        pytest.skip("this file system takes only UTF-8 names")
    with (notes / os.fsdecode(b"\xb3.parquet")).open("wb") as file:
        pq.write_table(pa.table({"text": ["table"], "path": ["none"]}), file)
    (notes / os.fsdecode(b"\xb4.txt")).write_text("")
    project.run(input="notes", steps=[{"name": "one", "set": "1"}])
    assert project.column("path") == ["%B1.txt", "%B2.txt", "none"]
    assert "notes/%B4.txt" in str(project.rejected())


@pytest.mark.parametrize(
    ("pattern", "output", "expected"),
    [
        ("in/a.jsonl", "in/a.jsonl", True),
        ("in/a.jsonl", "in/b.jsonl", False),
        ("in/a.jsonl", "in", True),
        ("in", "in/deep/b.jsonl", True),
        ("in", "out/b.jsonl", False),
        ("in/*.jsonl", "in/b.jsonl", True),
        ("in/*.jsonl", "in/b.parquet", False),
        ("in/*.jsonl", "in/out/b.jsonl", False),
        ("**/*.jsonl", "out/b.jsonl", True),
    ],
)
def test_an_output_that_would_become_input_is_known_beforehand(tmp_path, pattern, output, expected):
    save(tmp_path, {"in/a.jsonl": "{}"})
    assert source(tmp_path, path=tmp_path / pattern).would_read(tmp_path / output) is expected


def test_far_dates_from_spark_do_not_wrap_around(tmp_path):
    far = pa.array([253402225200_000000, 400_000_000_000_000_000], pa.timestamp("us"))
    pq.write_table(
        pa.table({"at": far}), tmp_path / "a.parquet", use_deprecated_int96_timestamps=True
    )
    first, second = (row.columns["at"] for row in source(tmp_path, path=tmp_path).rows())
    assert first == datetime(9999, 12, 31, 3)
    assert plain(loads(dumps(second))).startswith("14645-")


def test_a_date_that_overflowed_in_spark_is_recovered(tmp_path):
    path, day, epoch = tmp_path / "a.parquet", 86_400 * 10**6, 2_440_588
    options = {"compression": None, "use_dictionary": False, "write_statistics": False}
    table = pa.table({"at": pa.array([0], pa.timestamp("us"))})
    pq.write_table(table, path, use_deprecated_int96_timestamps=True, **options)
    moment = 9_100_000_000_000_000_000
    days, rest = divmod(2**64 - moment - epoch * day, day)
    wrapped = struct.pack("<qi", -rest * 1000, -days)
    path.write_bytes(path.read_bytes().replace(struct.pack("<qi", 0, epoch), wrapped))
    assert next(source(tmp_path, path=path).rows()).columns["at"].value == moment


def test_files_that_disagree_on_a_type_declare_none_for_it(tmp_path):
    pq.write_table(pa.table({"a": [1], "b": [1], "c": [None]}), tmp_path / "1.parquet")
    pq.write_table(pa.table({"a": [2], "b": ["x"], "c": [0.5]}), tmp_path / "2.parquet")
    assert source(tmp_path, path=tmp_path).schema() == {"a": pa.int64(), "c": pa.float64()}


def test_a_saved_dataset_is_read_by_split(tmp_path):
    from datasets import Dataset, DatasetDict

    splits = {name: Dataset.from_dict({"n": [n, n + 1]}) for name, n in [("train", 1), ("test", 5)]}
    DatasetDict(splits).save_to_disk(tmp_path / "set", num_shards={"train": 2, "test": 1})

    def numbers(**spec):
        return [row.columns["n"] for row in source(tmp_path, **spec).rows()]

    assert numbers(path=tmp_path / "set") == [1, 2]
    assert numbers(dataset=str(tmp_path / "set"), split="test") == [5, 6]
    with pytest.raises(JobError, match="no split 'dev'"):
        numbers(dataset=str(tmp_path / "set"), split="dev")


@pytest.mark.parametrize("save_as", ["to_parquet", "save_to_disk"])
def test_what_datasets_stores_as_json_text_is_read_as_values(tmp_path, save_as):
    from datasets import Dataset, Features, Json, List, Value

    rows = [
        {"messages": [{"role": "user"}, {"tool_calls": [1]}], "o": {"x": "a", "t": "[1]"}},
        {"messages": None, "o": {"x": {"deep": 2}, "t": "{}"}},
    ]
    features = Features(messages=List(Json()), o={"x": Json(), "t": Value("string")})
    getattr(Dataset.from_list(rows, features), save_as)(path := str(tmp_path / "set.parquet"))
    opened = source(tmp_path, path=path)
    assert [row.columns for row in opened.rows()] == rows and not opened.schema()


def test_a_hub_dataset_is_streamed_at_its_commit(tmp_path, monkeypatch):
    import datasets
    import huggingface_hub

    save(tmp_path, {"hub/train.jsonl": "".join(json.dumps({"n": n}) + "\n" for n in range(300))})
    load, calls = datasets.load_dataset, []

    def load_locally(name, config, revision, streaming):
        calls.append((name, config, revision, streaming))
        return load(str(tmp_path / "hub"), streaming=streaming, cache_dir=str(tmp_path / "cache"))

    monkeypatch.setattr(datasets, "load_dataset", load_locally)
    monkeypatch.setattr(huggingface_hub, "dataset_info", lambda *_, **__: SimpleNamespace(sha="c1"))
    streamed = source(tmp_path, dataset="org/set", config="main")
    assert [(row.line, row.columns["n"]) for row in streamed.rows()] == list(
        enumerate(range(300), 1)
    )
    assert streamed.schema() == {"n": pa.int64()}
    assert calls == [("org/set", "main", "c1", True)]


def test_a_table_with_a_broken_row_is_refused(tmp_path):
    save(tmp_path, {"good.csv": "a\n1\n2\n", "bad.jsonl": "{}\n{oops\n"})
    assert read_table(tmp_path / "good.csv", Guesses()) == [{"a": "1"}, {"a": "2"}]
    with pytest.raises(JobError, match=r"bad\.jsonl:2"):
        read_table(tmp_path / "bad.jsonl", Guesses())


def test_the_size_of_a_table_is_limited(tmp_path, monkeypatch):
    monkeypatch.setattr("pipeline.inputs.sources.MAX_TABLE_ROWS", 2)
    save(tmp_path, {"a.jsonl": "{}\n" * 3})
    with pytest.raises(JobError, match="at most 2 rows"):
        read_table(tmp_path / "a.jsonl", Guesses())


def test_each_kind_of_guess_is_told_once(tmp_path):
    save(
        tmp_path, {f"{n}.csv": "a,b\n1,2\na,b\n" * 9 for n in range(9)} | {"z.csv": "T\n\na,b\n1,2"}
    )
    list((opened := source(tmp_path, path=tmp_path)).rows())
    assert opened.notices == [
        "0.csv:3: left out, as a repeat of the header. Likewise in 8 other files.",
        "z.csv:3: taken as the header, under a title of 1 line; "
        "if that is wrong, set `input.header`.",
    ]


@pytest.mark.parametrize("depth", [150, 600])
def test_a_json_cell_nested_too_deep_fails_its_row(tmp_path, depth):
    cells = pa.array(["[" * depth + "]" * depth, "[]"], pa.json_())
    pq.write_table(pa.table({"a": cells}), tmp_path / "a.parquet")
    deep, plain = source(tmp_path, path=tmp_path).rows()
    assert "nested deeper" in deep.error and plain.columns == {"a": []}


@pytest.mark.parametrize("pattern", ["**/*", "**", "**/**/*.csv"])
def test_a_file_that_a_glob_reaches_twice_is_read_once(tmp_path, pattern):
    save(tmp_path, {"a/b/deep.csv": "n\n1", "top.csv": "n\n2", "a/b/photo.png": ""})
    assert read_table(tmp_path / pattern, Guesses()) == [{"n": "1"}, {"n": "2"}]
    assert all("Skipped 1 " in told for told in source(tmp_path, path=tmp_path / pattern).notices)


@pytest.mark.parametrize(
    ("name", "rows_left", "expected"),
    [("id", 40, [*range(1, 81, 2)]), (None, 40, [None] * 40), ("id", 39, [None] * 39)],
)
def test_a_named_pandas_range_is_a_column_while_it_fits(tmp_path, name, rows_left, expected):
    frame = pd.DataFrame({"text": ["a"] * 40}, index=pd.RangeIndex(1, 81, 2, name=name))
    table = pa.Table.from_pandas(frame).slice(0, rows_left)
    pq.write_table(table, tmp_path / "in.parquet", row_group_size=7)
    rows = source(tmp_path, path=tmp_path / "in.parquet").rows()
    assert [row.columns.get("id") for row in rows] == expected
