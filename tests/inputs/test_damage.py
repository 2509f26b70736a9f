"""A file is read whole or stops the job, and one damaged line costs that line."""

import gzip
import io
import json
import random
import tracemalloc
from contextlib import suppress
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline.feedback.errors import JobError
from pipeline.inputs import Guesses, arrow_rows, read_table
from tests.inputs.helpers import read, source

ROWS = [{"id": str(n), "text": f"tea {n}"} for n in range(300)]
CSV = "id,text\n" + "".join(f"{row['id']},{row['text']}\n" for row in ROWS)
JSONL = "".join(json.dumps(row) + "\n" for row in ROWS)
TABLE = pa.Table.from_pylist(ROWS)


def parquet(table=TABLE, **options):
    file = io.BytesIO()
    pq.write_table(table, file, **options)
    return file.getvalue()


def arrow(table=TABLE, new=pa.ipc.new_stream, rows=100):
    file = io.BytesIO()
    with new(file, table.schema) as writer:
        writer.write_table(table, rows)
    return file.getvalue()


@pytest.mark.parametrize("at", [0, 150, 299])
@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
@pytest.mark.parametrize(
    ("encoding", "damage"),
    [
        ("utf-8", b"\xe9"),
        ("cp1252", b"\x81"),
        ("shift_jis", b"\xff"),
        ("utf-16-le", b"\x00\xd8"),
    ],
)
def test_a_bad_byte_costs_its_row(tmp_path, name, at, encoding, damage):
    content = (CSV if name == "a.csv" else JSONL).replace(f"tea {at}", "tea #", 1).encode(encoding)
    rows = read(tmp_path, name, content.replace("#".encode(encoding), damage), encoding=encoding)
    assert f"not valid {encoding}" in rows.pop(at).lower()
    assert rows == ROWS[:at] + ROWS[at + 1 :]


def test_a_damaged_record_names_the_line_on_which_it_starts(tmp_path):
    (tmp_path / "a.csv").write_bytes(b'a,b\n1,"x\ncaf\xe9"\n2,\0\n3,' + b"tea " * 50)
    rows = list(source(tmp_path, path=tmp_path).rows())
    assert [(row.line, bool(row.error)) for row in rows] == [(2, True), (4, True), (5, False)]


def zeroed(content, at):
    return content[:at] + bytes(40) + content[at + 40 :]


UNREADABLE = {
    "another-encoding.csv": CSV.replace("tea", "thé").encode("cp1252"),
    "header.csv": CSV.replace("text", "thé").encode("cp1252"),
    "late-header.csv": ("\n" * 300 + CSV).encode(),
    "open-quote.csv": CSV.replace("tea 0", '"tea').encode(),
    "closed-later.csv": CSV.replace("tea 0", '"tea').replace("tea 99\n", '"tea"\n').encode(),
    "inches.csv": CSV.replace("tea 0", '"tea').replace("tea 99\n", '5"\n').encode(),
    "wider.csv": b'a,b\nx,"open\ny,z\ny,z\ny,",z"\n',
    "lost-byte.jsonl": JSONL.encode("utf-16")[:4000] + JSONL.encode("utf-16")[4001:],
    "first-item.json": json.dumps(ROWS).replace('"0"', "oops", 1).encode(),
    "cut.jsonl.gz": gzip.compress(JSONL.encode())[:-30],
    "cut.csv.zst": pa.compress(CSV.encode(), "zstd", asbytes=True)[:-30],
    "magic.jsonl.gz": b"?" + gzip.compress(JSONL.encode())[1:],
    "nothing.jsonl.gz": b"",
    "cut.parquet": parquet()[:-30],
    "first-group.parquet": zeroed(parquet(row_group_size=100), 4),
    "checksum.parquet": parquet(compression=None, write_page_checksum=True).replace(
        b"ea 7", b"eb 7"
    ),
    "cut.arrow": arrow(new=pa.ipc.new_file)[:-30],
    "between-batches.arrow": arrow(TABLE[:200])[:-8],
    "nothing.arrow": b"",
}


