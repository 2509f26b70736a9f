"""What each way of comparing is: an index of texts, in which a later text is looked up."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass

import numpy as np

from pipeline.records.values import composed
from pipeline.store import Store


@dataclass(slots=True)
class Passage:
    """The text of a row, or of one of the references under `against`."""

    sort_key: bytes
    row: str  # what a reason calls it
    text: str
    windows: np.ndarray | None = None  # its embeddings: one, unless it is too long for the model

    def __post_init__(self) -> None:
        self.text = composed(self.text)


class TextIndex:
    """It lives in the checkpoint, and takes a passage a second time, as it must after a resume."""

    method: str  # for people: what makes two texts duplicates

    def __init__(self, store: Store, step: str) -> None:
        self._store = store
        self._step = step
        self._salt = step.encode()

    def find(self, passage: Passage) -> str | None:
        """Why it is a duplicate of a passage from an earlier place, if it is."""
        raise NotImplementedError

    def add(self, passage: Passage) -> None:
        raise NotImplementedError

    def claim(self, passage: Passage) -> str | None:
        """Add it, unless it is found."""
        if not (reason := self.find(passage)):
            self.add(passage)
        return reason

    def look_ahead(self, passages: list[Passage]) -> None:
        """These will be looked up next, in this order."""

    def _hash(self, data: bytes) -> int:
        digest = hashlib.blake2b(self._salt + data, digest_size=8).digest()
        return int.from_bytes(digest, signed=True)


class ExactIndex(TextIndex):
    """Outer spaces do not count: a raw prompt's answer begins with one, and a cell may too."""

    method = "the same text"

    def find(self, passage: Passage) -> str | None:
        first = self._store.seen.first(self._key(passage), before=passage.sort_key)
        return f"duplicate of {first}" if first else None

    def add(self, passage: Passage) -> None:
        self._store.seen.enter(self._key(passage), passage.sort_key, passage.row)

    def claim(self, passage: Passage) -> str | None:
        """Most texts are new, and those take one statement."""
        is_new = self._store.seen.enter(self._key(passage), passage.sort_key, passage.row)
        return None if is_new else self.find(passage)

    def _key(self, passage: Passage) -> int:
        return self._hash(encoded(passage.text.strip()))


def encoded(text: str) -> bytes:
    return text.encode(errors="surrogatepass")
