"""One layer's state in the `fused` layout: a slot for each row, for each kind of layer."""

from dataclasses import dataclass, field, replace

import mlx.core as mx
import numpy as np
from mlx_lm.models.cache import ArraysCache, CacheList

from pipeline.engine.kv.attention import unfused_attention
from pipeline.engine.kv.buffer import Encoded, SlotMapping, buffers, from_cache, to_cache
from pipeline.engine.kv.layout import LONGEST_DRAFT, UNLIMITED
from pipeline.engine.model.hooks import Function
from pipeline.engine.model.specs import AttentionSpec, MlxLmCache, RecurrentSpec

DECODE_WIDTH = 16  # feeds up to this long count as decoding: a token and its draft


@dataclass(frozen=True)
class Ring:
    """Which cell holds which position. The first `keep` stay; the rest wrap around."""

    window: int = UNLIMITED
    keep: int = 0

    @property
    def slack(self) -> int:
        """Cells beyond the window, so that a feed overwrites nothing its first token sees."""
        return min(max(self.window, LONGEST_DRAFT + 1), 256)

    @property
    def size(self) -> int:
        return self.keep + self.window + self.slack

    def cells(self, positions: np.ndarray) -> np.ndarray:
        wrapped = self.keep + (positions - self.keep) % (self.size - self.keep)
        return np.where(positions < self.keep, positions, wrapped)

    def kept_positions(self, length: int) -> np.ndarray:
        positions = np.arange(length)
        return positions[(positions < self.keep) | (positions >= length - self.window)]


@dataclass
class MicroBatch:
    """A rectangle of queries. A row that only fills a gap between slots has a count of zero."""

    slots: np.ndarray
    starts: np.ndarray
    counts: np.ndarray
    causal: bool
    _masks: dict[tuple[Ring, int | None], mx.array] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.width = int(self.counts.max())
        self.length = int((self.starts + self.counts).max())
        self.real = np.arange(self.width) < self.counts[:, None]
        first = int(self.slots[0])
        last = int(self.slots[-1])
        # A slice is a view of the buffers. Indices copy, but only the rows of this batch.
        has_no_gap = last - first + 1 == len(self.slots)
        self.rows = slice(first, last + 1) if has_no_gap else mx.array(self.slots)

    def mask(self, ring: Ring, window: int | None) -> mx.array:
        if (ring, window) not in self._masks:
            self._masks[ring, window] = self._make_mask(ring, window)
        return self._masks[ring, window]

    def _make_mask(self, ring: Ring, window: int | None) -> mx.array:
        """Which cells each query sees. `last`, `query` and `key` are positions in a row."""
        last = mx.array(np.maximum(self.starts + self.counts - 1, 0))[:, None, None, None]
        query = mx.array(self.starts)[:, None, None, None] + mx.arange(self.width)[:, None]
        query = mx.minimum(query, last)
        cell = mx.arange(min(self.length, ring.size))
        key = cell
        if self.length > ring.size:  # a cell holds the latest position that has wrapped onto it
            lap = ring.size - ring.keep
            laps = mx.maximum(last - cell, 0) // lap
            key = mx.where(cell < ring.keep, cell, cell + laps * lap)
        reach = min(window or ring.window, ring.window)
        is_near = (key > query - reach) | (key < ring.keep)
        newest = query if self.causal else last
        return is_near & (key <= newest)


@dataclass
class Writes:
    """Where the real tokens of a pass go."""

    slots: np.ndarray
    positions: np.ndarray
    _places: dict[Ring, SlotMapping] = field(default_factory=dict)

    def places(self, ring: Ring) -> SlotMapping:
        if ring not in self._places:
            self._places[ring] = SlotMapping(self.slots, ring.cells(self.positions))
        return self._places[ring]