@pytest.mark.parametrize("name", UNREADABLE)
def test_a_table_that_cannot_be_read_whole_stops_the_job_among_others_too(tmp_path, name):
    (tmp_path / "a.csv").write_text(CSV)
    (tmp_path / name).write_bytes(UNREADABLE[name])
    with pytest.raises(JobError, match=f"^{name}"):
        list(source(tmp_path, path=tmp_path).rows())
    with pytest.raises(JobError, match=name):
        read_table(tmp_path, Guesses())


def test_text_under_a_compressed_name_is_read(tmp_path):
    assert read(tmp_path, "a.jsonl.gz", JSONL) == ROWS


def test_a_cell_that_may_hold_swallowed_rows_is_told_of(tmp_path):
    (tmp_path / "a.tsv").write_text('q\ta\nWho?\t"Me\nWhy?\tSo\nHow?\tThus"\n')
    (tmp_path / "b.csv").write_text('id,text\n1,"Well\nyes, sure\nno, thanks"\n')
    opened = source(tmp_path, path=tmp_path)
    assert len(list(opened.rows())) == 2
    assert opened.notices == [
        "a.tsv:2: a quoted cell holds lines that look like rows; check its closing quote."
    ]


@pytest.mark.parametrize("content", [parquet(), arrow(), arrow(new=pa.ipc.new_file)], ids=len)
def test_no_flipped_bit_loses_a_row_of_a_binary_table_in_silence(tmp_path, content):
    dice = random.Random(0)
    for _ in range(60):
        damaged = bytearray(content)
        damaged[dice.randrange(len(content))] ^= 1 << dice.randrange(8)
        with suppress(JobError):
            assert len(read(tmp_path, "a.arrow", bytes(damaged))) == len(ROWS)


@pytest.mark.parametrize("content", [parquet(compression=None), arrow()], ids=len)
def test_a_bad_byte_in_a_binary_table_costs_its_row(tmp_path, content):
    rows = read(tmp_path, "a.arrow", content.replace(b"tea 150", b"t\xe9a 150"))
    assert "column 'text'" in rows.pop(150)
    assert rows == ROWS[:150] + ROWS[151:]


def test_a_hub_dataset_that_breaks_off_stops_the_job(tmp_path, monkeypatch):
    import datasets
    import huggingface_hub

    def rows():
        yield from ROWS[:64]
        raise ConnectionError("reset")

    splits = {"train": datasets.IterableDataset.from_generator(rows)}
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: splits)
    monkeypatch.setattr(huggingface_hub, "dataset_info", lambda *_, **__: SimpleNamespace(sha="c1"))
    with pytest.raises(JobError, match=r"org/set broke off after row \d+: reset"):
        list(source(tmp_path, dataset="org/set").rows())


LARGE = "word " * 20_000
REPEATED = pa.table({"a": pa.DictionaryArray.from_arrays([0] + [1] * 200, ["small", LARGE])})


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", lambda: ("a\n" + f"{LARGE}\n" * 201).encode()),
        ("a.arrow", lambda: arrow(pa.table({"a": [LARGE] * 201}), rows=None)),
        ("dictionary.arrow", lambda: arrow(REPEATED, rows=None)),
        ("a.parquet", lambda: parquet(REPEATED, store_schema=False)),
    ],
)
def test_a_reader_holds_a_few_large_rows_at_a_time(tmp_path, monkeypatch, name, content):
    monkeypatch.setattr(arrow_rows, "_BATCH_BYTES", 2**19)
    monkeypatch.setattr("pipeline.inputs.table_rows._SAMPLE_SIZE", 2**19)
    read(tmp_path, name, CSV if name == "a.csv" else parquet())  # imports are not the file's cost
    (tmp_path / name).write_bytes(content())
    tracemalloc.start()
    try:
        count = sum(1 for _ in source(tmp_path, path=tmp_path).rows())
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert count == 201 and peak < 50 * len(LARGE)
