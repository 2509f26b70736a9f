"""`join` gives a row the row of another input that has the same key."""

from __future__ import annotations

import json
import re
import sqlite3
import weakref
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import ClassVar

from pipeline import inputs
from pipeline.documents.extractions import Extractions
from pipeline.feedback.errors import JobError
from pipeline.feedback.wording import count, file_line, listing
from pipeline.job.fields import Name, Text
from pipeline.job.input import Input, InputOrPath
from pipeline.job.job import Location
from pipeline.job.steps import Conditional, MayFail, StepSpec
from pipeline.records import Row, values
from pipeline.records.values import Columns, Value, find_column
from pipeline.steps import truncation
from pipeline.steps.base import Context, Step, brief
from pipeline.steps.item import Item
from pipeline.templates.reading import as_text
from pipeline.templates.schemas import Schema

_TICK_ROWS = 256
_MOST_PLACES = 5  # of a repeated key, that are listed
# pandas writes 7.0 in a column that has a gap. A longer number with a point may have been rounded.
_WHOLE = re.compile(r"\s*(?:(0|-?[1-9][0-9]*)|(0|-?[1-9][0-9]{0,14})\.0+)\s*")


class JoinSpec(MayFail, Conditional, StepSpec):
    """Adds the row of another input that has the same key, or null."""

    kind: ClassVar[str] = "join"
    join: InputOrPath
    name: Name
    key: Text
    """The column that both inputs have."""

    @property
    def inputs(self) -> dict[str, Input]:
        return {"join": self.join}


class Join(Step):
    Spec = JoinSpec

    def __init__(self, context: Context, location: Location, name: str, spec: JoinSpec) -> None:
        super().__init__(context, location, name)
        self._input = spec.join
        self._key = spec.key
        self._shows_images = context.job.shows_images
        # Never evaluated, since a row may lack the column. It tells the plan what this step reads.
        self.expression(f"row[{json.dumps(spec.key, ensure_ascii=False)}]", "key")
        self._table: _Table | None = None
        self._recalled: dict[bytes, Columns | None] = {}  # by key
        self.columns[name] = {}

    @property
    def schema(self) -> Schema:
        """Of its column, once the input has been read."""
        if not self._table:
            return Schema()
        fields: Columns = {name: {} for name in self._table.columns}
        return Schema.of({"type": ["object", "null"], "properties": fields}, is_exact=True)

    def read_inputs(self, tick: Callable[[int], object]) -> None:
        context = self.context
        try:
            source = inputs.open_input(self._input, context.job.folder)
            identity = (context.job.folder, source.fingerprint, self._key)
            table = _tables.get(identity) or _Table(source, self._key, context.extractions, tick)
        except JobError as error:
            raise JobError(self.about_input("join", str(error))) from None
        self._table = _tables[identity] = table
        self._note_padding(source)
        for notice in table.notices:
            context.tell(self.about_input("join", notice))

    def recall(self, finished: Columns) -> None:
        """In place of `read_inputs`: only a key that this row has not joined reads the input."""
        self._note_padding(inputs.open_input(self._input, self.context.job.folder))
        joined = finished.get(self.name, False)
        keyed = joined if isinstance(joined, dict) else finished
        if isinstance(joined, dict | None) and (column := find_column(keyed, self._key)):
            self._recalled[_spelled(keyed[column])] = joined

    def _note_padding(self, source: inputs.Source) -> None:
        if any(source.structs().values()):
            self.context.padded_by_steps.append(self.name)

    def prepare(self, tick: Callable[[int], object]) -> None:
        assert self._table
        self._table.source.check_unchanged()  # it was read before the job's hash was taken

    def apply(self, item: Item) -> None:
        row = self._match(item)
        cuts = truncation.trace(item, row, self._match)
        if row and not cuts and isinstance(meta := row.get("_meta"), dict):
            cuts = truncation.of_earlier_job(row, meta)
        if self._shows_images:
            self.put(item, self.context.image_finder(item.file).by_reference(row), cuts)
        else:
            self.put(item, row, cuts)

    def _match(self, item: Item) -> Columns | None:
        try:
            key = _spelled(item.lookup(self._key))
        except KeyError:  # where a table would hold null
            return None
        if not key or key in self._recalled:
            return self._recalled.get(key)
        if not self._table:
            self.read_inputs(lambda rows: None)
        assert self._table
        return self._table.find(key)


