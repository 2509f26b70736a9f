"""Texts whose runs of characters overlap. MinHash proposes pairs, which are then compared."""

from __future__ import annotations

import re
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING

import numpy as np

from pipeline.steps.dedup.index import ExactIndex, Passage, TextIndex, encoded
from pipeline.store import Store

if TYPE_CHECKING:
    from datasketch import MinHash

SHINGLE = 5  # characters, which suits short texts and scripts with no spaces
PERMUTATIONS = 128
RECALL = 0.95  # the least chance that a pair just at the threshold shares a band


class MinHashIndex(TextIndex):
    def __init__(self, store: Store, step: str, threshold: float) -> None:
        super().__init__(store, step)
        self.method = f"a Jaccard similarity of {threshold} or more"
        self._threshold, self._banding = threshold, _Banding(threshold)
        self._exact = ExactIndex(store, step)  # which finds the texts that differ only in form
        self._sketch = lru_cache(1)(self._sketch_of)  # `add` follows `find`

    def find(self, passage: Passage) -> str | None:
        text = _normal(passage.text)
        if reason := self._exact.find(replace(passage, text=text)):
            return reason
        shingles, bands = self._sketch(text)
        compared = (
            (_jaccard(shingles, _shingles(_normal(other))), number, row)
            for number, row, other in self._store.seen.similar(bands, before=passage.sort_key)
        )
        if not (nearest := max(compared, key=lambda each: each[0], default=None)):
            return None
        similarity, number, row = nearest
        self._store.neighbours.add(self._step, passage.sort_key, passage.text, similarity, number)
        if similarity < self._threshold:
            return None
        return f"duplicate of {row} (similarity {similarity:.2f})"

    def add(self, passage: Passage) -> None:
        _, bands = self._sketch(text := _normal(passage.text))
        self._exact.add(replace(passage, text=text))
        self._store.seen.add(bands, passage.sort_key, passage.row, encoded(passage.text))

    def _sketch_of(self, text: str) -> tuple[np.ndarray, list[int]]:
        shingles = _shingles(text)
        return shingles, [self._hash(band) for band in self._banding.bands(shingles)]


class _Banding:
    """Cuts a MinHash into the longest bands that still find pairs as alike as `threshold`."""

    def __init__(self, threshold: float) -> None:
        self._width = max(
            width
            for width in range(1, PERMUTATIONS + 1)
            if width == 1 or 1 - (1 - threshold**width) ** (PERMUTATIONS // width) >= RECALL
        )

    @cached_property
    def _minhash(self) -> MinHash:
        from datasketch import MinHash

        return MinHash(PERMUTATIONS, hashfunc=int)

    def bands(self, shingles: np.ndarray) -> list[bytes]:
        self._minhash.clear()
        for start in range(0, len(shingles), 10_000):  # it builds a shingles x permutations array
            self._minhash.update_batch(shingles[start : start + 10_000].tolist())
        count = PERMUTATIONS // self._width
        bands = self._minhash.hashvalues[: count * self._width].reshape(count, self._width)
        return [bytes([number]) + band.tobytes() for number, band in enumerate(bands)]


def _normal(text: str) -> str:
    """Without case, spacing or the punctuation that ends a word."""
    return " ".join(re.sub(r"[.,;:!?]+(?!\S)", "", text.casefold()).split())


def _shingles(text: str) -> np.ndarray:
    """The distinct 32-bit hashes of a text's runs of characters, sorted."""
    codes = np.frombuffer(text.ljust(SHINGLE).encode("utf-32-le", "surrogatepass"), np.uint32)
    hashes = codes[: len(codes) - SHINGLE + 1]
    for offset in range(1, SHINGLE):
        hashes = hashes * np.uint32(0x01000193) + codes[offset : offset + len(hashes)]
    hashes.sort()
    return hashes[np.concatenate(([True], hashes[1:] != hashes[:-1]))]


def _jaccard(a: np.ndarray, b: np.ndarray) -> float:
    common = len(np.intersect1d(a, b, assume_unique=True))
    return common / (len(a) + len(b) - common)
