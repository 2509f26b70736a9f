"""The pieces of a row share its columns, so cost grows with the text and not with its square."""

import copy
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.records import keys, values
from pipeline.records.calls import merged
from pipeline.usercode.row_copy import copy_of

BOOK = "The red fox lives by the lake. " * 10_000
CLEAN = {"name": "clean", "set": "text | trim"}
SPLITS = {
    "chunk": [CLEAN, {"name": "piece", "chunk": "clean"}],
    "explode": [
        {"name": "clean", "set": "text | batch(2000) | map('join') | list"},
        {"name": "piece", "explode": "clean"},
    ],
    "nested": [CLEAN, {"name": "part", "chunk": "clean"}, {"name": "piece", "explode": "[part]"}],
}


@pytest.mark.parametrize("kind", SPLITS)
def test_a_text_is_encoded_and_stored_a_few_times_in_all(project, monkeypatch, kind):
    handled, dumps, loads = [], values.dumps, values.loads
    monkeypatch.setattr(values, "dumps", lambda x: handled.append(len(y := dumps(x))) or y)
    monkeypatch.setattr(values, "loads", lambda x: handled.append(len(x)) or loads(x))
    project.write("m.py", "def f(row):\n    return len(row['text'])")
    project.input([{"text": BOOK}])
    steps = [
        *SPLITS[kind],
        {"python": "m:f", "name": "f"},
        {"keep": "_meta.id.split('/')[1] | int > 99"},
    ]
    output = {"path": "out/rows.jsonl", "columns": ["piece", "f"]}
    assert sum(project.run(steps=steps, output=output)["rows"].values()) > 150
    assert set(project.column("f")) == {len(BOOK)}
    stored = sum(file.stat().st_size for file in project.run_folder.iterdir())
    assert stored < 10 * len(BOOK) and sum(handled) < 50 * len(BOOK)


def test_pieces_have_every_column_in_order_and_a_warning_says_what_that_costs(project):
    project.input([{"text": BOOK}])
    project.job(steps=SPLITS["nested"])
    for command in ("check", "run"):
        assert "whole of clean, text, which adds about 92 MB" in project.cli(command).stderr
    last = project.rows()[-1]
    assert list(last) == ["text", "clean", "part", "piece", "_meta"] and last["text"] == BOOK
    assert "repeats" not in project.cli("check", "--set", "output.columns=piece").stderr


@settings(derandomize=True, max_examples=50)
@given(st.dictionaries(st.text(), st.text() | st.integers(), max_size=20), st.integers(0, 20))
def test_a_rows_key_does_not_depend_on_what_it_shares(row, cut):
    shared, own = dict(list(row.items())[:cut]), dict(list(row.items())[cut:])
    key = keys.RowKeys("v")
    for layers in ([shared, own], [shared, {}], [shared, own], [shared, dict.fromkeys(own)], [row]):
        assert key(layers) == keys.digest(["v", merged(layers)])


@pytest.mark.parametrize(
    "read",
    [
        lambda row: row["qa"],
        lambda row: row.get("qa"),
        lambda row: row.pop("qa"),
        lambda row: row.popitem()[1],
        lambda row: row.setdefault("qa"),
        lambda row: next(iter(row.values())),
        lambda row: dict(row.items())["qa"],
        lambda row: {**row}["qa"],
        lambda row: (row | {})["qa"],
        lambda row: row.copy()["qa"],
        lambda row: copy.copy(row)["qa"],
    ],
)
def test_a_long_list_is_copied_for_a_function_only_when_it_reads_it(read):
    original = {"qa": {"all": [[n] for n in range(1000)]}}
    row = copy_of(original)
    assert dict.get(row, "qa") is original["qa"]
    read(row)["all"][0].clear()
    assert original["qa"]["all"][0] == [0]
    assert json.dumps(copy_of(original)) == json.dumps(original)
