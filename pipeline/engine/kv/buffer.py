"""The array behind one layer's keys or values, plain or quantized."""

from typing import Any, NamedTuple

import mlx.core as mx
from mlx_lm.models.cache import KVCache, QuantizedKVCache


class Quantization(NamedTuple):
    group_size: int
    bits: int


class Buffer:
    """(rows, heads, cells, width), where a row is a slot or a page. Writes are in place."""

    def __init__(self, example: mx.array, quantization: Quantization | None) -> None:
        self.quantization = quantization
        self.dtype, self.width = example.dtype, example.shape[3]
        parts = self._encode(example[:, :, :1])
        self.cell_bytes = sum(part.nbytes for part in parts)
        self.parts = [mx.zeros((0, p.shape[1], 0, p.shape[3]), p.dtype) for p in parts]

    def _encode(self, x: mx.array) -> list[mx.array]:
        return list(mx.quantize(x, *self.quantization)) if self.quantization else [x]

    def resize(self, rows: int, cells: int) -> None:
        for index, old in enumerate(self.parts):
            kept = old[:rows, :, :cells]
            if old.shape[0] != rows or old.shape[2] != cells:
                new = mx.zeros((rows, old.shape[1], cells, old.shape[3]), old.dtype)
                if kept.size:
                    new[: kept.shape[0], :, : kept.shape[2]] = kept
                self.parts[index] = new
                mx.eval(new)  # now, so that only one layer is ever held twice

    def write(self, rows: mx.array, cells: mx.array, x: mx.array) -> None:
        """Store x, (tokens, heads, width), each token at its own row and cell."""
        for part, new in zip(self.parts, self._encode(x.astype(self.dtype)), strict=True):
            part[rows, :, cells] = new

    def read(self, rows: slice | mx.array, cells: int) -> mx.array:
        parts = [part[:, :, :cells][rows] for part in self.parts]
        return decode(parts, self.quantization)

    def export(self, rows: mx.array, cells: mx.array) -> list[mx.array]:
        """A copy of some tokens, still encoded, in the shape that mlx-lm's caches hold."""
        return [mx.contiguous(part[rows, :, cells].swapaxes(0, 1))[None] for part in self.parts]

    def restore(self, rows: mx.array, cells: mx.array, parts: list[mx.array]) -> None:
        for part, saved in zip(self.parts, parts, strict=True):
            part[rows, :, cells] = saved[0].swapaxes(0, 1).astype(part.dtype)


def decode(parts: list[mx.array], how: Quantization | None) -> mx.array:
    return (
        mx.dequantize(parts[0], parts[1], parts[2], how.group_size, how.bits) if how else parts[0]
    )


def to_cache(keys: list[mx.array], values: list[mx.array], how: Quantization | None) -> Any:
    length = keys[0].shape[2]
    if how:
        return QuantizedKVCache.from_state((tuple(keys), tuple(values), length, *how))
    return KVCache.from_state((keys[0], values[0], length))


def from_cache(cache: Any, length: int) -> list[list[mx.array]]:
    """The parts of the first `length` keys, and of their values."""
    pair = [[x] if isinstance(x, mx.array) else x for x in (cache.keys, cache.values)]
    return [[part[:, :, :length] for part in parts] for parts in pair]
