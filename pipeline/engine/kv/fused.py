"""The `fused` layout: each row has a slot, a prefix is copied into it, and MLX's attention runs.

It suits every kind of layer. A model whose attention goes through mlx-lm's helper gets its tokens
packed, and only the attention is padded. Any other gets length-sorted micro-batches: padded ones,
or, if its recurrent state would absorb the padding, ones of equal length.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Literal

import mlx.core as mx
import numpy as np

from pipeline.engine.kv.layout import Feed, model_input, picks, positions
from pipeline.engine.kv.slots import (
    SHORT_FEED,
    AttentionSlots,
    MicroBatch,
    RecurrentSlots,
    Ring,
    Writes,
    move,
    slots_for,
)
from pipeline.engine.kv.snapshots import Snapshot, Snapshots
from pipeline.engine.model.hooks import Array, AttentionCache, PackedCache
from pipeline.engine.model.network import Forward
from pipeline.engine.model.specs import (
    AttentionSpec,
    LayerSpec,
    StockCache,
    flat_caches,
    flat_specs,
    nested_caches,
)

Form = Literal["packed", "padded", "unpadded"]

_GROWTH = 256  # cells added to every slot at once
_LAYER_BYTES = 1 << 32  # Metal gathers from a slice of a larger buffer with 32-bit offsets


@dataclass(eq=False, slots=True)
class Slot:
    index: int
    room: int


class _PaddedCache(AttentionCache):
    """Over one micro-batch, for a model whose attention goes through mlx-lm's helper."""

    def __init__(
        self, layer: AttentionSlots, batch: MicroBatch, writes: Writes, real: mx.array
    ) -> None:
        self.layer, self.batch, self._writes, self._real = layer, batch, writes, real
        self.offset = mx.array(batch.starts)

    def write(self, keys: mx.array, values: mx.array) -> None:
        pair = (x.swapaxes(1, 2).flatten(0, 1)[self._real] for x in (keys, values))
        self.layer.write(self._writes, *pair)

    def attend(
        self, queries: mx.array, scale: float, window: int | None, sinks: mx.array | None
    ) -> mx.array:
        return self.layer.attend(self.batch, queries, scale, window, sinks)


class _ArrayCache:
    """The same, for a model that needs its keys, values and mask as arrays."""

    def __init__(self, cache: _PaddedCache) -> None:
        self._cache, self.offset = cache, cache.offset

    def make_mask(self, _: int, window_size: int | None = None, **__: bool) -> mx.array:
        return self._cache.batch.mask(self._cache.layer.ring, window_size)

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> list[mx.array]:
        self._cache.write(keys, values)
        return self._cache.layer.read(self._cache.batch)


class _Unpacking:
    """How the tokens of a packed pass fill its micro-batches."""

    def __init__(self, feeds: list[Feed[Slot]], causal: bool) -> None:
        self._feeds, self._causal = feeds, causal
        counts = np.array([len(feed.tokens) for feed in feeds])
        slots = np.array([feed.kv.index for feed in feeds])
        firsts = np.zeros(slots.max() + 1, int)
        firsts[slots] = np.cumsum(counts) - counts
        order, done = np.zeros(counts.sum(), np.int32), 0
        self.batches: list[tuple[MicroBatch, mx.array]] = []
        for group in _by_length(feeds, "packed"):
            batch = _micro_batch(group, causal)
            tokens = np.where(batch.real, firsts[batch.slots, None] + np.arange(batch.width), 0)
            order[tokens[batch.real]] = done + np.flatnonzero(batch.real)
            done += tokens.size
            self.batches.append((batch, mx.array(tokens)))
        self.order = mx.array(order)  # where each token is among the batches' results
        self.writes = Writes(np.repeat(slots, counts), positions(feeds))
        self.offset = mx.array(self.writes.positions)

    @cached_property
    def narrowed(self) -> "_Unpacking":
        return _Unpacking([feed.narrowed() for feed in self._feeds if feed.logits], self._causal)


class _SlotCache(PackedCache):
    def __init__(self, layer: AttentionSlots, unpacking: _Unpacking) -> None:
        self._layer, self._whole = layer, unpacking

    @property
    def _unpacking(self) -> _Unpacking:
        return self._whole.narrowed if self.narrowed else self._whole

    @property
    def offset(self) -> mx.array:
        return self._unpacking.offset

    def write(self, keys: mx.array, values: mx.array) -> None:
        self._layer.write(self._whole.writes, keys.squeeze(2), values.squeeze(2))

    def attend(
        self, queries: mx.array, scale: float, window: int | None, sinks: mx.array | None
    ) -> mx.array:
        results = []
        for batch, tokens in self._unpacking.batches:
            rows = queries.squeeze(2)[tokens].swapaxes(1, 2)
            out = self._layer.attend(batch, rows, scale, window, sinks)
            results.append(out.swapaxes(1, 2).flatten(0, 1))
        return mx.concatenate(results)[self._unpacking.order][:, :, None]


