"""How damage to a checkpoint is noticed: by its digest, or by checks of a file that has none.

SQLite has no checksums of its own pages, so a flipped bit can change a value or hide a row of any
table. The digest is a hash of every page, kept in a file beside the checkpoint and renewed at each
commit. The hashes of new pages are taken from the write-ahead log. So a commit costs only what it
wrote, the digest outlives a kill, and it never vouches for damage that came during a run.

Each check raises `Damaged`.
"""

from __future__ import annotations

import json
import os
import sqlite3
from array import array
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Literal, NamedTuple

from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from pipeline.store import copies, database, wal
from pipeline.store.answers import is_sealed
from pipeline.store.database import DIGEST, PAGE_BYTES, Damaged
from pipeline.system.atomic import atomic_file

# Keys are hashes, so each commit touches pages all over their index. A long log copies each of
# those back once for several commits.
_LOG_FRAMES = 32 * 1024
_READ_BYTES = 64 * PAGE_BYTES
_UNWRITTEN = xxh3_64_intdigest(bytes(PAGE_BYTES))  # SQLite skips the page at 1 GiB


class _Record(NamedTuple):
    """What the pages hash to, once so many frames of the log with this salt are applied."""

    hash: str
    salt: str
    frames: int


class _Pages:
    """The hash of each page: the file's, or a newer version's in the log."""

    def __init__(self, descriptor: int) -> None:
        self._hashes = array("Q")
        self._salt = ""
        self.frames = 0
        for offset in range(0, os.fstat(descriptor).st_size, _READ_BYTES):
            data = memoryview(os.pread(descriptor, _READ_BYTES, offset))
            pages = [data[at : at + PAGE_BYTES] for at in range(0, len(data), PAGE_BYTES)]
            self._hashes.extend(map(xxh3_64_intdigest, pages))

    def follow(self, log: wal.Log, most: int | None = None) -> None:
        """Apply the commits that are new. If a signal cuts this short, it can be done again."""
        if log.salt.hex() != self._salt:
            self.frames = 0
            self._salt = log.salt.hex()
        written = {}
        frames = islice(log.valid_frames(self.frames), most)
        for count, frame in enumerate(frames, self.frames + 1):
            written[frame.page_number] = xxh3_64_intdigest(frame.page)
            if frame.pages_after_commit:
                self._apply(written, frame.pages_after_commit)
                self.frames = count
                written = {}

    def _apply(self, written: dict[int, int], size: int) -> None:
        self._hashes.extend([_UNWRITTEN] * (size - len(self._hashes)))
        del self._hashes[size:]
        for number, page_hash in written.items():
            if number <= size:
                self._hashes[number - 1] = page_hash

    def record(self) -> _Record:
        return _Record(xxh3_64_hexdigest(self._hashes), self._salt, self.frames)


class Digest:
    """To be closed after any connection: closing a file drops the process's locks on it."""

    _pages: _Pages

    def __init__(self, path: Path) -> None:
        self._path = path
        self._record_path = Path(f"{path}{DIGEST}")
        self._descriptor = os.open(path, os.O_RDONLY)

    def close(self) -> None:
        os.close(self._descriptor)

    def verify(self) -> bool:
        """False if there is no digest to go by. Raises `Damaged` if there is, and it differs."""
        if self._read() is None:
            return False
        for _ in range(2):  # a live run may begin its log anew under a reader, but only once
            pages = _Pages(self._descriptor)
            recorded = self._read()  # last, so that no page in the file is newer than it
            if recorded and self._matches(pages, recorded):
                self._pages = pages
                return True
        raise Damaged("it is not as it was written")

    def adopt(self) -> None:
        """Take the file as it is, when it had no digest and was found sound in other ways."""
        self._pages = _Pages(self._descriptor)

    def _matches(self, pages: _Pages, recorded: _Record) -> bool:
        with wal.log_of(self._path) as log:
            # With another salt, the frames that were counted have since gone into the file.
            frames = recorded.frames if log.salt.hex() == recorded.salt else 0
            pages.follow(log, frames)
        return pages.frames == frames and pages.record().hash == recorded.hash

    @contextmanager
    def kept(self) -> Iterator[None]:
        """Around all that a writer does, after `verify` or `adopt`."""
        for partial in self._path.parent.glob(f".{self._record_path.name}.*.partial"):
            partial.unlink()  # left by a kill
        try:
            yield
        finally:
            with suppress(OSError):  # a full disk is told by what was being written
                self._finish()

    def update(self, db: sqlite3.Connection) -> None:
        """After a commit. Until then a kill leaves the last digest, and the log that goes on."""
        self._write(durable=False)
        if self._pages.frames >= _LOG_FRAMES:
            with suppress(sqlite3.OperationalError):  # a query is open, so it waits for the next
                self.empty_log(db, "PASSIVE")

    def empty_log(self, db: sqlite3.Connection, mode: Literal["PASSIVE", "TRUNCATE"]) -> None:
        self._write(durable=True)
        db.execute(f"PRAGMA wal_checkpoint({mode})").fetchall()

    def _finish(self) -> None:
        try:
            self._write(durable=True)
        except BaseException:
            self._record_path.unlink(missing_ok=True)  # or closing would leave it out of date
            raise

    def _write(self, durable: bool) -> None:
        with wal.log_of(self._path) as log:
            self._pages.follow(log)
        with atomic_file(self._record_path, durable) as file:
            file.write(json.dumps(self._pages.record()._asdict()).encode())

    def _read(self) -> _Record | None:
        try:
            text = self._record_path.read_bytes()
        except FileNotFoundError:
            return None
        if not text:  # as a power cut may leave it
            return None
        try:
            fields = json.loads(text)
            return _Record(fields["hash"], fields["salt"], abs(int(fields["frames"])))
        except (ValueError, TypeError, KeyError) as error:
            raise Damaged("its digest cannot be read") from error


def check_answers(db: sqlite3.Connection) -> None:
    """Reads the whole file. After this every answer is whole, and is found by its key."""
    _check_trees(db, "integrity_check(1)")
    for key, record in db.execute("SELECT key, record FROM answers"):
        if not is_sealed(key, record):
            raise Damaged("an answer fails its checksum")
    check_pins(db)


def check_pins(db: sqlite3.Connection) -> None:
    _check_trees(db, "integrity_check(models)")
    if not all(map(copies.is_plausible, copies.originals(db))):
        raise Damaged("a pin cannot be read")
    if database.format_of(db) >= 3:
        _check_trees(db, "integrity_check(copies)")
        copies.check(db)


def check_log(path: Path) -> None:
    """No process may be writing."""
    with wal.log_of(path) as log:
        if log.drops_commits():
            raise Damaged("its write-ahead log fails a checksum")


def check_writable(db: sqlite3.Connection, path: Path) -> None:
    """One byte of the header can tell SQLite that the file is only to be read."""
    try:
        db.execute("DELETE FROM models WHERE false")
        db.commit()
    except sqlite3.OperationalError as error:
        files = path.parent.glob(f"{path.name}*")
        is_permitted = all(os.access(file, os.W_OK) for file in files)
        if error.sqlite_errorcode == sqlite3.SQLITE_READONLY and is_permitted:
            raise Damaged("its header forbids writing") from error
        raise


def _check_trees(db: sqlite3.Connection, pragma: str) -> None:
    (verdict,) = db.execute(f"PRAGMA {pragma}").fetchone()
    if verdict != "ok":
        raise Damaged(verdict.splitlines()[-1])
