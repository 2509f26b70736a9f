"""The names under which rows, pieces and steps keep their answers.

A sampled answer's key holds the name of its row, so that equal prompts get different draws. That
name is the row's first id. If the id changes, as when `input.id` is set or a paragraph moves the
pieces after it, the row is known again by its content. No two that are present share a name, and
names are only ever added, so an input that comes back gets the names that it had.
"""

from __future__ import annotations

import heapq
import sqlite3
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby

from pipeline.records import Row, keys
from pipeline.records.values import Columns, Value, find_column
from pipeline.store.answers import Answers
from pipeline.store.database import decode
from pipeline.store.spool import row_name

_ANY_ROWS = keys.digest("named rows")
# Rows are noted in 4,096 parts, so that a few rows read a few notes, and a million not many more.
_PART_DIGITS = 3
_TELLING_LINES = 3  # of a document, by which it is known after an edit
_SHORTEST_LINE = 40  # characters

_ROWS = "(SELECT *, row_name(id, occurrence) AS own FROM rows LEFT JOIN repeats USING (position))"
_IS_UNNAMED = "position NOT IN (SELECT position FROM temp.named)"


def of_steps(answers: Answers, signatures: dict[str, str]) -> dict[str, str]:
    """By their labels."""
    names: dict[str, str] = {}
    unknown = {}
    for label, signature in signatures.items():
        key = keys.digest(["step", signature])
        if name := answers.note(key).get("name"):
            names[label] = signature if name in names.values() else name
        else:
            unknown[label] = key
    for label, key in unknown.items():
        names[label] = signatures[label] if label in names.values() else label
        answers.put_note(key, {"name": names[label]})
    return names


def of_pieces(answers: Answers, split: object, row: str, pieces: Iterable[Value]) -> list[str]:
    """What each piece adds to its parent's name: the number that it had first, if that is free."""
    key = keys.digest(["pieces", split])
    known: dict[str, list[str]] = answers.note(key).get("names", {})
    contents = [keys.row_id({"": piece}) for piece in pieces]
    earlier = {content: iter(names) for content, names in known.items()}
    taken: set[str] = set()
    found: dict[int, str] = {}
    for number, content in enumerate(contents):
        for name in earlier.get(content, ()):
            if name not in taken:
                taken.add(name)
                found[number] = name
                break
    unknown = [number for number in range(len(contents)) if number not in found]
    for number in unknown:
        name = str(number)
        while name in taken:
            name = keys.row_id({name: contents[number]})
        taken.add(name)
        found[number] = name
        known.setdefault(contents[number], []).append(name)
    if unknown:
        answers.put_note(key, {"names": known, "row": row})
    return [found[number] for number in range(len(contents))]


def content_of(columns: Columns) -> str:
    """What an earlier job notes of a row, such as its line, does not make it another row."""
    if "_meta" in columns:
        columns = {name: value for name, value in columns.items() if name != "_meta"}
    return keys.row_id(columns)


