"""The `dedup` step: exact by a hash, or near by MinHash bands checked against the texts."""

from __future__ import annotations

import hashlib
import re
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from pipeline.feedback.errors import JobError
from pipeline.job import steps as written
from pipeline.job.job import Location
from pipeline.steps.base import Context, Filtered, OrderedStep
from pipeline.steps.item import Item

if TYPE_CHECKING:
    from datasketch import MinHash

SHINGLE = 5  # characters, which suits short texts and scripts with no spaces
PERMUTATIONS = 128
RECALL = 0.95  # the least chance that a pair just at the threshold shares a band


class Dedup(OrderedStep):
    def __init__(
        self, context: Context, location: Location, name: str, spec: written.DedupSpec
    ) -> None:
        super().__init__(context, location, name)
        self._text = self.template(spec.dedup, "dedup")
        if not self._text.reads:
            raise JobError(
                f"{self.where('dedup')}: this template is the same for every row; "
                f'write "{{{{ {spec.dedup} }}}}"'
            )
        self._salt = str(location).encode()
        self._near = _Near(spec.similarity) if spec.similarity else None

    def apply(self, item: Item) -> None:
        text, near, seen = self._text.render(item), self._near, self.context.index.seen
        data = (_normal(text) if near else text).encode(errors="surrogatepass")
        if first := seen.claim(self._hash(data), item.place, _label(item)):
            raise Filtered(f"duplicate of {first}")
        if near:
            shingles = _shingles(data)
            bands = [self._hash(band) for band in near.bands(shingles)]
            for row, other in seen.similar(bands, before=item.place):
                if (similarity := _jaccard(shingles, _shingles(other))) >= near.threshold:
                    raise Filtered(f"duplicate of {row} (similarity {similarity:.2f})")
            seen.add(bands, item.place, _label(item), data)

    def _hash(self, data: bytes) -> int:
        digest = hashlib.blake2b(self._salt + data, digest_size=8).digest()
        return int.from_bytes(digest, signed=True)


class _Near:
    """Cuts a MinHash into the longest bands that still find pairs as alike as `threshold`."""

    def __init__(self, threshold: float) -> None:
        self.threshold = threshold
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


def _shingles(data: bytes) -> np.ndarray:
    """The distinct 32-bit hashes of a text's runs of characters, sorted."""
    text = data.decode(errors="surrogatepass").ljust(SHINGLE)
    codes = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32)
    hashes = codes[: len(codes) - SHINGLE + 1]
    for offset in range(1, SHINGLE):
        hashes = hashes * np.uint32(0x01000193) + codes[offset : offset + len(hashes)]
    hashes.sort()
    return hashes[np.concatenate(([True], hashes[1:] != hashes[:-1]))]


def _jaccard(a: np.ndarray, b: np.ndarray) -> float:
    common = len(np.intersect1d(a, b, assume_unique=True))
    return common / (len(a) + len(b) - common)


def _label(item: Item) -> str:
    return f"{item.id}, sample {item.sample}" if item.sample else item.id