class _Table:
    """An input's rows by their keys, in a temporary file that SQLite deletes."""

    def __init__(
        self,
        source: inputs.Source,
        key: str,
        extractions: Extractions,
        tick: Callable[[int], object],
    ) -> None:
        """Raises `JobError`."""
        self.source = source
        self.columns: dict[str, None] = {}
        self._key = key
        self._keyless = 0
        self._db = sqlite3.connect("", check_same_thread=False)
        weakref.finalize(self, self._db.close)
        self._db.execute("CREATE TABLE rows (key BLOB, place TEXT, columns BLOB)")
        records = self._records(source.rows(extractions, tick), tick)
        self._db.executemany("INSERT INTO rows VALUES (?, ?, ?)", records)
        self._db.execute("CREATE INDEX keys ON rows (key)")
        self._db.commit()
        self._check_keys()
        self.notices = source.notices
        if self._keyless:
            self.notices.append(
                f"{key} is empty in {count(self._keyless, 'row')}, which none joins"
            )

    def find(self, key: bytes) -> Columns | None:
        found = self._db.execute("SELECT columns FROM rows WHERE key = ?", (key,)).fetchone()
        return values.loads(found[0]) if found else None

    def _records(
        self, rows: Iterable[Row], tick: Callable[[int], object]
    ) -> Iterator[tuple[bytes, str, bytes]]:
        for number, row in enumerate(rows):
            place = file_line(self.source.places.get(row.file, row.file), row.line)
            if row.error:  # or else the rows that it was for would quietly get null
                raise JobError(f"{place}: {row.error}")
            columns = row.columns
            self.columns.update(dict.fromkeys(columns))
            if "_meta" in columns:
                columns["_meta"] = inputs.with_public_sources(columns["_meta"])
            key_column = find_column(columns, self._key)
            if key_column and (key := _spelled(columns[key_column])):
                yield key, place, values.dumps(columns)
            else:
                self._keyless += 1
            if number % _TICK_ROWS == 0:
                tick(number)

    def _check_keys(self) -> None:
        if not self._db.execute("SELECT 1 FROM rows").fetchone():
            have = ", ".join(list(self.columns)[:20]) or "none"
            raise JobError(f"no row of it has a value for {self._key}; its columns are {have}")
        query = """SELECT key, count(*), count(*) OVER () FROM rows GROUP BY key HAVING count(*) > 1
            ORDER BY min(rowid) LIMIT 1"""
        if repeated := self._db.execute(query).fetchone():
            raise JobError(self._on_repeated(*repeated))

    def _on_repeated(self, key: bytes, rows: int, keys: int) -> str:
        query = "SELECT place FROM rows WHERE key = ? ORDER BY rowid LIMIT ?"
        places = [place for (place,) in self._db.execute(query, (key, _MOST_PLACES))]
        if rows > len(places):
            places.append(count(rows - len(places), "other row"))
        others = f" Likewise for {count(keys - 1, 'other key')}." if keys > 1 else ""
        return (
            f"{self._key} {brief(key.decode(errors='replace'))} is repeated, at {listing(places)}. "
            f"A key must name one row.{others}"
        )


# A command may compile its job several times, and those plans share one reading of an input.
_tables = weakref.WeakValueDictionary[tuple[Path, str, str], _Table]()


def _spelled(key: Value) -> bytes:
    """The same for 7, 7.0 and "7", since a CSV file has only text. Empty where there is no key."""
    if isinstance(key, bytes):
        key = as_text(key) or key
    key = values.plain(key)
    if isinstance(key, str) and (whole := _WHOLE.fullmatch(key)):
        key = whole[1] or whole[2]
    key = values.comparable(key)
    if key is None:
        return b""
    text = key if isinstance(key, str) else values.to_json(key)
    return text.encode(errors="surrogatepass")
