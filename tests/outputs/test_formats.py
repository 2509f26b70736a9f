import json
import os
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from uuid import UUID

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.outputs import DatasetInfo, OutputRow, writers
from pipeline.records import values
from tests.inputs.helpers import source
from tests.outputs.helpers import chat, load, records, write

# Each column's Arrow type, a value, and that value in JSONL.
TYPED = {
    "small": (pa.int8(), -3, -3),
    "big": (pa.uint64(), 2**64 - 1, 2**64 - 1),
    "half": (pa.float16(), 1.5, 1.5),
    "price": (pa.decimal128(6, 2), Decimal("1.50"), "1.50"),
    "blob": (pa.binary(), b"\xff\0", "/wA="),
    "day": (pa.date32(), date(2024, 2, 29), "2024-02-29"),
    "clock": (pa.time64("us"), time(7, 30), "07:30:00"),
    "nanos": (pa.timestamp("ns"), 1_000_000_001, "1970-01-01T00:00:01.000000001"),
    "zoned": (pa.timestamp("ms", "Asia/Tokyo"), 0, "1970-01-01T09:00:00+09:00"),
    "far": (pa.timestamp("ms"), 4 * 10**14, "14645-06-30T15:06:40.000"),
    "wait": (pa.duration("ns"), 90_000_000_001, "PT90.000000001S"),
    "uuid": (pa.uuid(), UUID(int=1).bytes, str(UUID(int=1))),
    "label": (pa.dictionary(pa.int8(), pa.string()), "a", "a"),
    "long": (pa.large_string(), "é", "é"),
    "vector": (pa.list_(pa.float32(), 2), [0.5, 1], [0.5, 1.0]),
    "map": (pa.map_(pa.int32(), pa.list_(pa.bool_())), [(1, [True])], {"1": [True]}),
    "nested": (pa.list_(pa.struct({"a": pa.int16()})), [{"a": None}], [{"a": None}]),
}


def test_input_types_pass_through_the_store_to_both_formats(tmp_path):
    table = pa.table({name: pa.array([v, v], kind) for name, (kind, v, _) in TYPED.items()})
    pq.write_table(table, tmp_path / "in.parquet")
    given = source(tmp_path, path=tmp_path / "in.parquet")
    rows = [values.loads(values.dumps(row.columns)) for row in given.rows()]
    facts = DatasetInfo(input_types=given.schema())

    write(tmp_path / "out.parquet", records(rows), facts)
    assert pq.read_table(tmp_path / "out.parquet").equals(pq.read_table(tmp_path / "in.parquet"))
    write(tmp_path / "out.jsonl", records(rows), facts)
    assert load(tmp_path / "out.jsonl") == [{name: case[2] for name, case in TYPED.items()}] * 2


def test_jsonl_is_strict_json_with_one_row_on_each_line(tmp_path):
    write(tmp_path / "a.jsonl", records([{"x": float("nan"), "t": "a\u2028b\x85\ud83d"}]))
    assert load(tmp_path / "a.jsonl") == [{"x": None, "t": "a\u2028b\x85\ud83d"}]


@pytest.mark.parametrize(
    ("early", "late", "expected"),
    [
        (None, "a", [None, "a"]),
        (1, 0.5, [1.0, 0.5]),
        ([], [1], [[], [1]]),
        ({"a": 1}, {"b": "x"}, [{"a": 1, "b": None}, {"a": None, "b": "x"}]),
        (1, "007", ["1", "007"]),
        (True, 2, ["true", "2"]),
        (0.5, 2**53 + 1, ["0.5", "9007199254740993"]),
        (1, 2**70, ["1", str(2**70)]),
        ({}, {}, ["{}", "{}"]),
        ({"a": [1], "b": 1}, {"a": "x", "b": 2}, [{"a": "[1]", "b": 1}, {"a": "x", "b": 2}]),
    ],
)
def test_a_later_row_of_another_type_loses_nothing(tmp_path, monkeypatch, early, late, expected):
    monkeypatch.setattr(writers, "_GROUP_ROWS", 1)
    written = write(tmp_path / "a.parquet", records([{"x": early}, {"x": late, "new": 1}]))
    assert pq.read_table(tmp_path / "a.parquet").to_pydict() == {"x": expected, "new": [None, 1]}
    assert bool(written.notices) == (isinstance(expected[0], str) or late == {"a": "x", "b": 2})


