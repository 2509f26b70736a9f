"""What is worth a night: raw answers and Python results by key, and the models that gave them."""

from __future__ import annotations

import json
import sqlite3
import zlib
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from pipeline.records import Answer, Model, keys, values
from pipeline.store.database import Damaged


def seal(key: str, body: str) -> str:
    """A checksum, JSON and a newline: a record that can be found in a file SQLite cannot read."""
    return f"{zlib.crc32((key + body).encode()):08x}{body}\n"


def is_sealed(key: Any, record: Any) -> bool:
    return isinstance(key, str) and isinstance(record, str) and record == seal(key, record[8:-1])


class Answers:
    """One that is not `writable` drops what it is given."""

    def __init__(self, db: sqlite3.Connection, writable: bool) -> None:
        self._db, self._writable = db, writable
        self._noting = False

    def get(self, key: str) -> dict[str, Any] | None:
        found = self._db.execute("SELECT record FROM answers WHERE key = ?", (key,)).fetchone()
        if found is None:
            return None
        if not is_sealed(key, found[0]):
            raise Damaged("an answer fails its checksum")
        if self._noting:
            self._db.execute("INSERT OR IGNORE INTO temp.used VALUES (?)", (key,))
        return json.loads(found[0][8:])

    def put(self, records: Iterable[tuple[str, dict[str, Any]]]) -> None:
        sealed = [(key, seal(key, values.to_json(record))) for key, record in records]
        if self._writable:
            self._db.executemany("INSERT OR REPLACE INTO answers VALUES (?, ?)", sealed)

    def get_answer(self, key: str) -> Answer | None:
        record = self.get(key)
        return None if record is None else Answer(key, **record)

    def put_answers(self, answers: Iterable[Answer]) -> None:
        records = map(keys.changed_fields, answers)
        self.put((record.pop("key"), record) for record in records)

    def __len__(self) -> int:
        return self._db.execute("SELECT count(*) FROM answers").fetchone()[0]

    def pinned(self, model: Model) -> Model | None:
        """The model as an earlier run found it."""
        query = "SELECT revision, fingerprint FROM models WHERE asked = ?"
        found = self._db.execute(query, (_asked(model),)).fetchone()
        return found and replace(model, revision=found[0], fingerprint=found[1])

    def pin(self, model: Model, found: Model) -> None:
        row = (_asked(model), found.revision, found.fingerprint)
        self._db.execute("INSERT OR REPLACE INTO models VALUES (?, ?, ?)", row)

    def note_uses(self) -> None:
        """From now on, remember which keys are read."""
        self._db.execute("CREATE TEMP TABLE used (key TEXT PRIMARY KEY) WITHOUT ROWID")
        self._noting = True

    def count_unused(self) -> int:
        return len(self) - self._db.execute("SELECT count(*) FROM temp.used").fetchone()[0]

    def delete_unused(self) -> None:
        self._db.execute("DELETE FROM answers WHERE key NOT IN temp.used")

    def clear(self) -> None:
        self._db.execute("DELETE FROM answers")


def _asked(model: Model) -> str:
    return json.dumps([model.name, model.revision, model.adapter_path, model.trust_remote_code])
