"""Reads SQLite's write-ahead log, whose format is at https://sqlite.org/fileformat.html.

A log is a header and then frames, each a new version of a page. SQLite stops at the first frame
that fails its checksum, and says nothing of the commits that it drops.
"""

from __future__ import annotations

import functools
import io
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

from pipeline.store.database import PAGE_BYTES

if TYPE_CHECKING:
    import numpy as np

_HEADER_BYTES = 32
_FRAME_HEADER = struct.Struct(">II8s8s")
_FRAME_BYTES = _FRAME_HEADER.size + PAGE_BYTES


class Frame(NamedTuple):
    page_number: int  # from 1
    pages_after_commit: int  # the size of the database, or 0 unless this frame ends a commit
    salt: bytes
    checksum: bytes
    page: bytes


class Log:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._header = file.read(_HEADER_BYTES)
        # SQLite writes a log over again from its start, and marks each round's frames with a salt.
        self.salt = self._header[16:24]

    def frame(self, index: int) -> Frame | None:
        self._file.seek(_HEADER_BYTES + index * _FRAME_BYTES)
        data = self._file.read(_FRAME_BYTES)
        if len(data) < _FRAME_BYTES:
            return None
        return Frame._make((*_FRAME_HEADER.unpack_from(data), data[_FRAME_HEADER.size :]))

    def valid_frames(self, start: int = 0) -> Iterator[Frame]:
        """Those that SQLite accepts."""
        if len(self._header) < _HEADER_BYTES:
            return
        previous = self._header[24:]
        if previous != _checksum(bytes(8), self._header[:24]):
            return
        if start and (before := self.frame(start - 1)):
            previous = before.checksum
        for _, frame in self._frames(start):
            summed = struct.pack(">II", frame.page_number, frame.pages_after_commit) + frame.page
            if frame.salt != self.salt or frame.checksum != _checksum(previous, summed):
                return
            previous = frame.checksum
            yield frame

    def written_frames(self, start: int = 0) -> Iterator[tuple[int, Frame]]:
        """This round's, damaged or not, each with its index. Half a salt is enough to tell."""
        for index, frame in self._frames(start):
            if frame.salt[:4] == self.salt[:4] or frame.salt[4:] == self.salt[4:]:
                yield index, frame

    def drops_commits(self) -> bool:
        """No process may be writing."""
        valid = sum(1 for _ in self.valid_frames())
        return any(frame.pages_after_commit for _, frame in self.written_frames(valid))

    def _frames(self, index: int) -> Iterator[tuple[int, Frame]]:
        while frame := self.frame(index):
            yield index, frame
            index += 1


@contextmanager
def log_of(database: Path) -> Iterator[Log]:
    """An empty one if there is none."""
    file: BinaryIO
    try:
        file = Path(f"{database}-wal").open("rb", buffering=0)  # noqa: SIM115
    except FileNotFoundError:
        file = io.BytesIO()
    with file:
        yield Log(file)


def _checksum(previous: bytes, data: bytes) -> bytes:
    """The last two terms of a series, in which each is a word of the data plus the two before."""
    import numpy as np  # slow to import, and a closed checkpoint has no log

    first, second = struct.unpack(">II", previous)
    carried = struct.pack("<II", first, (second - first) % 2**32)  # words that give those terms
    words = np.frombuffer(carried + data, "<u4")
    return struct.pack(">II", *_weights(len(words)).dot(words).tolist())


@functools.cache
def _weights(words: int) -> np.ndarray:
    """How often each word counts in the last two terms, which is a Fibonacci number."""
    import numpy as np

    fibonacci = [0, 1]
    while len(fibonacci) <= words:
        fibonacci.append((fibonacci[-1] + fibonacci[-2]) % 2**32)
    falling = fibonacci[::-1]
    return np.array([falling[1:], falling[:-1]], np.uint32)