class RowNames:
    """Names the rows of a spool as it is filled. Temporary tables keep memory flat."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db
        self._cursor = db.cursor()
        self._has_pieces = False

    def begin(self, answers: Answers, has_pieces: bool) -> None:
        """Before the spool is emptied, since one of an earlier format has the only list of names.

        Only if the job `has_pieces` can a document keep some answers when its text is edited.
        """
        self._has_pieces = has_pieces
        self._db.create_function("row_name", 2, row_name, deterministic=True)
        self._make_tables()
        if not answers.note(_ANY_ROWS):
            query = "SELECT position, id, file, line, columns FROM rows"
            for position, row_id, file, line, blob in self._db.execute(query):
                row = Row(decode(blob), file, line)
                content = content_of(row.columns)
                self.add(position, row, content, has_id=row_id != content)
            self._remember(answers)
            self._db.execute("DELETE FROM temp.contents")
            self._db.execute("DELETE FROM temp.traces")

    def _make_tables(self) -> None:
        for table, columns in {
            "contents": "position INTEGER PRIMARY KEY, hash TEXT",
            "traces": "position INTEGER, hash TEXT",
            "named": "position INTEGER PRIMARY KEY, name TEXT UNIQUE",
        }.items():
            self._db.execute(f"CREATE TEMP TABLE IF NOT EXISTS {table} ({columns})")
            self._db.execute(f"DELETE FROM temp.{table}")

    def add(self, position: int, row: Row, content: str, has_id: bool) -> None:
        self._cursor.execute("INSERT INTO temp.contents VALUES (?, ?)", (position, content))
        if self._has_pieces and not has_id:
            traces = [(position, keys.row_id({"": each})) for each in _traces(row)]
            self._db.executemany("INSERT INTO temp.traces VALUES (?, ?)", traces)

    def finish(self, answers: Answers, id_column: str | None, tick: Callable[[], object]) -> int:
        """Fill in the spool's aliases. Returns how many rows are as an earlier input had them."""

        def without_id(blob: bytes) -> str:
            columns: Columns = decode(blob)
            for name in [id_column] if id_column else ["custom_id", "id"]:
                columns.pop(find_column(columns, name) or "", None)
            return content_of(columns)

        self._db.create_function("without_id", 1, without_id)
        self._db.create_function("id_hash", 1, lambda row: keys.row_id({str(id_column): row}))
        unchanged = 0
        if answers.note(_ANY_ROWS):
            unchanged = self._recognise(answers, tick)
            aliases = f"SELECT id_hash(own), name FROM aliases JOIN {_ROWS} USING (position)"
            _note(answers, "ids", self._db.execute(f"{aliases} ORDER BY 1"))
        self._remember(answers)
        return unchanged

    def _recognise(self, answers: Answers, tick: Callable[[], object]) -> int:
        """From the surest clue to the least sure."""
        self._claim(answers, "contents", "hash", "temp.contents", tick)
        (unchanged,) = self._db.execute("SELECT count(*) FROM temp.named").fetchone()
        self._claim(answers, "ids", "id_hash(own)", _ROWS, tick)
        self._claim(answers, "contents", "without_id(columns)", _ROWS, tick)  # if the id is new
        self._claim(answers, "traces", "hash", "temp.traces", tick)
        for name in "own", "own || '~' || hash":
            self._db.execute(
                f"""INSERT OR IGNORE INTO temp.named SELECT position, {name}
                FROM temp.contents JOIN {_ROWS} USING (position) WHERE {_IS_UNNAMED}"""
            )
        self._db.execute(
            f"""INSERT INTO aliases SELECT position, name
            FROM temp.named JOIN {_ROWS} USING (position) WHERE name != own"""
        )
        return unchanged

    def _claim(
        self, answers: Answers, kind: str, clue: str, table: str, tick: Callable[[], object]
    ) -> None:
        """Give each unnamed row the first free name among those noted under a hash of it."""
        insert = "INSERT OR IGNORE INTO temp.named VALUES (?, ?)"
        # SQLite sorts them all before it gives the first, so the inserts do not disturb it.
        query = f"SELECT {clue}, position FROM {table} WHERE {_IS_UNNAMED} ORDER BY 1, 2"
        for part, in_part in groupby(self._db.execute(query), _part):
            tick()
            known = answers.note(keys.digest([kind, part])).get("names", {})
            for found, alike in groupby(in_part, lambda row: row[0]):
                names = known.get(found, [])
                if kind == "traces" and len({name.partition("#")[0] for name in names}) > 1:
                    continue  # a line that several documents have, such as a footer
                unclaimed = iter(names)
                for _, position in alike:
                    for name in unclaimed:
                        if self._cursor.execute(insert, (position, name)).rowcount:
                            break

    def _remember(self, answers: Answers) -> None:
        for kind in "contents", "traces":
            query = f"""SELECT hash, coalesce(name, own) FROM temp.{kind}
                JOIN {_ROWS} USING (position) LEFT JOIN aliases USING (position)
                ORDER BY hash, position"""
            if answers.writable and _note(answers, kind, self._db.execute(query)):
                answers.put_note(_ANY_ROWS, {})


def _traces(row: Row) -> Iterator[str]:
    """What an edit to a document is likely to leave: its file, and the lines with the least hashes,
    of which a new paragraph displaces few."""
    if not row.line:
        yield row.file
    texts = (value for value in row.columns.values() if isinstance(value, str))
    lines = {line for text in texts for line in text.splitlines() if len(line) >= _SHORTEST_LINE}
    if len(lines) > 1:
        yield from heapq.nsmallest(_TELLING_LINES, lines, key=_line_hash)


def _line_hash(line: str) -> int:
    return zlib.crc32(line.encode(errors="replace"))


def _part(row: tuple[str, object]) -> str:
    return row[0][:_PART_DIGITS]


def _note(answers: Answers, kind: str, entries: Iterable[tuple[str, str]]) -> bool:
    """Each entry is a hash and a name, in the order of the hashes. Returns whether any was new."""
    has_added = False
    with answers.exclusive():
        for part, in_part in groupby(entries, _part):
            key = keys.digest([kind, part])
            known = defaultdict[str, list[str]](list, answers.note(key).get("names", {}))
            noted = {(found, name) for found, names in known.items() for name in names}
            new = [entry for entry in in_part if entry not in noted]
            for found, name in new:
                known[found].append(name)
            if new:
                answers.put_note(key, {"names": known})
                has_added = True
    return has_added
