"""Sealed copies of the pins: each model's revision, and the job's date. No run can rebuild those.

Every key rests on a model's pin, so one lost pin could cost all the answers. With a copy in
another page, one of the two is whole, and the copy's seal says which.
"""

from __future__ import annotations

import json
import sqlite3
from collections.abc import Iterator
from datetime import datetime
from typing import NamedTuple

from pipeline.records import keys
from pipeline.store.answers import is_sealed, seal
from pipeline.store.database import Damaged


class _Table(NamedTuple):
    name: str
    columns: tuple[str, ...]  # the first is its key
    is_pin: str = "true"  # a condition on the row `new`


class Original(NamedTuple):
    table: str
    row: tuple[str | None, ...]


_MODELS = _Table("models", ("asked", "revision", "fingerprint"))
_FACTS = _Table("facts", ("name", "value"), "new.name = 'date'")
_TABLES = {table.name: table for table in (_MODELS, _FACTS)}
_PREFIX = "0" * 16  # tells a copy's key from an answer's


def keep(db: sqlite3.Connection) -> None:
    """Copy the pins, and have this connection copy each that it writes."""
    db.create_function("copy_key", 2, _key)
    db.create_function("copy_record", -1, _record)
    for table, columns, is_pin in _TABLES.values():
        values = ", ".join(f"new.{column}" for column in columns)
        copy = f"copy_key('{table}', new.{columns[0]}), copy_record('{table}', {values})"
        db.executescript(
            f"""INSERT OR IGNORE INTO copies SELECT {copy} FROM {table} AS new WHERE {is_pin};
            CREATE TEMP TRIGGER copy_{table} AFTER INSERT ON {table} WHEN {is_pin} BEGIN
                INSERT OR REPLACE INTO copies VALUES ({copy});
            END;
            CREATE TEMP TRIGGER forget_{table} AFTER DELETE ON {table} BEGIN
                DELETE FROM copies WHERE key = copy_key('{table}', old.{columns[0]});
            END;"""
        )


def check(db: sqlite3.Connection) -> None:
    for key, record in db.execute("SELECT key, record FROM copies"):
        if not is_sealed(key, record):
            raise Damaged("the copy of a pin fails its checksum")
        table, row = original_of(record)
        query = f"SELECT * FROM {table} WHERE {_TABLES[table].columns[0]} = ?"
        if db.execute(query, row[:1]).fetchone() != row:
            raise Damaged("a pin differs from its copy")


def originals(db: sqlite3.Connection) -> Iterator[Original]:
    for table, _, is_pin in _TABLES.values():
        for row in db.execute(f"SELECT * FROM {table} AS new WHERE {is_pin}"):
            yield Original(table, row)


def is_plausible(pin: Original) -> bool:
    """All that can be asked of a pin that has no copy, as in formats 1 and 2."""
    match pin:
        case "models", (str(), str() | None, str()):
            return True
        case "facts", (_, str(date)):
            try:
                return bool(datetime.fromisoformat(json.loads(date)))
            except (ValueError, TypeError):
                return False
    return False


def is_copy(key: str) -> bool:
    return key.startswith(_PREFIX)


def original_of(record: str) -> Original:
    copy = json.loads(record[8:])
    return Original(copy["table"], tuple(copy["row"]))


def _key(table: str, name: str) -> str:
    return _PREFIX + keys.digest([table, name])[len(_PREFIX) :]


def _record(table: str, name: str, *rest: str | None) -> str:
    return seal(_key(table, name), json.dumps({"table": table, "row": [name, *rest]}))
