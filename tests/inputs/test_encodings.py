import gzip
import json
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.feedback.errors import JobError
from pipeline.inputs import Guesses, read_table, reading
from tests.inputs.helpers import read, source

UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
PHRASES = ["crêpe", "Größe", "Где вокзал?", "你好", "ok 😀", "+AGE- ~{x~}", "<meta charset=cp1252>"]


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.lists(st.sampled_from(PHRASES), min_size=1, max_size=60), st.sampled_from(UNICODE))
def test_unicode_is_read_in_any_script(tmp_path_factory, phrases, encoding):
    text = "\n".join(["имя_name", *phrases, ""])
    rows = read(tmp_path_factory.getbasetemp(), "fuzz.csv", text.encode(encoding))
    assert rows == [{"имя_name": phrase} for phrase in phrases]


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(
    st.lists(st.sampled_from(PHRASES), min_size=1, max_size=9),
    st.integers(0, 9),
    st.sampled_from([b"caf\xe9", b"\x93a\x94", b"\xe4\xbd", b"\xcf\xf0\xe8\xe2\xe5\xf2" * 40]),
    st.sampled_from([b"", b"\xef\xbb\xbf"]),
)
def test_a_damaged_line_leaves_the_others_as_they_were(tmp_path_factory, phrases, at, damage, mark):
    rows = [{"a": phrase} for phrase in phrases]
    lines = [json.dumps(row, ensure_ascii=False).encode() for row in rows]
    lines.insert(at, b'{"a": "' + damage + b'"}')
    rows.insert(at, reading.NOT_TEXT)
    assert read(tmp_path_factory.getbasetemp(), "fuzz.jsonl", mark + b"\n".join(lines)) == rows


@pytest.mark.parametrize("zeros", [1, 40, 4096])
@pytest.mark.parametrize("text", PHRASES[:4])
def test_the_zeros_that_a_crash_leaves_do_not_make_a_file_utf_16(tmp_path, text, zeros):
    line = f'{{"a": "{text}"}}\n'.encode()
    rows = read(tmp_path, "a.jsonl", b"\0" * zeros + b"\n" + line * 5)
    assert rows == [reading.HAS_NUL, *[{"a": text}] * 5]


def test_a_named_encoding_yields_only_to_a_byte_order_mark(tmp_path):
    assert read(tmp_path, "a.csv", "dish\nÃ©\n".encode("cp1252"), encoding="cp1252") == [
        {"dish": "Ã©"}
    ]
    for marked in "utf-8-sig", "utf-16", "utf-32":
        content = "dish\ncrêpe\n".encode(marked)
        assert read(tmp_path, "a.csv", content, encoding="cp1252") == [{"dish": "crêpe"}]
    damaged = '{"a": "é"}\n'.encode("utf-8-sig") + b'{"a": "\xe9"}'
    assert read(tmp_path, "a.jsonl", damaged, encoding="cp1252") == [{"a": "é"}, reading.NOT_TEXT]


@pytest.mark.parametrize("saved_as", ["cp1252", *UNICODE])
@pytest.mark.parametrize("name", ["a.csv", "a.csv.gz"])
def test_a_table_is_in_the_named_encoding_unless_it_is_unicode(tmp_path, name, saved_as):
    content = ("style\n" + f"{'plain ' * 500}\n" * 100 + "naïve\n").encode(saved_as)
    (tmp_path / name).write_bytes(gzip.compress(content) if ".gz" in name else content)
    assert read_table(tmp_path / name, Guesses(), "cp1252")[-1] == {"style": "naïve"}


def test_an_ascii_table_is_read_beside_an_input_in_utf_16(tmp_path):
    (tmp_path / "a.csv").write_text("style\nplain\n")
    assert read_table(tmp_path / "a.csv", Guesses(), "utf-16-le") == [{"style": "plain"}]


def test_the_remedy_that_a_table_is_refused_with_works(project):
    project.write("in.csv", "dish\nsoup\n")
    (project.folder / "styles.csv").write_bytes("style\nnaïve\n".encode("cp1252"))
    keys = {"tables": {"styles": "styles.csv"}, "prompt": "{{ dish }} {{ styles[0].style }}"}
    with pytest.raises(JobError, match=r"styles.csv:2: not valid UTF-8.*encoding: cp1252"):
        project.run(input="in.csv", **keys)
    project.run(input={"path": "in.csv", "encoding": "cp1252"})
    project.run(input={"path": "in.csv", "encoding": "mac-roman"})
    assert project.prompts() == ["soup naïve", "soup naÔve"]


@pytest.mark.parametrize("encoding", [None, "cp1252"])
def test_a_file_is_not_held_whole_to_find_its_encoding(tmp_path, encoding):
    read(tmp_path, "a.jsonl", '{"a": 1}')  # imports are not the file's cost
    (tmp_path / "a.jsonl").write_text(f'{{"a": "{"x" * 20_000}"}}\n' * 1000)
    tracemalloc.start()
    try:
        count = sum(1 for _ in source(tmp_path, path=tmp_path, encoding=encoding).rows())
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert count == 1000 and peak < 8_000_000
