"""`output.columns` as a mapping of new names to expressions."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest


def output(columns, path="out/rows.jsonl", **keys):
    return {"path": path, "columns": columns, **keys}


def test_columns_are_renamed_and_computed_in_order_without_generating_again(project):
    project.input([{"prompt": "[[say a b]]", "note": "{{ 1 }}"}, {"prompt": "[[say c]]"}])
    project.run()
    columns = {
        "answer": "response",
        "words": "_meta.response.completion_tokens",
        "prompt": "{{ response }}!",
        "remark": "Note",
    }
    assert project.generated(output=output(columns)) == 0
    assert [list(row.items()) for row in project.rows()] == [
        [("answer", "a b"), ("words", 2), ("prompt", "a b!"), ("remark", "{{ 1 }}")],
        [("answer", "c"), ("words", 1), ("prompt", "c!"), ("remark", None)],
    ]
    project.job(output=output({"answer": "response | upper"}))
    assert project.cli("export").exit_code == 0
    assert project.rows() == [{"answer": "A B"}, {"answer": "C"}]


def test_a_renamed_column_keeps_its_parquet_type_and_a_computed_one_has_its_own(project):
    table = pa.table({"prompt": ["Hi"], "size": pa.array([2], pa.int8())})
    pq.write_table(table, project.folder / "in.parquet")
    columns = {"count": "size", "size": "size | float"}
    project.run(input="in.parquet", output=output(columns, "out/rows.parquet"))
    assert pq.read_schema(project.folder / "out/rows.parquet").types == [pa.int8(), pa.float64()]


def test_computed_columns_stand_beside_a_conversation(project):
    project.input(["[[say Ho]]"])
    project.run(output=output({"size": "response | length"}, "out/rows", format="chat"))
    (row,) = project.rows("out/rows/train.jsonl")
    assert (list(row), row["size"]) == (["messages", "size"], 2)


def test_a_row_whose_column_cannot_be_computed_fails_with_the_cause(project):
    project.input([{"prompt": "Hi", "size": 2}, {"prompt": "Hi", "size": 0}])
    project.run(output=output({"share": "1 / size"}), run={"max_error_rate": 1})
    assert project.rows() == [{"share": 0.5}]
    assert "division by zero" in project.rejected()[0]["reason"]


@pytest.mark.parametrize(
    ("written", "message"),
    [
        (output({"a": "respnse"}), "output.columns.a: respnse is undefined; did you mean response"),
        (output({"a": "response |"}), "output.columns.a: "),
        (output({}), "output.columns: "),
        (output({"messages": "prompt"}, "out/a", format="chat"), "set it with output.messages"),
        (output({"a": "prompt"}, format="openai-batch"), "takes no columns"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_generated(project, written, message):
    project.input(["Hi"])
    project.job(output=written)
    result = project.cli("run")
    assert result.exit_code and message in " ".join(result.stderr.split())
    assert not project.requests()
