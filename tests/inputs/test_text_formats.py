import csv
import gzip
import io
import json
import random
import re

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.feedback.errors import JobError
from pipeline.inputs import reading
from tests.inputs.helpers import read, source

ROWS = [
    {"id": "007", "question": "Café, or thé?", "note": "NA"},
    {"id": "008", "question": 'Say "hi"\ntwice', "note": ""},
    {"id": "009", "question": "a;b\tc|d", "note": "9007199254740993"},
]


def table(rows=ROWS, **dialect):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), **{"lineterminator": "\n", **dialect})
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
FILES = {
    "a.jsonl": LINES,
    "a.ndjson": LINES,
    "lines.json": LINES,
    "array.jsonl": json.dumps(ROWS, indent=1),
    "one-line.jsonl": json.dumps(ROWS),
    "indented.jsonl": "\n".join(json.dumps(row, indent=1) for row in ROWS),
    "a.json": json.dumps(ROWS),
    "wrapped.json": json.dumps({"tags": ["x"], "info": {}, "data": ROWS, "v": 1.5}, indent=1),
    "a.csv": table(),
    "A.CSV": table(delimiter=";"),
    "pipes.csv": table(delimiter="|"),
    "quoted.csv": table(quoting=csv.QUOTE_ALL),
    "declared.csv": "sep=;\n" + table(delimiter=";"),
    "title.csv": "Questions for week 3\n\n" + table(),
    "padded-title.csv": "Questions,,\n,,\n" + table() + ",,\n",
    "spaces.csv": table().replace("id,question,note", " id , question,note "),
    "a.tsv": table(delimiter="\t"),
}
SAVINGS = {
    "plain": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-unmarked": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank-lines": lambda text: (text + "\n \n\n").encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
    "zstd": lambda text: pa.compress(text.encode("utf-16"), "zstd", asbytes=True),
}


@pytest.mark.parametrize("name", FILES)
def test_every_way_of_saving_gives_the_same_rows(tmp_path, name):
    for saving, save in SAVINGS.items():
        suffix = {"gzip": ".gz", "zstd": ".ZST"}.get(saving, "")
        assert read(tmp_path, name + suffix, save(FILES[name])) == ROWS, saving


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ("prompt\nOne; two\nThree; four\n", [{"prompt": "One; two"}, {"prompt": "Three; four"}]),
        ("Week 3\nPrompt\nOne\n", [{"Prompt": "One"}]),
        ("Week 3\n\ntext\nOne\n", [{"text": "One"}]),
        ('a, b\n1, "x, y"\n2, z\n', [{"a": "1", "b": "x, y"}, {"a": "2", "b": "z"}]),
        ("word\nask\nprompt\ngo\n", [{"word": word} for word in ("ask", "prompt", "go")]),
        ("question\n\nWhat?\nWhy?\n", [{"question": "What?"}, {"question": "Why?"}]),
        ('word\n""\ncat\ndog\n', [{"word": "cat"}, {"word": "dog"}]),
        ("n,tag\n1,a|prompt\n2,b|c\n", [{"n": "1", "tag": "a|prompt"}, {"n": "2", "tag": "b|c"}]),
        ("Sales\nland,2020\nFR,1\n", [{"land": "FR", "2020": "1"}]),
        ("My poll\nid,Why?\n1,fun\n", [{"id": "1", "Why?": "fun"}]),
        ("Prompts\nprompt\nOne\n", [{"prompt": "One"}]),
        ("When?,Why?\nnow,fun\n", [{"When?": "now", "Why?": "fun"}]),
        (",text\n0,a\n1,b\n", [{"column_1": "0", "text": "a"}, {"column_1": "1", "text": "b"}]),
        ("a,b,\n1,2,\n3\n", [{"a": "1", "b": "2"}, {"a": "3", "b": ""}]),
        ('a\tb\n"Emma" in brief\t1\n', [{"a": '"Emma" in brief', "b": "1"}]),
        (
            "kind,text\nprompt,a\nreply,b\n",
            [{"kind": k, "text": t} for k, t in [("prompt", "a"), ("reply", "b")]],
        ),
    ],
)
def test_typed_tables(tmp_path, text, rows):
    assert read(tmp_path, "a.csv", text) == rows


def test_unquoted_commas_under_several_columns_fail_their_rows(tmp_path):
    rows = read(tmp_path, "a.csv", "id,text\n1,Hi, there\n2,Yes, sure\n3,No, thanks\n4,ok\n")
    assert all("put quotes around" in row for row in rows[:3])
    assert rows[3:] == [{"id": "4", "text": "ok"}]


