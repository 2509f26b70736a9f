"""Texts whose embeddings point the same way. Every pair is compared, and not only likely ones.

A text that is longer than the model's window has a vector for each window. Their mean finds its
nearest text, but does not decide: a long passage that two texts share would drown what differs.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple, cast

import numpy as np

from pipeline.steps.dedup.index import Passage, TextIndex, encoded
from pipeline.store import Store

PAGE = 8192  # vectors in one array, so that adding one never copies the rest


class _Nearest(NamedTuple):
    cosine: float = -np.inf
    number: int = -1


class Vectors:
    """Unit vectors in the order of their places, each with the number of its text in the store."""

    def __init__(self) -> None:
        self.places: list[bytes] = []
        self.texts: list[int] = []
        self._pages: list[np.ndarray] = []
        self._windows: dict[int, np.ndarray] = {}  # of the texts that have several

    def append(self, sort_key: bytes, text: int, windows: np.ndarray) -> None:
        vector = _mean(windows)
        if len(windows) > 1:
            self._windows[len(self.places)] = windows
        if not (row := len(self.places) % PAGE):
            self._pages.append(np.empty((PAGE, len(vector)), np.float32))
        self._pages[-1][row] = vector
        self.places.append(sort_key)
        self.texts.append(text)

    def windows(self, number: int) -> np.ndarray:
        if number in self._windows:
            return self._windows[number]
        return self._pages[number // PAGE][None, number % PAGE]

    def nearest(self, queries: np.ndarray, start: int, end: int) -> list[_Nearest]:
        """To each query, among the vectors from `start` to `end`."""
        best = np.full(len(queries), -np.inf)
        numbers = np.full(len(queries), -1)
        for first, page in self._slices(start, end):
            cosines = queries @ page.T
            at = cosines.argmax(axis=1)
            highest = cosines[np.arange(len(queries)), at]
            numbers = np.where(highest > best, first + at, numbers)
            best = np.maximum(best, highest)
        return list(map(_Nearest, best.tolist(), numbers.tolist()))

    def _slices(self, start: int, end: int) -> Iterator[tuple[int, np.ndarray]]:
        while start < end:
            page = self._pages[start // PAGE][start % PAGE :][: end - start]
            yield start, page
            start += len(page)


class CosineIndex(TextIndex):
    def __init__(self, store: Store, step: str, threshold: float, model: str) -> None:
        super().__init__(store, step)
        self.method = f"a cosine of {threshold} or more under {model}"
        self._threshold = threshold
        self._ahead: dict[bytes, _Nearest] = {}  # by sort key, among the first `_searched` vectors
        self._searched = 0

    @cached_property
    def vectors(self) -> Vectors:
        vectors = Vectors()
        for sort_key, text, data in self._store.seen.vectors(self._step):
            vectors.append(sort_key, text, windows_from(data))
        return vectors

    def look_ahead(self, passages: list[Passage]) -> None:
        """One matrix product reads the earlier vectors once, and not once for each passage."""
        self._searched = bisect_left(self.vectors.places, passages[0].sort_key)
        queries = np.stack([_mean(cast(np.ndarray, each.windows)) for each in passages])
        found = self.vectors.nearest(queries, 0, self._searched)
        self._ahead = {each.sort_key: near for each, near in zip(passages, found, strict=True)}

    def find(self, passage: Passage) -> str | None:
        vectors = self.vectors
        windows = cast(np.ndarray, passage.windows)
        start = self._searched if passage.sort_key in self._ahead else 0
        (latest,) = vectors.nearest(
            _mean(windows)[None], start, bisect_left(vectors.places, passage.sort_key)
        )
        nearest = max(
            self._ahead.get(passage.sort_key, latest), latest, key=lambda each: each.cosine
        )
        if nearest.number < 0:
            return None
        # A product's rounding depends on its shape, so the deciding cosine is computed alone.
        cosine = _similarity(vectors.windows(nearest.number), windows)
        seen = self._store.seen
        other = vectors.texts[nearest.number]
        self._store.neighbours.add(self._step, passage.sort_key, passage.text, cosine, other)
        if cosine < self._threshold:
            return None
        return f"duplicate of {seen.text(other)[0]} (similarity {cosine:.2f})"

    def add(self, passage: Passage) -> None:
        """A reference has no vector yet."""
        seen = self._store.seen
        sort_key = passage.sort_key
        windows = passage.windows
        if windows is not None and self.vectors.places[-1:] >= [sort_key]:
            return
        text = seen.add([], sort_key, passage.row, encoded(passage.text))
        seen.add_vector(self._step, sort_key, text, None if windows is None else windows.tobytes())
        if windows is not None:
            self.vectors.append(sort_key, text, windows)

    def unembedded(self, count: int) -> list[tuple[bytes, int, str]]:
        """The sort key, number and text of the next references that are not yet in `vectors`."""
        after = self.vectors.places[-1] if self.vectors.places else b""
        seen = self._store.seen
        return [
            (sort_key, text, seen.text(text)[1])
            for sort_key, text in seen.without_vector(self._step, after, count)
        ]


def windows_from(data: bytes) -> np.ndarray:
    """A text's vectors. Each has length 1, so the sum of all squares is their number."""
    numbers = np.frombuffer(data, np.float32)
    squares = float(numbers @ numbers)
    return numbers.reshape(round(squares) if squares > 1 else 1, -1)


def _mean(windows: np.ndarray) -> np.ndarray:
    if len(windows) == 1:
        return windows[0]
    total: np.ndarray = windows.sum(axis=0)
    return total / np.linalg.norm(total)


def _similarity(one: np.ndarray, other: np.ndarray) -> float:
    """Each window of either text has a best match in the other. This is the worst of those."""
    cosines = one.astype(float) @ other.astype(float).T
    return round(float(min(cosines.max(axis=0).min(), cosines.max(axis=1).min())), 6)