class AttentionSlots:
    """Keys and values, for full attention or a sliding window."""

    def __init__(self, spec: AttentionSpec, attention: Function) -> None:
        self.spec = spec
        self._buffers = buffers(spec)
        self._attention = attention
        self.ring = Ring(spec.window, spec.keep) if spec.window else Ring()

    def slot_bytes(self, capacity: int) -> int:
        return sum(buffer.cell_bytes for buffer in self._buffers) * min(capacity, self.ring.size)

    def resize(self, slots: int, capacity: int) -> None:
        for buffer in self._buffers:
            buffer.resize(slots, min(capacity, self.ring.size))

    def arrays(self) -> list[mx.array]:
        return [part for buffer in self._buffers for part in buffer.parts]

    def write(self, writes: Writes, *pair: mx.array) -> None:
        for buffer, x in zip(self._buffers, pair, strict=True):
            buffer.write(writes.places(self.ring), buffer.encode(x))

    def stored(self, batch: MicroBatch) -> list[list[Encoded]]:
        """The batch's keys and its values, each as runs of positions."""
        views = (buffer.view() for buffer in self._buffers)
        return [[view.map(lambda x: x[:, :, : batch.length][batch.rows])] for view in views]

    def read(self, batch: MicroBatch) -> list[mx.array]:
        return [mx.concatenate([run.decode() for run in x], axis=2) for x in self.stored(batch)]

    def attend(
        self,
        batch: MicroBatch,
        queries: mx.array,
        scale: float,
        window: int | None,
        sinks: mx.array | None,
    ) -> mx.array:
        mask = batch.mask(self.ring, window)
        # Unpacking pays only for a prompt, whose many queries share the work.
        if self.spec.quantization and batch.width <= DECODE_WIDTH:
            keys, values = self.stored(batch)
            return unfused_attention(queries, keys, values, scale, mask, sinks)
        return self._attention(queries, *self.read(batch), scale=scale, mask=mask, sinks=sinks)

    def _places(self, slot: int, length: int) -> SlotMapping:
        positions = self.ring.kept_positions(length)
        return SlotMapping(np.full(len(positions), slot), self.ring.cells(positions))

    def export(self, slot: int, length: int) -> MlxLmCache:
        places = self._places(slot, length)
        keys, values = (buffer.gather(buffer.index(places)) for buffer in self._buffers)
        return to_cache(self.spec, keys, values, length)

    def restore(self, slot: int, cache: MlxLmCache | None, length: int) -> None:
        """Load a cache that `export` made. A new row needs nothing: the mask hides old cells."""
        if cache is not None:
            for buffer, x in zip(self._buffers, from_cache(self.spec, cache, length), strict=True):
                buffer.write(self._places(slot, length), x)


class LateQuantizedSlots(AttentionSlots):
    """Quantized keys and values, beside an exact copy of the first positions."""

    def __init__(self, spec: AttentionSpec, attention: Function) -> None:
        super().__init__(spec, attention)
        self._start = spec.quantized_from
        self._exact = AttentionSlots(replace(spec, quantization=None), attention)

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

    def stored(self, batch: MicroBatch) -> list[list[Encoded]]:
        start = self._start
        exact = self._exact.stored(batch)
        if batch.length <= start:
            return exact
        return [
            [head.map(lambda x: x[:, :, :start]), tail.map(lambda x: x[:, :, start:])]
            for (head,), (tail,) in zip(exact, super().stored(batch), strict=True)
        ]

    def export(self, slot: int, length: int) -> MlxLmCache:
        exact = self._exact.export(slot, min(length, self._start))
        return CacheList(exact, super().export(slot, length))

    def restore(self, slot: int, cache: MlxLmCache | None, length: int) -> None:
        if cache is not None:
            self._exact.restore(slot, cache[0], min(length, self._start))
            super().restore(slot, cache[1], length)


class RecurrentSlots:
    """The fixed-size state of a convolution or state-space layer."""

    def __init__(self, spec: RecurrentSpec) -> None:
        self._spec = spec
        self._states = {index: x[:0] for index, x in enumerate(spec.zeros) if x is not None}

    def slot_bytes(self, capacity: int) -> int:
        return 2 * self._spec.nbytes  # a step makes the new state beside the old

    def resize(self, slots: int, capacity: int) -> None:
        for index, old in self._states.items():
            spare = mx.zeros((max(slots - len(old), 0), *old.shape[1:]), old.dtype)
            self._states[index] = mx.concatenate([old[:slots], spare])
            mx.eval(self._states[index])

    def arrays(self) -> list[mx.array]:
        return list(self._states.values())

    def _cache(self, rows: slice | mx.array) -> ArraysCache:
        cache = ArraysCache(len(self._spec.zeros))
        for index, state in self._states.items():
            cache[index] = state[rows]
        return cache

    def before(self, batch: MicroBatch) -> ArraysCache:
        cache = self._cache(batch.rows)
        if not batch.real[batch.counts > 0].all():
            cache.prepare(lengths=np.maximum(batch.counts, 1).tolist())
        return cache

    def after(self, batch: MicroBatch, cache: ArraysCache) -> None:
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


Slots = AttentionSlots | RecurrentSlots


def slots_for(spec: AttentionSpec | RecurrentSpec, attention: Function) -> Slots:
    if isinstance(spec, RecurrentSpec):
        return RecurrentSlots(spec)
    if spec.quantized_from:
        return LateQuantizedSlots(spec, attention)
    return AttentionSlots(spec, attention)


def copy_slot(layer: Slots, slots: int, source: int, target: int) -> None:
    """Copy one whole slot onto another. Every array has an equal share of rows for each."""
    for array in layer.arrays():
        share = len(array) // slots
        copy = array[mx.arange(source * share, (source + 1) * share)]
        mx.eval(copy)  # a write cannot be in place while something still reads the array
        array[target * share : (target + 1) * share] = copy