def test_a_schema_types_a_column_that_holds_no_example(tmp_path):
    schema = {
        "properties": {
            "tags": {"type": "array", "items": {"$ref": "#/$defs/tag"}},
            "score": {"type": "number"},
            "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
            "parent": {"$ref": "#"},
        },
        "$defs": {"tag": {"type": ["integer", "null"]}},
    }
    facts = DatasetInfo(step_schemas={"qa": schema})
    for rows in [{"qa": {"tags": [], "score": 1, "note": None}}], []:
        write(tmp_path / "a.parquet", records(rows), facts)
        kind = pq.read_schema(tmp_path / "a.parquet").field("qa").type
        assert [field.type for field in kind][:3] == [pa.list_(pa.int64()), "double", "string"]


SCALARS = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False)
    | st.text(st.characters(), max_size=3)
    | st.binary(max_size=2)
    | st.decimals(allow_nan=False)
    | st.datetimes(timezones=st.sampled_from([None, UTC]))
    | st.dates()
    | st.timedeltas(timedelta(-999), timedelta(999))
)
VALUES = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=4,
)


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(st.lists(VALUES, min_size=1, max_size=3))
def test_any_values_can_be_stored_and_written(tmp_path_factory, cells):
    stored = values.loads(values.dumps(cells))
    assert stored == cells and values.to_json(stored) == values.to_json(cells)
    assert json.loads(values.to_json(cells)) == json.loads(json.dumps(values.plain(cells)))
    path = tmp_path_factory.getbasetemp() / "fuzz.parquet"
    write(path, records([{"x": cell} for cell in cells]))
    assert pq.read_table(path)["x"].is_null().to_pylist() == [cell is None for cell in cells]


def test_identity_ignores_key_order_but_not_type():
    assert values.canonical({"a": 1, "b": [{"c": 2, "d": 3}]}) == values.canonical(
        {"b": [{"d": 3, "c": 2}], "a": 1}
    )
    moment = datetime(2024, 1, 1)
    assert len({values.canonical(v) for v in (1, 1.0, "1", True, moment, moment.isoformat())}) == 6


@pytest.mark.parametrize(
    ("options", "answer"),
    [
        ({}, {"content": "2"}),
        ({"reasoning": True}, {"content": "2", "reasoning_content": "Hm."}),
        (
            {"reasoning": True, "reasoning_field": "inline"},
            {"content": "<think>\nHm.\n</think>\n\n2"},
        ),
    ],
)
def test_chat(tmp_path, options, answer):
    said = [{"role": "user", "content": "1+1"}, {"role": "assistant", "content": "2"}]
    parts = chat(said, "Hm." if options else None)
    record = OutputRow({"topic": "sums", "other": 1}, parts=parts)
    write(tmp_path / "set", [record], format="chat", columns=["topic"], **options)
    messages = [{"role": "user", "content": "1+1"}, {"role": "assistant", **answer}]
    assert load(tmp_path / "set/train.jsonl") == [{"messages": messages, "topic": "sums"}]


@pytest.mark.parametrize(
    ("output", "file", "kept"),
    [
        ("out.parquet", "out.parquet", 2),
        ("out.parquet", "out.parquet", 0),
        ({"path": "out", "format": "parquet"}, "out/train.parquet", 2),
    ],
)
def test_parquet_is_written_in_a_folder_whose_name_is_not_utf_8(
    project, monkeypatch, output, file, kept
):
    # Pytest's workers cannot pass such a name on in a captured log.
    monkeypatch.setattr("pipeline.runner.log.log.disabled", True)
    folder = project.folder / os.fsdecode(b"caf\xe9")
    try:
        folder.mkdir()
    except OSError:
        pytest.skip("this file system takes only UTF-8 names")
    project.file = folder / "job.yaml"
    project.input([{"n": 0}, {"n": 1}], folder / "in.jsonl")
    project.run(model=None, steps=[{"keep": f"n < {kept}"}], output=output)
    with (folder / file).open("rb") as written:
        assert pq.read_metadata(written).num_rows == kept