@pytest.mark.parametrize("header", ["prompt", "text"])
def test_unquoted_commas_do_not_turn_a_row_into_the_header(tmp_path, header):
    rows = read(tmp_path, "a.csv", f"{header}\nOne, two\nThree, four\nFive, six\nSeven\n")
    assert all(header in row or "put quotes around" in row for row in rows)
    assert rows[-1] == {header: "Seven"}


@pytest.mark.parametrize(
    "text", ["Poll\nid,Why?\n1,a\n2,b\n", "a\nb\nprompt\nc\n", "a\n\nWhy?\nb\n"]
)
def test_a_first_line_that_may_be_a_title_is_told_of(tmp_path, text):
    (tmp_path / "a.csv").write_text(text)
    list((opened := source(tmp_path, path=tmp_path)).rows())
    assert opened.notices == ["a.csv:1: taken as the header; if it is a title, set `input.header`."]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"a": ', "not valid JSON"),
        (b"[1, 2]", "not a list"),
        (b"[INFO] started,", "not valid JSON"),
        (b'{"a": 1, "a": 2}', "appears twice"),
        (b'{"a": "caf\xe9"}', "encoding"),
        (b'{"a": "\\ud83d"}', "surrogate"),
        (b'{"a": ' + b"[" * 101 + b"]" * 101 + b"}", "nested deeper"),
        (b'{"a": ' + b"[" * 100_000, "nested deeper"),
        (b'{"a": ' + b"9" * 100_000 + b"}", "digits"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_line_costs_that_row_alone(tmp_path, line, cause):
    (tmp_path / "a.jsonl").write_bytes(line + b'\n\n{"a": 1}\n' + line + b'\n{"a": 2}')
    rows = list(source(tmp_path, path=tmp_path / "a.jsonl").rows())
    assert [(row.line, row.columns) for row in rows] == [
        (1, {}),
        (3, {"a": 1}),
        (4, {}),
        (5, {"a": 2}),
    ]
    assert cause in rows[0].error


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", 'a,b\n1,2\n3,"open\n4,5\n', "a.csv:3: a quote opens"),
        ("a.csv", "a,b,a\n1,2,3\n", "a.csv:1: 2 columns are named 'a'"),
        ("a.csv", b"a\nok\n" + b"caf\xe9\n" * 11, "a.csv:3: not valid UTF-8.*encoding"),
        ("a.csv", b"PK\x03\x04....", "Excel"),
        ("a.csv", "a,b\n", "holds no rows"),
        ("a.jsonl", "", "holds no rows"),
        ("a.jsonl", "one\ntwo\n", "no rows that can be read. a.jsonl:1"),
        ("a.jsonl.gz", gzip.compress(LINES.encode() * 99)[:-20], "cut short"),
        ("a.json", '[{"a": 1},\n{"a": 2}', "a.json:2: .*cut short"),
        ("a.json", '[{"a": 1},\n\n{"a": oops}]', "a.json:3: not valid JSON"),
        ("a.json", '{"train": [{"a": 1}], "test": [{"a": 2}]}', "train, test"),
        ("a.json", '{"prompt": {"0": "a", "1": "b"}}', 'orient="records"'),
        ("a.parquet", "text", "damaged, or not parquet"),
        ("a.txt", b"\x89PNG\r\n\x1a\n\0\0", "binary"),
        ("a.xls", "", "does not tell the format"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unreadable_file_is_refused_with_its_cause(tmp_path, name, content, message):
    with pytest.raises(JobError, match=message):
        read(tmp_path, name, content)


def test_a_named_encoding_is_used(tmp_path):
    assert read(tmp_path, "a.csv", table().encode("cp1252"), encoding="cp1252") == ROWS
    with pytest.raises(JobError, match="unknown"):
        read(tmp_path, "a.csv", table(), encoding="base64")


def test_one_conversation_is_a_row_and_not_a_list_of_rows(tmp_path):
    row = {"messages": [{"role": "user", "content": "Hi"}]}
    assert read(tmp_path, "a.json", json.dumps(row, indent=1)) == [row]


def test_a_document_with_a_list_in_it_is_a_row_or_the_guess_is_told(tmp_path):
    row = {"title": "T", "authors": [{"name": "x"}]}
    assert read(tmp_path, "a.json", json.dumps(row | {"text": "t"})) == [row | {"text": "t"}]
    (tmp_path / "a.json").write_text(json.dumps(row))
    list((opened := source(tmp_path, path=tmp_path / "a.json")).rows())
    assert opened.notices == ["a.json:1: the rows are taken from the list under 'authors'."]


def test_rows_know_the_line_on_which_they_start(tmp_path):
    for name, lines in [("a.csv", [2, 3, 5]), ("array.jsonl", [2, 7, 12])]:
        (tmp_path / name).write_text(FILES[name], "utf-8")
        assert [row.line for row in source(tmp_path, path=tmp_path / name).rows()] == lines


def test_the_size_of_a_row_is_limited(tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "MAX_ROW_SIZE", 100_000)
    long = json.dumps({"a": "x" * 100_001})
    assert read(tmp_path, "a.jsonl", f'{long}\n{{"a": 1}}\n') == [reading.TOO_LONG, {"a": 1}]
    cell = 'a\n"' + "line\n" * 60_000 + '"\n'
    for name, content in [("a.json", f"[{long}, {{}}]"), ("a.txt", long), ("a.csv", cell)]:
        with pytest.raises(JobError, match="longer than the limit"):
            read(tmp_path, name, content)


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
def test_a_run_of_blank_lines_is_limited(tmp_path, monkeypatch, name):
    monkeypatch.setattr(reading, "MAX_BLANK_LINES", 9)
    with pytest.raises(JobError, match=f"{name}:11: more than 9 blank lines"):
        read(tmp_path, name, "{}" + "\n" * 11)


@pytest.mark.parametrize("ordinary", [0, 700_000])
def test_a_decompression_bomb_is_refused_before_its_first_row(tmp_path, ordinary):
    path, first = tmp_path / "a.jsonl.zst", {"a": random.Random(0).randbytes(ordinary).hex()}
    parts = [f"{json.dumps(first)}\n".encode(), b'{"a":1}\n' * 2**20]
    head, bomb = (pa.compress(part, "zstd", asbytes=True) for part in parts)
    path.write_bytes(head + bomb * 1000)
    with pytest.raises(JobError, match="expands to more than"):
        next(source(tmp_path, path=path).rows())


TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff\x1a"), max_size=12)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=6,
)


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(
    st.lists(st.dictionaries(TEXT, JSON, max_size=3), min_size=1, max_size=4), st.integers(0, 60)
)
def test_a_json_array_reads_as_json_does_wherever_the_buffer_ends(tmp_path_factory, rows, offset):
    padding = " " * (2**16 - offset)
    assert read(tmp_path_factory.getbasetemp(), "fuzz.json", padding + json.dumps(rows)) == rows


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(
    st.lists(st.tuples(*[st.text('ab ,;|\t"\n', max_size=6)] * 2), min_size=1, max_size=5),
    st.sampled_from(",;\t|"),
)
def test_whatever_the_csv_module_writes_is_read_back(tmp_path_factory, cells, separator):
    rows = [{"id": str(n), "left": left, "right": right} for n, (left, right) in enumerate(cells)]
    assert (
        read(tmp_path_factory.getbasetemp(), "fuzz.csv", table(rows, delimiter=separator)) == rows
    )


CELLS = st.sampled_from(["prompt", "word", "A title", "1", "a, b", "a; b", "x|y", "Why?", ""])


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(st.integers(1, 3).flatmap(lambda n: st.lists(st.tuples(*[CELLS] * n), max_size=6)))
def test_no_line_of_a_table_is_left_out_in_silence(tmp_path_factory, records):
    path = tmp_path_factory.getbasetemp() / "fuzz.csv"
    with path.open("w") as file:
        csv.writer(file, lineterminator="\n").writerows(records)
    try:
        rows = list((opened := source(path.parent, path=path)).rows())
    except JobError:
        return
    told = " ".join(opened.notices)
    titles = int(re.search(r"title of (\d+)", f"{told} title of 0")[1])
    header, *rest = [cells for cells in records if any(cells)][titles:]
    assert len(rows) >= len(rest) - rest.count(header) * ("repeat of the header" in told)


@pytest.mark.parametrize("name", FILES)
def test_damage_never_raises_anything_but_a_message(tmp_path, name):
    chance = random.Random(name)
    for _ in range(60):
        data = bytearray(FILES[name].encode())
        for _ in range(chance.randint(1, 4)):
            at = chance.randrange(len(data) + 1)
            data[at : at + chance.randint(0, 9)] = chance.choices(b'{}[]",:;\n\\ \0\xff1e', k=2)
        try:
            assert any(isinstance(row, dict) for row in read(tmp_path, name, bytes(data)))
        except JobError as error:
            assert name in str(error)