class FusedLayout(Snapshots[Slot]):
    name = "fused"

    def __init__(
        self,
        network: Forward,
        specs: list[LayerSpec],
        budget: int,
        fuses: Callable[[AttentionSpec], bool],
        form: Form,
        narrows: bool = False,
        arrays: bool = False,
    ) -> None:
        """`arrays` is for a model that reads its keys and values itself."""
        self._network, self._specs, self._budget = network, specs, budget
        self.form, self.packed, self._narrows, self._arrays = (
            form,
            form == "packed",
            narrows,
            arrays,
        )
        self._layers = [slots_for(spec) for spec in flat_specs(specs)]
        self._attention = [layer for layer in self._layers if isinstance(layer, AttentionSlots)]
        self.rewinds = len(self._attention) == len(self._layers)
        if self.packed and not self.rewinds:
            raise NotImplementedError("recurrent layers in slots need rows")
        rings = {layer.ring for layer in self._attention}
        self.trims = self.rewinds and rings == {Ring()}
        self.max_feed = min((ring.slack for ring in rings - {Ring()}), default=1 << 30)
        self._fuses = fuses
        self._rows: dict[int, Slot] = {}
        self._slots = self._capacity = 0

    def snapshot_bytes(self, length: int) -> int:
        return sum(layer.slot_bytes(length) for layer in self._layers)

    def score_bytes(self, tokens: int) -> int:
        def stores(spec: AttentionSpec) -> bool:
            in_place = spec.quantization is not None and tokens <= SHORT_FEED
            return in_place or not self.packed or not self._fuses(spec)

        specs = (layer.spec for layer in self._attention if stores(layer.spec))
        return max((6 * s.dtype.size * max(s.query_heads, 32) for s in specs), default=0)

    def _spare(self) -> int:
        return self._budget - self._held_bytes - self._slots * self.snapshot_bytes(self._capacity)

    def _fit(self, rows: int, room: int) -> bool:
        """Make the buffers hold this many rows, one of them this long. They seldom change."""
        if rows <= self._slots and room <= self._capacity:
            return True
        room = max([room, *(row.room for row in self._rows.values())])
        capacity = room + -room % _GROWTH
        # Rows leave a fifth for the prefixes that save them from prefilling.
        allowed = self._budget - max(self._held_bytes, self._budget // 5 if rows > 1 else 0)
        slots = min(1 << (rows - 1).bit_length(), allowed // self.snapshot_bytes(capacity))
        largest = max(layer.slot_bytes(capacity) for layer in self._layers)
        slots = min(slots, max(_LAYER_BYTES // largest, 1))
        if slots < rows:
            return False
        self._compact()
        # Shrinking comes first, so that the buffers are never larger than both shapes.
        for shape in (min(slots, self._slots), min(capacity, self._capacity)), (slots, capacity):
            for layer in self._layers:
                layer.resize(*shape)
        self._slots, self._capacity = slots, capacity
        return True

    def _compact(self) -> None:
        """Move the last rows into slots that no newcomer took, so that a slice covers all."""
        while self._rows and max(self._rows) >= len(self._rows):
            row, target = self._rows.pop(max(self._rows)), self._free_slot()
            for layer in self._layers:
                move(layer, self._slots, row.index, target)
            row.index, self._rows[target] = target, row

    def _free_slot(self) -> int:
        return next(slot for slot in range(self._slots) if slot not in self._rows)

    def _pending(self) -> list[list[mx.array]]:
        return [layer.arrays() for layer in self._layers]

    def _copy(self, kv: Slot, length: int) -> list[StockCache]:
        caches = [layer.export(kv.index, length) for layer in self._layers]
        mx.eval([cache.state for cache in caches])
        return nested_caches(self._specs, iter(caches))

    def open(self, prefix: Snapshot | None, length: int, room: int) -> Slot | None:
        if not self._fit(len(self._rows) + 1, room):
            return None
        row = Slot(self._free_slot(), room)
        self._rows[row.index] = row
        caches = flat_caches(self._specs, prefix.caches) if prefix else [None] * len(self._layers)
        for layer, cache in zip(self._layers, caches, strict=True):
            layer.restore(row.index, cache, length)
        mx.eval(self._pending())
        return row

    def reserve(self, kv: Slot, start: int, end: int) -> bool:
        if fits := self._fit(len(self._rows), end):
            kv.room = max(kv.room, end)
        return fits

    def close(self, kv: Slot) -> None:
        del self._rows[kv.index]

    def forward(
        self, feeds: list[Feed[Slot]], unread: Array | None = None, block: Forward | None = None
    ) -> Array | None:
        self._compact()
        if self.packed:
            unpacking = _Unpacking(feeds, causal=block is None)
            caches = (_SlotCache(layer, unpacking) for layer in self._attention)
            tokens = np.array([[token] for feed in feeds for token in feed.tokens])
            logits = (block or self._network)(
                model_input(tokens, unread),
                nested_caches(self._specs, caches),
                picks(feeds, accumulate(len(feed.tokens) for feed in feeds)),
                self._narrows,
            )
        else:
            logits = self._padded_passes(feeds, unread)
        mx.async_eval(self._pending())
        return logits

    def _padded_passes(self, feeds: list[Feed[Slot]], unread: Array | None) -> mx.array | None:
        parts: list[Array | None] = []
        order = []
        for group in _by_length(feeds, self.form):
            if parts:
                mx.eval(self._pending(), parts)  # a pass still reading them would force a copy
            parts.append(self._padded_pass(group, unread))
            order += [feed.kv for feed in group for _ in range(feed.logits)]
        if not order:
            return None
        rank = {feed.kv: index for index, feed in enumerate(feeds)}
        back = mx.array(np.argsort([rank[row] for row in order], kind="stable"))
        return mx.concatenate([part for part in parts if isinstance(part, mx.array)])[back]

    def _padded_pass(self, feeds: list[Feed[Slot]], unread: Array | None) -> Array | None:
        batch = _micro_batch(feeds, causal=True)
        tokens = np.zeros(batch.real.shape, np.int32)
        tokens[batch.real] = [token for feed in feeds for token in feed.tokens]
        rows, columns = np.nonzero(batch.real)
        writes = Writes(batch.slots[rows], batch.starts[rows] + columns)
        real = mx.array(np.flatnonzero(batch.real))
        caches: list[StockCache] = []
        for layer in self._layers:
            if isinstance(layer, RecurrentSlots):
                caches.append(layer.before(batch))
            else:
                cache = _PaddedCache(layer, batch, writes, real)
                caches.append(_ArrayCache(cache) if self._arrays else cache)
        ends = (np.arange(len(tokens)) * batch.width + batch.counts)[batch.counts > 0]
        nested = nested_caches(self._specs, iter(caches))
        logits = self._network(model_input(tokens, unread), nested, picks(feeds, ends))
        for layer, state in zip(self._layers, caches, strict=True):
            if isinstance(layer, RecurrentSlots):
                layer.after(batch, state)
        return logits


def _by_length(feeds: list[Feed[Slot]], form: Form) -> list[list[Feed[Slot]]]:
    """Group feeds by length, with at most a quarter padding, or with none."""
    short, fill = SHORT_FEED if form == "packed" else 1, 1 if form == "unpadded" else 0.75
    groups: list[list[Feed[Slot]]] = []
    for feed in sorted(feeds, key=lambda feed: -len(feed.tokens)):
        width = len(groups[-1][0].tokens) if groups else 1 << 30
        # Rows with no draft stay apart: Metal has a faster kernel for a single query.
        if (width <= short and len(feed.tokens) > 1) or fill * width <= len(feed.tokens):
            groups[-1].append(feed)
        else:
            groups.append([feed])
    return [sorted(group, key=lambda feed: feed.kv.index) for group in groups]


def _micro_batch(feeds: list[Feed[Slot]], causal: bool) -> MicroBatch:
    table = np.array([(feed.kv.index, feed.start, len(feed.tokens)) for feed in feeds], np.int32)
    slots = np.arange(table[0, 0], table[-1, 0] + 1)
    if table[:, 2].max() <= SHORT_FEED and len(slots) <= 2 * len(feeds):
        # Computing a few gaps costs less than copying the KV of every row around them.
        whole = np.zeros((len(slots), 3), np.int32)
        whole[:, 0], whole[table[:, 0] - slots[0]] = slots, table
        table = whole
    return MicroBatch(table[:, 0], table[:, 1], table[:, 2], causal)
