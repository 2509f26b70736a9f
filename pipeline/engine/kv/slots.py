"""One layer's state in the `fused` layout: a slot for each row, for each kind of layer."""

from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.models.cache import ArraysCache, CacheList, RotatingKVCache

from pipeline.engine.kv.buffer import Buffer, Quantization, from_cache, to_cache


@dataclass(frozen=True)
class Ring:
    """Which cell holds which position. The first `keep` stay; the rest wrap around."""

    window: int = 1 << 30
    keep: int = 0

    @property
    def slack(self) -> int:
        """Cells beyond the window, so that a feed overwrites nothing its first token sees."""
        return min(max(self.window, 32), 256)

    @property
    def size(self) -> int:
        return self.keep + self.window + self.slack

    def cells(self, positions: np.ndarray) -> mx.array:
        wrapped = self.keep + (positions - self.keep) % (self.size - self.keep)
        return mx.array(np.where(positions < self.keep, positions, wrapped).astype(np.int32))

    def remembered(self, length: int) -> np.ndarray:
        positions = np.arange(length)
        return positions[(positions < self.keep) | (positions >= length - self.window)]


@dataclass
class Batch:
    """A rectangle of queries. A row that only fills a gap between slots has a count of zero."""

    slots: np.ndarray
    starts: np.ndarray
    counts: np.ndarray
    causal: bool
    _masks: dict[tuple[Ring, int | None], mx.array] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.width, self.length = int(self.counts.max()), int((self.starts + self.counts).max())
        self.real = np.arange(self.width) < self.counts[:, None]
        first, last = int(self.slots[0]), int(self.slots[-1])
        # A slice is a view of the buffers. Indices copy, but only the rows of this batch.
        whole = last - first + 1 == len(self.slots)
        self.rows: Any = slice(first, last + 1) if whole else mx.array(self.slots)

    def mask(self, ring: Ring, window: int | None) -> mx.array:
        if (ring, window) not in self._masks:
            last = mx.array(np.maximum(self.starts + self.counts - 1, 0))[:, None, None, None]
            query = mx.array(self.starts)[:, None, None, None] + mx.arange(self.width)[:, None]
            query = mx.minimum(query, last)
            key = cell = mx.arange(min(self.length, ring.size))
            if self.length > ring.size:
                lap = ring.size - ring.keep
                key = mx.where(
                    cell < ring.keep, cell, cell + mx.maximum(last - cell, 0) // lap * lap
                )
            near = (key > query - min(window or ring.window, ring.window)) | (key < ring.keep)
            self._masks[ring, window] = near & (key <= (query if self.causal else last))
        return self._masks[ring, window]


@dataclass
class Writes:
    """Where the real tokens of a pass go."""

    slots: np.ndarray
    positions: np.ndarray
    _places: dict[Ring, tuple[mx.array, mx.array]] = field(default_factory=dict)

    def places(self, ring: Ring) -> tuple[mx.array, mx.array]:
        if ring not in self._places:
            self._places[ring] = mx.array(self.slots), ring.cells(self.positions)
        return self._places[ring]


class AttentionSlots:
    """Keys and values, for full attention or a sliding window."""

    def __init__(self, example: Any, ring: Ring, quantization: Quantization | None) -> None:
        self.ring, self._quantization = ring, quantization
        self._buffers = [Buffer(x, quantization) for x in (example.keys, example.values)]

    def slot_bytes(self, capacity: int) -> int:
        return sum(buffer.cell_bytes for buffer in self._buffers) * min(capacity, self.ring.size)

    def resize(self, slots: int, capacity: int) -> None:
        for buffer in self._buffers:
            buffer.resize(slots, min(capacity, self.ring.size))

    def arrays(self) -> list[mx.array]:
        return [part for buffer in self._buffers for part in buffer.parts]

    def write(self, writes: Writes, *pair: mx.array) -> None:
        for buffer, x in zip(self._buffers, pair, strict=True):
            buffer.write(*writes.places(self.ring), x)

    def read(self, batch: Batch) -> list[mx.array]:
        return [buffer.read(batch.rows, batch.length) for buffer in self._buffers]

    def _places(self, slot: int, length: int) -> tuple[mx.array, mx.array]:
        positions = self.ring.remembered(length)
        return mx.full(len(positions), slot), self.ring.cells(positions)

    def export(self, slot: int, length: int) -> Any:
        keys, values = (buffer.export(*self._places(slot, length)) for buffer in self._buffers)
        if self.ring == Ring():
            return to_cache(keys, values, self._quantization)
        keep, size = self.ring.keep, self.ring.keep + self.ring.window
        return RotatingKVCache.from_state(
            (keys[0], values[0], length, keep, size, min(length, size))
        )

    def restore(self, slot: int, cache: Any, length: int) -> None:
        """Load a cache that `export` made. A new row needs nothing: the mask hides old cells."""
        if cache is not None:
            for buffer, parts in zip(self._buffers, from_cache(cache, length), strict=True):
                buffer.restore(*self._places(slot, length), parts)


