"""Lines into JSONL or parquet files. A writer takes every split, so that they share one schema."""

from __future__ import annotations

import os
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from pipeline.outputs.contents import DatasetInfo
from pipeline.outputs.features import Features
from pipeline.records import values
from pipeline.records.values import Columns, Value

if TYPE_CHECKING:
    import pyarrow as pa
    import pyarrow.parquet as pq

SHARD_ROWS = 100_000
SHARD_BYTES = 256 * 2**20
_GROUP_ROWS = 5_000
_GROUP_BYTES = 16 * 2**20

Lines = Iterable[tuple[str, Columns]]  # each with its split


@dataclass
class Shards:
    """Names the files of each split in a folder, and starts a new one when the last is full."""

    folder: Path
    suffix: str
    numbered: bool
    files: dict[str, list[Path]] = field(default_factory=dict)
    rows: Counter[str] = field(default_factory=Counter)
    _filled: dict[str, tuple[int, int]] = field(default_factory=dict)

    def place(self, split: str, rows: int, size: int) -> Path:
        files = self.files.setdefault(split, [])
        held_rows, held_size = self._filled.get(split, (0, 0))
        if not files or (self.numbered and (held_rows >= SHARD_ROWS or held_size >= SHARD_BYTES)):
            files.append(self.folder / f"{split}-{len(files):05}{self.suffix}")
            held_rows = held_size = 0
        self._filled[split] = held_rows + rows, held_size + size
        self.rows[split] += rows
        return files[-1]

    def finalize_names(self) -> None:
        """Give a lone file its split's name, and several a folder that pyarrow reads as a table."""
        for split, files in self.files.items():
            if len(files) == 1:
                files[0] = files[0].rename(self.folder / f"{split}{self.suffix}")
            else:
                (self.folder / split).mkdir()
                files[:] = [file.rename(self.folder / split / file.name) for file in files]


def write_jsonl(lines: Lines, shards: Shards, features: Features | None) -> None:
    with ExitStack() as stack:
        current: dict[str, tuple[Path, BinaryIO]] = {}
        for split, line in lines:
            data = (values.to_json(line) + "\n").encode()
            path = shards.place(split, 1, len(data))
            if split not in current or current[split][0] is not path:
                if split in current:
                    current[split][1].close()
                current[split] = path, stack.enter_context(path.open("wb", buffering=2**20))
            current[split][1].write(data)
            if features:
                features.add(line, len(data))


def write_parquet(lines: Lines, shards: Shards, info: DatasetInfo, names: list[str]) -> list[str]:
    """Returns the columns that had to become text. `names` are the columns if there is no row."""
    table = TableBuilder(info)
    # The last row can change a type, so rows wait on disk until all have been seen.
    with tempfile.TemporaryFile(dir=shards.folder) as spool, ExitStack() as stack:
        groups = []
        for split, rows, packed in _row_groups(lines):
            table.see(rows)
            groups.append((split, spool.write(packed)))
        spool.seek(0)
        current: dict[str, tuple[Path, pq.ParquetWriter]] = {}
        closers: dict[str, ExitStack] = defaultdict(lambda: stack.enter_context(ExitStack()))
        for split, size in groups:
            batch = table.batch(values.loads(spool.read(size)))
            path = shards.place(split, batch.num_rows, size)
            if split not in current or current[split][0] is not path:
                closers[split].close()  # the split's full shard
                writer = closers[split].enter_context(_parquet_writer(path, batch.schema))
                current[split] = path, writer
            current[split][1].write_table(batch)
    if not groups and not shards.numbered:
        table.see([dict.fromkeys(names)])
        empty = table.batch([])
        with _parquet_writer(shards.place("train", 0, 0), empty.schema) as writer:
            writer.write_table(empty)
    return table.mixed()


@contextmanager
def _parquet_writer(path: Path, schema: pa.Schema) -> Iterator[pq.ParquetWriter]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    # Given a path as text, pyarrow refuses one that is not UTF-8.
    with pa.OSFile(os.fsencode(path), "wb") as file, pq.ParquetWriter(file, schema) as writer:
        yield writer


def _row_groups(lines: Lines) -> Iterator[tuple[str, list[Columns], bytes]]:
    waiting: dict[str, list[Columns]] = defaultdict(list)
    sizes: Counter[str] = Counter()
    for split, line in lines:
        waiting[split].append(line)
        sizes[split] += len(values.dumps(line))
        if len(waiting[split]) >= _GROUP_ROWS or sizes[split] >= _GROUP_BYTES:
            rows, sizes[split] = waiting.pop(split), 0
            yield split, rows, values.dumps(rows)
    for split, rows in waiting.items():
        yield split, rows, values.dumps(rows)


class TableBuilder:
    """The output's columns. One keeps the input's type for as long as its values fit that."""

    def __init__(self, info: DatasetInfo) -> None:
        from pipeline.outputs.arrow_types import Column

        self._schemas = info.step_schemas
        self._declared = {name: kind for name, kind in info.input_types.items() if name != "_meta"}
        self._columns: dict[str, Column] = defaultdict(Column)

    def see(self, rows: list[Columns]) -> None:
        for name in dict.fromkeys(name for row in rows for name in row):
            if name not in self._columns:
                self._columns[name].expect(self._schemas.get(name))
            cells = [row.get(name) for row in rows]
            self._columns[name].see(cells)
            if name in self._declared and self._as_declared(name, cells) is None:
                del self._declared[name]

    def batch(self, rows: list[Columns]) -> pa.Table:
        import pyarrow as pa

        arrays = {}
        for name in sorted(self._columns, key=lambda name: name == "_meta"):
            cells = [row.get(name) for row in rows]
            declared = name in self._declared
            arrays[name] = (
                self._as_declared(name, cells) if declared else self._columns[name].array(cells)
            )
        return pa.table(arrays)

    def mixed(self) -> list[str]:
        return [
            n for n, column in self._columns.items() if n not in self._declared and column.mixed
        ]

    def _as_declared(self, name: str, cells: list[Value]) -> pa.Array | None:
        import pyarrow as pa

        try:
            array = pa.array(cells, self._declared[name])
        except (pa.ArrowException, ValueError, TypeError, OverflowError):
            return None
        return array if array.type == self._declared[name] else None
