"""A checkpoint that cannot be used: what the user is told, and what is saved from it.

A damaged one is set aside, and what can be read is carried into a new one. Records are found in the
raw pages, with no use of the header or of any tree, and their seals say which are whole. The layout
of a page is at https://sqlite.org/fileformat.html.
"""

from __future__ import annotations

import re
import sqlite3
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from itertools import product
from pathlib import Path
from typing import BinaryIO, NamedTuple

from pipeline.feedback.errors import RunError
from pipeline.store import copies, wal
from pipeline.store.answers import Answers, is_sealed
from pipeline.store.database import (
    CHECKPOINT,
    COMPANIONS,
    PAGE_BYTES,
    connect_to_write,
    connect_unchecked,
    create,
    is_damage,
)
from pipeline.store.store import reading
from pipeline.system.atomic import sync

# A cell holds the size of its payload, a rowid, and the payload. That is the size of its header,
# the types of its two columns, and their text. `M` is the type of a text of 32 bytes.
_VARINT = rb"[\x80-\xff]{0,4}[\x00-\x7f]"
_COLUMNS = re.compile(rb"M(%s)[0-9a-f]{40}\{" % _VARINT)
_SIZE_AND_ROWID = re.compile(rb"(%s)(%s)\Z" % (_VARINT, _VARINT))
_KEY_BYTES = 32
_USABLE_BYTES = (PAGE_BYTES, PAGE_BYTES - 12)  # Apple's SQLite reserves the end of each page

PageReader = Callable[[int], bytes]


@contextmanager
def explained(folder: Path) -> Iterator[None]:
    """Turn a failure of the disk or of SQLite into a message."""
    try:
        yield
    except (OSError, sqlite3.Error) as error:
        raise RunError(explain(error, folder)) from error


def find_damage(path: Path) -> sqlite3.DatabaseError | None:
    try:
        with reading(path.parent, path.name):
            return None
    except sqlite3.DatabaseError as error:
        if not is_damage(error):
            raise
        return error


def explain(error: OSError | sqlite3.Error, folder: Path) -> str:
    if is_damage(error):
        return f"{folder / CHECKPOINT} is damaged. `pipeline run` keeps what can be read from it."
    cause = getattr(error, "strerror", None) or str(error)
    if "I/O error" in cause:
        cause += " (is the disk full, or on a network?)"
    return (
        f"Cannot use {getattr(error, 'filename', None) or folder}: {cause}. "
        "Finished rows are safe: put that right and run the same command again."
    )


class Salvaged(NamedTuple):
    aside: Path  # where the damaged file now is
    answers: int  # that were saved from it


class _Found(NamedTuple):
    rowid: int
    key: str
    record: str


def salvage(path: Path) -> Salvaged:
    rescue = path.with_name(f"{path.stem}.rescue")
    create(rescue)
    # The new file is whole before the old one moves, so a full disk here loses nothing.
    with closing(connect_to_write(rescue)) as db:
        _carry_records(path, db)
        db.commit()
        count = len(Answers(db, writable=False))
    sync(rescue)
    aside = _free_name(path)
    for suffix in (*COMPANIONS, ""):
        with suppress(FileNotFoundError):
            Path(f"{path}{suffix}").rename(f"{aside}{suffix}")
    rescue.rename(path)
    sync(path.parent)
    return Salvaged(aside, count)


def _free_name(path: Path) -> Path:
    aside = path.with_name(f"{path.stem}.damaged-{time.strftime('%Y%m%d-%H%M%S')}{path.suffix}")
    while aside.exists():
        aside = aside.with_stem(f"{aside.stem}+")
    return aside


def _carry_records(path: Path, db: sqlite3.Connection) -> None:
    db.execute("CREATE TEMP TABLE found (age INTEGER, key TEXT, record TEXT)")
    with path.open("rb") as file, wal.log_of(path) as log:
        db.executemany("INSERT INTO found VALUES (?, ?, ?)", _scan(file, log))
    pins = list(_pins(path))
    # A record that was replaced may linger in a free page. Its successor has a higher rowid.
    for key, record in db.execute("SELECT key, record FROM found ORDER BY age, rowid"):
        if copies.is_copy(key):
            pins.append(copies.original_of(record))
        else:
            db.execute("INSERT OR REPLACE INTO answers VALUES (?, ?)", (key, record))
    for table, row in pins:  # a sealed copy comes later, and so wins
        marks = ", ".join("?" * len(row))
        db.execute(f"INSERT OR REPLACE INTO {table} VALUES ({marks})", row)
    copies.keep(db)


def _pins(path: Path) -> Iterator[copies.Original]:
    """Those that SQLite can still reach, for want of a copy."""
    with closing(connect_unchecked(path)) as db, suppress(sqlite3.DatabaseError, UnicodeError):
        if sys.version_info >= (3, 12):  # Apple turns this on, which disables the pragma below
            db.setconfig(sqlite3.SQLITE_DBCONFIG_DEFENSIVE, False)
        db.execute("PRAGMA writable_schema = ON")  # lets a truncated file be opened
        yield from filter(copies.is_plausible, copies.originals(db))


def _scan(file: BinaryIO, log: wal.Log) -> Iterator[_Found]:
    latest = {frame.page_number: index for index, frame in log.written_frames()}

    def in_file(number: int) -> bytes:
        file.seek(max(number - 1, 0) * PAGE_BYTES)
        return file.read(PAGE_BYTES)

    def newest(number: int) -> bytes:
        if number in latest and (frame := log.frame(latest[number])):
            return frame.page
        return in_file(number)

    readers = (newest, in_file)
    number = 1
    while page := in_file(number):
        yield from _records(page, readers)
        number += 1
    for _, frame in log.written_frames():
        yield from _records(frame.page, readers)


def _records(page: bytes, readers: tuple[PageReader, ...]) -> Iterator[_Found]:
    for columns in _COLUMNS.finditer(page):
        start = columns.start() - 1
        header_bytes = columns.end(1) - start
        record_bytes = (_integer(columns[1]) - 13) // 2  # the type of a text is 2n + 13
        size = header_bytes + _KEY_BYTES + record_bytes
        for read, usable in product(readers, _USABLE_BYTES):
            text = _payload(page[start:], size, read, usable)[header_bytes:]
            key = text[:_KEY_BYTES].decode(errors="replace")
            record = text[_KEY_BYTES:].decode(errors="replace")
            if is_sealed(key, record):
                yield _Found(_rowid(page, start, size), key, record)
                break


def _payload(cell: bytes, size: int, read: PageReader, usable: int) -> bytes:
    """What a page has no room for is in a chain of overflow pages."""
    most = usable - 35
    if size <= most:
        return cell[:size]
    least = (usable - 12) * 32 // 255 - 23
    local = least + (size - least) % (usable - 4)
    if local > most:
        local = least
    payload = bytearray(cell[:local])
    link = cell[local : local + 4]
    visited = set()
    while len(payload) < size and link not in visited:
        visited.add(link)
        page = read(int.from_bytes(link))
        payload += page[4:usable]
        link = page[:4]
    return bytes(payload[:size])


def _rowid(page: bytes, start: int, size: int) -> int:
    """0 if the cell was deleted, since that overwrites its first bytes."""
    for begin in range(max(start - 10, 0), start):
        found = _SIZE_AND_ROWID.match(page, begin, start)
        if found and _integer(found[1]) == size:
            return _integer(found[2])
    return 0


def _integer(varint: bytes) -> int:
    value = 0
    for byte in varint:
        value = value << 7 | byte & 0x7F
    return value
