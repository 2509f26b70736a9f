"""The part of a checkpoint that cannot be rebuilt: answers and Python results, by key."""

from __future__ import annotations

import json
import sqlite3
import zlib
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from pipeline.records import Model, keys, values
from pipeline.records.model import Embedder
from pipeline.store.database import Damaged

StoredRecord = dict[str, Any]  # JSON, whose fields are the executor's business

_EITHER = "SELECT * FROM answers WHERE key = ? UNION ALL SELECT * FROM answers WHERE key = ?"
_REDONE = keys.digest("redone")


def seal(key: str, body: str) -> str:
    """A checksum, JSON and a newline: a record that can be found in a file SQLite cannot read."""
    return f"{zlib.crc32((key + body).encode()):08x}{body}\n"


def is_sealed(key: object, record: object) -> bool:
    return isinstance(key, str) and isinstance(record, str) and record == seal(key, record[8:-1])


class Answers:
    """One that is not `writable` drops what it is given."""

    def __init__(self, db: sqlite3.Connection, writable: bool) -> None:
        self._db, self.writable = db, writable
        self._cursor = db.cursor()  # for the query that every call makes
        self._noting = False

    def get(self, key: str) -> StoredRecord | None:
        return self.get_either(key, "").get(key)

    def get_either(self, one: str, other: str) -> dict[str, StoredRecord]:
        """The records that there are. One query costs little more than half as much as two."""
        found = {}
        for key, record in self._cursor.execute(_EITHER, (one, other)).fetchall():
            if not is_sealed(key, record):
                raise Damaged("an answer fails its checksum")
            self._note_use(key)
            found[key] = json.loads(record[8:])
        return found

    def add(self, records: list[tuple[str, StoredRecord]]) -> bool:
        """False if any of the keys has a record already, which is left as it is."""
        return self._insert("IGNORE", records)

    def put(self, key: str, record: StoredRecord) -> None:
        self._note_use(key)
        self._insert("REPLACE", [(key, record)])

    def _insert(self, conflict: str, records: list[tuple[str, StoredRecord]]) -> bool:
        if not self.writable or not records:
            return True
        rows = [(key, seal(key, values.to_json(record))) for key, record in records]
        cursor = self._db.executemany(f"INSERT OR {conflict} INTO answers VALUES (?, ?)", rows)
        return cursor.rowcount == len(rows)

    def merge(self, other: Answers) -> None:
        """Take over all of another checkpoint's answers, and its models' revisions."""
        for table, marks in ("answers", "?, ?"), ("models", "?, ?, ?"):
            rows = other._db.execute(f"SELECT * FROM {table}")
            self._db.executemany(f"INSERT OR REPLACE INTO {table} VALUES ({marks})", rows)

    @property
    def redone(self) -> dict[str, int]:
        """How often `--redo` has named each step."""
        return self.get(_REDONE) or {}

    @redone.setter
    def redone(self, counts: dict[str, int]) -> None:
        if counts:
            self.put(_REDONE, counts)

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

    def served_by(self, step: str) -> str | None:
        """The model that a server's replies have named, for the step with this key."""
        query = "SELECT fingerprint FROM models WHERE asked = ?"
        found = self._db.execute(query, (step,)).fetchone()
        return found and found[0]

    def pin_served_by(self, step: str, name: str) -> None:
        self._db.execute("INSERT OR REPLACE INTO models VALUES (?, NULL, ?)", (step, name))

    def note_uses(self) -> None:
        """From now on, remember which keys are used."""
        self._db.execute("CREATE TEMP TABLE used (key TEXT PRIMARY KEY) WITHOUT ROWID")
        self._noting = True

    def _note_use(self, key: str) -> None:
        if self._noting:
            self._db.execute("INSERT OR IGNORE INTO temp.used VALUES (?)", (key,))

    def count_unused(self) -> int:
        return len(self) - self._db.execute("SELECT count(*) FROM temp.used").fetchone()[0]

    def use_all_but(self, rows: Iterable[str]) -> None:
        """Count every record as used, except those that were made for these input rows."""
        self._db.execute("CREATE TEMP TABLE settled (id TEXT PRIMARY KEY) WITHOUT ROWID")
        self._db.executemany("INSERT OR IGNORE INTO temp.settled VALUES (?)", zip(rows))
        self._db.execute(
            """INSERT OR IGNORE INTO temp.used SELECT key FROM answers WHERE key NOT IN temp.used
            AND coalesce(json_extract(substr(record, 9), '$.row'), '') NOT IN temp.settled"""
        )

    def delete_unused(self) -> None:
        self._db.execute("DELETE FROM answers WHERE key NOT IN temp.used")

    def clear(self) -> None:
        """With the answers goes the record of which models gave them."""
        self._db.execute("DELETE FROM answers")
        self._db.execute("DELETE FROM models")


def _asked(model: Model) -> str:
    asked = [model.name, model.revision, model.adapter_path, model.trust_remote_code]
    return json.dumps([*asked, "embedder"] if isinstance(model, Embedder) else asked)
