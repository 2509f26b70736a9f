"""The arrays behind one layer's keys and values, plain or quantized."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import mlx.core as mx
import numpy as np
from mlx_lm.models.cache import KVCache, QuantizedKVCache, RotatingKVCache

from pipeline.engine.model.specs import AttentionSpec, MlxLmCache, Quantization


class Encoded(NamedTuple):
    """Keys or values as they are stored: one array, or else codes, scales and biases."""

    parts: list[mx.array]
    quantization: Quantization | None

    @classmethod
    def of(cls, x: mx.array, how: Quantization | None) -> "Encoded":
        return cls(list(mx.quantize(x, *how)) if how else [x], how)

    def map(self, change: Callable[[mx.array], mx.array]) -> "Encoded":
        return Encoded([change(part) for part in self.parts], self.quantization)

    def decode(self) -> mx.array:
        how = self.quantization
        if not how:
            return self.parts[0]
        codes, scales, biases = self.parts
        return mx.dequantize(codes, scales, biases, how.group_size, how.bits)


@dataclass
class SlotMapping:
    """Where some tokens lie. Layers of the same shape share the index that follows from it."""

    blocks: np.ndarray  # each token's page, or its sequence's slot
    cells: np.ndarray  # and its offset in that
    _indices: dict[tuple[int, int], mx.array] = field(default_factory=dict)

    def index(self, heads: int, cells: int) -> mx.array:
        """(tokens, heads). One index, made on the host, lets a write be a single kernel."""
        if (heads, cells) not in self._indices:
            flat = (self.blocks[:, None] * heads + np.arange(heads)) * cells + self.cells[:, None]
            self._indices[heads, cells] = mx.array(flat.astype(np.uint32))
        return self._indices[heads, cells]


class Buffer:
    """(rows, heads, cells, size), where a row is a slot or a page.

    It is stored as (rows * heads * cells, size), so that a write needs only one index.
    """

    def __init__(self, spec: AttentionSpec, size: int) -> None:
        self._heads = spec.kv_heads
        self._dtype = spec.dtype
        self._quantization = spec.quantization
        self._rows = self._cells = 0
        example = self.encode(mx.zeros((spec.kv_heads, size))).parts
        self.cell_bytes = sum(part.nbytes for part in example)
        self.parts = [mx.zeros((0, part.shape[1]), part.dtype) for part in example]

    def encode(self, x: mx.array) -> Encoded:
        return Encoded(self.parts_of(x), self._quantization)

    def parts_of(self, x: mx.array) -> list[mx.array]:
        x = x.astype(self._dtype)
        return list(mx.quantize(x, *self._quantization)) if self._quantization else [x]

    def index(self, places: SlotMapping) -> mx.array:
        return places.index(self._heads, self._cells)

    def view(self) -> Encoded:
        return Encoded([self._shaped(part) for part in self.parts], self._quantization)

    def _shaped(self, part: mx.array) -> mx.array:
        return part.reshape(self._rows, self._heads, self._cells, part.shape[1])

    def resize(self, rows: int, cells: int) -> None:
        if (rows, cells) == (self._rows, self._cells):
            return
        for index, old in enumerate(self.parts):
            kept = self._shaped(old)[:rows, :, :cells]
            new = mx.zeros((rows, self._heads, cells, old.shape[1]), old.dtype)
            if kept.size:
                new[: kept.shape[0], :, : kept.shape[2]] = kept
            # After shrinking, `new` is a view that would keep the old array alive.
            self.parts[index] = mx.contiguous(new).flatten(0, 2)
            mx.eval(self.parts[index])  # now, so that only one layer is ever held twice
        self._rows = rows
        self._cells = cells

    def write(self, places: SlotMapping, new: Encoded) -> None:
        """Store (tokens, heads, size), in place."""
        for part, x in zip(self.parts, new.parts, strict=True):
            part[self.index(places)] = x.astype(part.dtype)

    def gather(self, index: mx.array) -> Encoded:
        return Encoded([part[index] for part in self.parts], self._quantization)


def buffers(spec: AttentionSpec) -> tuple[Buffer, Buffer]:
    return Buffer(spec, spec.key_size), Buffer(spec, spec.value_size)


def token_bytes(spec: AttentionSpec) -> int:
    return sum(buffer.cell_bytes for buffer in buffers(spec))


def to_cache(spec: AttentionSpec, keys: Encoded, values: Encoded, length: int) -> MlxLmCache:
    """mlx-lm's cache for (tokens, heads, size): all `length` of them, or those in the window."""

    def heads_first(part: mx.array) -> mx.array:
        return mx.contiguous(part.swapaxes(0, 1))[None]

    k = keys.map(heads_first).parts
    v = values.map(heads_first).parts
    if spec.window:
        size = spec.keep + spec.window
        return RotatingKVCache.from_state((k[0], v[0], length, spec.keep, size, min(length, size)))
    if keys.quantization:
        return QuantizedKVCache.from_state((tuple(k), tuple(v), length, *keys.quantization))
    return KVCache.from_state((k[0], v[0], length))


def from_cache(spec: AttentionSpec, cache: MlxLmCache, length: int) -> list[Encoded]:
    """The reverse of `to_cache`, for the first `length` tokens."""

    def tokens_first(stored: mx.array | tuple[mx.array, ...]) -> Encoded:
        parts = [stored] if isinstance(stored, mx.array) else stored
        return Encoded([part[0, :, :length].swapaxes(0, 1) for part in parts], spec.quantization)

    return [tokens_first(cache.keys), tokens_first(cache.values)]
