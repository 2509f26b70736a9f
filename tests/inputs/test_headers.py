import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.feedback.errors import JobError
from tests.inputs.helpers import read, source


@pytest.mark.parametrize(
    ("text", "name", "cells"),
    [
        ("city\n\nRome\nPune\n", "city", ["Rome", "Pune"]),
        ("pet\n\ncat\ndog\n", "pet", ["cat", "dog"]),
        ("age\n\n41\n7\n", "age", ["41", "7"]),
        ("term\nmessages\nfrank\n", "term", ["messages", "frank"]),
        ("term\nask\n\nturns\ngo\n", "term", ["ask", "turns", "go"]),
        ('My towns\n""\nRome\n', "My towns", ["Rome"]),
        ("Cities\n\nname\nRome\n", "name", ["Rome"]),
        ("export\n\ntext\nA long day\n", "text", ["A long day"]),
        ("prompts\nprompt\nSay hello\n", "prompt", ["Say hello"]),
    ],
)
def test_the_header_of_one_column_is_guessed(tmp_path, text, name, cells):
    (tmp_path / "a.csv").write_text(text)
    opened = source(tmp_path, path=tmp_path)
    assert [row.columns for row in opened.rows()] == [{name: cell} for cell in cells]
    assert "set `input.header`" in opened.notices[0]


TITLES = st.sampled_from(["", "Sales", "prompt", 'The 5" disk, "open', "a,b,c", "x;y"])
CELLS = st.sampled_from(["prompt", "Rome", "7", "Why not?"])


@settings(derandomize=True, max_examples=50, deadline=None, database=None)
@given(
    st.lists(TITLES, max_size=4),
    st.sampled_from([1, 120]),
    st.integers(1, 3).flatmap(lambda n: st.lists(st.tuples(*[CELLS] * n), min_size=1, max_size=4)),
    st.sampled_from(",;\t"),
)
def test_a_given_header_is_taken_whatever_is_above_it(tmp_path_factory, titles, times, cells, gap):
    path, titles = tmp_path_factory.getbasetemp() / "fuzz.csv", titles * times
    names = ["Left", "Middle", "Right"][: len(cells[0])]
    path.write_text("\n".join([*titles, gap.join(names), "", *map(gap.join, cells)]))
    opened = source(path.parent, path=path, header=len(titles) + 1)
    assert [(row.line, row.columns) for row in opened.rows()] == [
        (line, dict(zip(names, row, strict=True)))
        for line, row in enumerate(cells, len(titles) + 3)
    ]
    assert not opened.notices


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ("Rome\nRome\nprompt\n", [["Rome"], ["Rome"], ["prompt"]]),
        ("1;a, b\n2;\n3;c\n", [["1", "a, b"], ["2", ""], ["3", "c"]]),
        ("Hi, you\nBye\nSo long\n", [["Hi, you"], ["Bye"], ["So long"]]),
        ("sep=|\na|b\n", [["a", "b"]]),
    ],
)
def test_with_no_header_columns_are_numbered(tmp_path, text, rows):
    assert read(tmp_path, "a.csv", text, header=False) == [
        {f"column_{number}": cell for number, cell in enumerate(row, 1)} for row in rows
    ]


@pytest.mark.parametrize(
    ("header", "message"),
    [
        (2, "in.csv:2: this line has no names, but `input.header`"),
        (9, "in.csv:9: the file ends before this line"),
        (10**30, "the file ends before this line"),
        (0, "input.header: expected the header's line, counted from 1"),
        (True, "input.header: expected the header's line"),
    ],
)
def test_a_header_that_is_not_there_is_refused(project, header, message):
    project.write("in.csv", "a\n\nb\nc\n")
    with pytest.raises(JobError, match=message):
        project.run(input={"path": "in.csv", "header": header}, prompt="Hi")


def test_changing_the_header_reads_the_input_again(project):
    project.write("in.csv", "Town\n\nRome\nPune\n")
    for header, kept in (None, 1), ("1", 2), (False, 3):
        summary = project.run(input={"path": "in.csv", "header": header}, prompt="{{ row }}")
        assert summary["rows"]["kept"] == kept


def test_a_header_for_an_input_with_no_table_is_remarked_on(tmp_path):
    (tmp_path / "a.jsonl").write_text("{}")
    assert "has no effect" in source(tmp_path, path=tmp_path, header=1).notices[0]