class LateQuantizedSlots(AttentionSlots):
    """Quantized keys and values, beside an exact copy of the first `start` positions."""

    def __init__(self, example: Any, quantization: Quantization, start: int) -> None:
        super().__init__(example, Ring(), quantization)
        self._start, self._exact = start, AttentionSlots(example, Ring(), None)

    def slot_bytes(self, capacity: int) -> int:
        return super().slot_bytes(capacity) + self._exact.slot_bytes(min(capacity, self._start + 1))

    def resize(self, slots: int, capacity: int) -> None:
        super().resize(slots, capacity)
        self._exact.resize(slots, min(capacity, self._start + 1))

    def arrays(self) -> list[mx.array]:
        return super().arrays() + self._exact.arrays()

    def write(self, writes: Writes, *pair: mx.array) -> None:
        super().write(writes, *pair)
        # Later positions all land in one spare cell.
        self._exact.write(Writes(writes.slots, np.minimum(writes.positions, self._start)), *pair)

    def read(self, batch: Batch) -> list[mx.array]:
        pairs = zip(self._exact.read(batch), super().read(batch), strict=True)
        start = self._start
        return [mx.concatenate([a[:, :, :start], b[:, :, start:]], axis=2) for a, b in pairs]

    def export(self, slot: int, length: int) -> Any:
        exact = self._exact.export(slot, min(length, self._start))
        return CacheList(exact, super().export(slot, length))

    def restore(self, slot: int, cache: Any, length: int) -> None:
        if cache is not None:
            self._exact.restore(slot, cache[0], min(length, self._start))
            super().restore(slot, cache[1], length)


class RecurrentSlots:
    """The fixed-size state of a convolution or state-space layer."""

    def __init__(self, example: Any) -> None:
        self._size = len(example.cache)
        self._bytes = example.nbytes
        self._states = {
            index: mx.zeros((0, *state.shape[1:]), state.dtype)
            for index, state in enumerate(example.cache)
            if state is not None
        }

    def slot_bytes(self, capacity: int) -> int:
        return 2 * self._bytes  # a step makes the new state beside the old

    def resize(self, slots: int, capacity: int) -> None:
        for index, old in self._states.items():
            spare = mx.zeros((max(slots - len(old), 0), *old.shape[1:]), old.dtype)
            self._states[index] = mx.concatenate([old[:slots], spare])
            mx.eval(self._states[index])

    def arrays(self) -> list[mx.array]:
        return list(self._states.values())

    def _cache(self, rows: slice | mx.array) -> ArraysCache:
        cache = ArraysCache(self._size)
        for index, state in self._states.items():
            cache[index] = state[rows]
        return cache

    def before(self, batch: Batch) -> ArraysCache:
        cache = self._cache(batch.rows)
        if not batch.real[batch.counts > 0].all():
            cache.prepare(lengths=np.maximum(batch.counts, 1).tolist())
        return cache

    def after(self, batch: Batch, cache: ArraysCache) -> None:
        fed = np.flatnonzero(batch.counts)
        for index, state in self._states.items():
            if len(fed) == len(batch.slots):
                state[batch.rows] = cache[index]
            else:
                state[mx.array(batch.slots[fed])] = cache[index][mx.array(fed)]

    def export(self, slot: int, length: int) -> ArraysCache:
        return self._cache(mx.array([slot]))

    def restore(self, slot: int, cache: ArraysCache | None, length: int) -> None:
        for index, state in self._states.items():
            state[slot] = 0 if cache is None else cache[index][0]
