"""Parquet and Arrow files. A row's number stands for its line."""

from __future__ import annotations

import json
import mmap
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from pipeline.inputs import reading
from pipeline.inputs.reading import Entry, Unreadable
from pipeline.records.values import Columns, Value

READ_ROWS = 32  # asked for at a time, since their size is not known until they are read

_BATCH_ROWS = 1024
_BATCH_BYTES = 8 * 2**20
_AS_BYTES = {pa.string(): pa.binary(), pa.large_string(): pa.large_binary()}
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"
_BAD_VALUE = re.compile("UTF8|precision|acceptable range|whole number of days")
_DAY = 86_400 * 10**6
_SPARK_OVERFLOW = 2**63 - 2_440_588 * _DAY  # it adds the Julian day of 1970, in microseconds
_UNSIGNED_ERROR = (2**32 * _DAY + 2**64 // 1000) % 2**64


def read(path: Path) -> Iterator[Entry]:
    with _open(path) as (_, batches):
        yield from entries(batches)


def types(path: Path) -> dict[str, pa.DataType]:
    with _open(path) as (schema, _):
        return declared(schema)


def declared(schema: pa.Schema) -> dict[str, pa.DataType]:
    """The type of each column whose values keep it."""
    return {field.name: field.type for field in schema if not _holds_json(field.type)}


def _holds_json(kind: pa.DataType) -> bool:
    """`datasets` stores objects whose keys differ, such as messages, as JSON text."""
    return "arrow.json" in str(kind)


def _with_values(row: Columns, encoded: list[pa.Field]) -> Columns | str:
    row |= {field.name: _decoded(row[field.name], field.type) for field in encoded}
    return reading.TOO_DEEP if reading.is_too_deep(row) else row


def _decoded(value: Value, kind: pa.DataType) -> Value:
    if value is None or not _holds_json(kind):
        return value
    if isinstance(value, str):
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            return value
    if isinstance(value, list):
        return [_decoded(item, kind.value_type) for item in value]
    if not isinstance(value, dict):
        return value
    if pa.types.is_map(kind):
        return {key: _decoded(item, kind.item_type) for key, item in value.items()}
    return {key: _decoded(item, kind.field(key).type) for key, item in value.items()}


def entries(batches: Iterable[pa.RecordBatch]) -> Iterator[tuple[int, Columns | str]]:
    number = 0
    for whole in batches:
        # Asking for dictionaries slows every column, so only where there is a map.
        maps = "strict" if any("map<" in str(kind) for kind in whole.schema.types) else None
        for batch in _slices(whole):
            try:
                rows = batch.to_pylist(maps_as_pydicts=maps)
            except (ValueError, OverflowError, KeyError):
                rows = [_row(batch, index, maps) for index in range(batch.num_rows)]
            encoded = [field for field in batch.schema if _holds_json(field.type)]
            if encoded:
                rows = [row if isinstance(row, str) else _with_values(row, encoded) for row in rows]
            yield from enumerate(rows, number + 1)
            number += len(rows)


def _slices(whole: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    """Parts that are small enough to be turned into Python's values at once."""
    start = 0
    while start < whole.num_rows:
        batch = whole.slice(start, _BATCH_ROWS)
        while batch.num_rows > 1 and _unpacked_size(batch) > _BATCH_BYTES:
            batch = batch.slice(0, batch.num_rows // 2)
        yield batch
        start += batch.num_rows


def _unpacked_size(batch: pa.RecordBatch) -> int:
    """A dictionary holds a value once, and every row may repeat it."""
    packed = sum(column.nbytes for column in batch.columns if "dictionary<" in str(column.type))
    size: int = batch.nbytes + packed * batch.num_rows
    return size


def _row(batch: pa.RecordBatch, index: int, maps: str | None) -> Columns | str:
    row = {}
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        try:
            row[name] = column[index].as_py(maps_as_pydicts=maps)
        except (ValueError, OverflowError, KeyError) as error:
            if not (pa.types.is_timestamp(column.type) or pa.types.is_date32(column.type)):
                return f"column {name!r} cannot be read: {error}"
            row[name] = column[index]  # outside the years 1 to 9999
    return row


@contextmanager
def _open(path: Path) -> Iterator[tuple[pa.Schema, Iterable[pa.RecordBatch]]]:
    with path.open("rb") as file:
        magic = file.read(6)
    kind = "parquet" if magic.startswith(b"PAR1") or ".parq" in path.name.lower() else "Arrow"
    try:
        with pa.OSFile(os.fsencode(path)) as file:
            if kind == "parquet":
                parquet = _parquet(file)
                schema = parquet.schema_arrow
                batches = _parquet_batches(parquet)
                for name, numbers in _range_indexes(parquet):
                    schema = schema.append(pa.field(name, pa.int64()))
                    batches = _with_column(batches, name, numbers)
            else:
                schema, batches = _ipc(path, magic)
            if len(set(schema.names)) < len(schema.names):
                twice = max(schema.names, key=schema.names.count)
                raise Unreadable(f"two columns are named {twice!r}; rename one")
            yield schema, batches
    except (pa.ArrowException, OSError, UnicodeError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise Unreadable(f"damaged, or not {kind}: {cause}") from None


def _ipc(path: Path, magic: bytes) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
    """The file is mapped, since its writer may have put all of it in one batch."""
    if not magic:
        raise Unreadable("the file is empty")
    with path.open("rb") as file:  # in pyarrow 24, `OSFile.fileno` fails
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    source = pa.BufferReader(mapped)
    if magic == b"ARROW1":
        reader = pa.ipc.open_file(source)
        wholes = map(reader.get_batch, range(reader.num_record_batches))
    else:
        reader = wholes = pa.ipc.open_stream(source)

    def batches() -> Iterator[pa.RecordBatch]:
        for whole in wholes:
            _check_offsets(whole)
            for batch in _slices(whole):
                yield batch
                mapped.madvise(mmap.MADV_DONTNEED)
        # A stream that is cut between two batches reads as a shorter one.
        is_ended = source.tell() == len(mapped) and mapped[-8:] == _END_OF_STREAM
        if magic.startswith(_END_OF_STREAM[:4]) and not is_ended:
            raise Unreadable("the Arrow stream is damaged or cut short")

    return reader.schema, batches()


def _check_offsets(batch: pa.RecordBatch) -> None:
    """Arrow trusts a file's offsets, and one that is damaged would crash the process."""
    batch.validate()
    for column in batch.columns:
        if pa.types.is_string(column.type) or pa.types.is_large_string(column.type):
            column = column.view(_AS_BYTES[column.type])  # so that its text is not read yet
        try:
            column.validate(full=True)
        except pa.ArrowInvalid as error:
            if not _BAD_VALUE.search(str(error)):  # which concerns its row alone
                raise


def _parquet(file: pa.NativeFile) -> pq.ParquetFile:
    """Open it so that Spark's far dates, which wrap around as nanoseconds, come out right."""
    options = {"pre_buffer": False, "buffer_size": 2**20, "page_checksum_verification": True}
    coarse = pq.ParquetFile(file, coerce_int96_timestamp_unit="us", **options)
    legacy = _int96_columns(coarse)
    for batch in coarse.iter_batches(columns=legacy) if legacy else ():
        for column in batch.columns:
            if pa.types.is_timestamp(column.type):
                furthest = pc.max(pc.abs(column.cast(pa.int64()))).as_py() or 0
                if furthest >= 2**63 // 1000:
                    return coarse
    return pq.ParquetFile(file, **options)


def _range_indexes(parquet: pq.ParquetFile) -> Iterator[tuple[str, range]]:
    """pandas stores an index that counts evenly, such as ids from 1, only as a note."""
    schema = parquet.schema_arrow
    with suppress(KeyError, TypeError, ValueError):  # there is no such note
        for index in schema.pandas_metadata["index_columns"]:
            name = index["name"]
            numbers = range(index["start"], index["stop"], index["step"])
            is_current = len(numbers) == parquet.metadata.num_rows  # a filter keeps the old note
            if isinstance(name, str) and name not in schema.names and is_current:
                yield name, numbers


def _with_column(
    batches: Iterable[pa.RecordBatch], name: str, numbers: range
) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        yield batch.append_column(name, pa.array(numbers[: batch.num_rows], pa.int64()))
        numbers = numbers[batch.num_rows :]


def _int96_columns(parquet: pq.ParquetFile) -> list[str]:
    return [column.path for column in parquet.schema if column.physical_type == "INT96"]


def _parquet_batches(parquet: pq.ParquetFile) -> Iterator[pa.RecordBatch]:
    coarse = {field.name for field in parquet.schema_arrow if field.type == pa.timestamp("us")}
    legacy = coarse.intersection(_int96_columns(parquet))
    for index in range(parquet.num_row_groups):
        group = parquet.metadata.row_group(index)
        if not group.num_rows:
            continue
        if group.total_byte_size // group.num_rows > reading.MAX_ROW_SIZE:
            raise Unreadable(reading.TOO_LONG)
        rows = 0
        for batch in parquet.iter_batches(1, [index], use_threads=False):
            # The stored size says little: a repeated value is stored once, and rows differ.
            fitting = _BATCH_BYTES * batch.num_rows // max(batch.nbytes, 1)
            parquet.reader.set_batch_size(max(1, min(READ_ROWS, fitting)))
            rows += batch.num_rows
            for name in legacy:
                column = batch.schema.get_field_index(name)
                batch = batch.set_column(column, name, _unwrapped(batch[name]))
            yield batch
        if rows != group.num_rows:
            raise Unreadable(f"damaged: a group of {group.num_rows:,} rows gives {rows:,}")


def _unwrapped(column: pa.Array) -> pa.Array:
    """Past the year 287,000 Spark writes a negative day and time. Arrow reads both as unsigned."""
    read = column.cast(pa.int64())
    signed = pc.subtract(read, _UNSIGNED_ERROR)  # wraps around, as Spark's sum did
    return pc.if_else(pc.greater(signed, _SPARK_OVERFLOW), signed, read).cast(column.type)
