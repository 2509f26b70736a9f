"""The `fused` layout: each row has a slot, a prefix is copied into it, and MLX's attention runs.

It suits every kind of layer. A model whose attention goes through mlx-lm's helper gets its tokens
packed, and only the attention is padded. Any other gets length-sorted micro-batches: padded ones,
or, if its recurrent state would absorb the padding, ones of equal length.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import mlx.core as mx
import numpy as np
from mlx_lm.models.cache import CacheList

from pipeline.engine.kv.layout import Feed, Sequence, picks
from pipeline.engine.kv.slots import AttentionSlots, Batch, RecurrentSlots, Ring, Writes
from pipeline.engine.kv.snapshots import Snapshot, Snapshots
from pipeline.engine.model.network import Network, PackedCache

Form = Literal["packed", "padded", "unpadded"]

_GROWTH = 256  # cells added to every slot at once
_LAYER_BYTES = 1 << 32  # Metal gathers from a slice of a larger buffer with 32-bit offsets
_SHORT = 16  # feeds up to this long are a row's next token and its draft


@dataclass(eq=False, slots=True)
class _Row(Sequence):
    slot: int
    room: int


class _PaddedCache:
    """mlx-lm's cache protocol over one batch."""

    def __init__(self, layer: AttentionSlots, batch: Batch, writes: Writes, real: Any) -> None:
        self._layer, self._batch, self._writes, self._real = layer, batch, writes, real
        self.offset = mx.array(batch.starts)

    def make_mask(self, _: int, window_size: int | None = None, **__: Any) -> mx.array:
        return self._batch.mask(self._layer.ring, window_size)

    def update_and_fetch(self, *pair: mx.array) -> list[mx.array]:
        self._layer.write(self._writes, *(x.swapaxes(1, 2).flatten(0, 1)[self._real] for x in pair))
        return self._layer.read(self._batch)


@dataclass
class _Window:
    size: int | None


@dataclass
class _PackedCache(PackedCache):
    layer: AttentionSlots
    batches: list[tuple[Batch, mx.array]]  # each with the tokens that fill it
    order: mx.array  # where each token is among the batches' results
    writes: Writes
    offset: mx.array

    def make_mask(self, _: int, window_size: int | None = None, **__: Any) -> _Window:
        return _Window(window_size)

    def write(self, keys: mx.array, values: mx.array) -> None:
        self.layer.write(self.writes, keys, values)

    def attend(self, queries: mx.array, scale: float, mask: _Window | None, sinks: Any) -> Any:
        results = []
        for batch, tokens in self.batches:
            out = mx.fast.scaled_dot_product_attention(
                queries[tokens].swapaxes(1, 2),
                *self.layer.read(batch),
                scale=scale,
                mask=batch.mask(self.layer.ring, None if mask is None else mask.size),
                sinks=sinks,
            )
            results.append(out.swapaxes(1, 2).flatten(0, 1))
        return mx.concatenate(results)[self.order]


class FusedLayout(Snapshots):
    name = "fused"

    def __init__(self, network: Network, layers: list[Any], budget: int, form: Form) -> None:
        """`layers` holds each layer's slots, or a tuple of them where mlx-lm has a CacheList."""
        self._network, self._nested, self._budget = network, layers, budget
        self.form, self.packed = form, form == "packed"
        self._layers = list(_leaves(layers, layers))
        rings = [layer.ring for layer, _ in self._layers if isinstance(layer, AttentionSlots)]
        self.rewinds = len(rings) == len(self._layers)
        self.trims = self.rewinds and set(rings) == {Ring()}
        self.max_feed = min((r.slack for r in rings if r != Ring()), default=1 << 30)
        self._rows: dict[int, _Row] = {}
        self._slots = self._capacity = 0

    def _bytes(self, slots: int, capacity: int) -> int:
        return slots * sum(layer.slot_bytes(capacity) for layer, _ in self._layers)

    def _spare(self) -> int:
        return self._budget - self._snapshot_bytes - self._bytes(self._slots, self._capacity)

    def _fit(self, rows: int, room: int) -> bool:
        """Make the buffers hold this many rows, one of them this long. They seldom change."""
        if rows <= self._slots and room <= self._capacity:
            return True
        room = max([room, *(row.room for row in self._rows.values())])
        capacity = room + -room % _GROWTH
        # Rows leave a fifth for the prefixes that save them from prefilling.
        allowed = self._budget - max(self._snapshot_bytes, self._budget // 5 if rows > 1 else 0)
        slots = min(1 << (rows - 1).bit_length(), allowed // self._bytes(1, capacity))
        largest = max(layer.slot_bytes(capacity) for layer, _ in self._layers)
        slots = min(slots, max(_LAYER_BYTES // largest, 1))
        if slots < rows:
            return False
        self._compact()
        # Shrinking comes first, so that the buffers are never larger than both shapes.
        for shape in (min(slots, self._slots), min(capacity, self._capacity)), (slots, capacity):
            for layer, _ in self._layers:
                layer.resize(*shape)
        self._slots, self._capacity = slots, capacity
        return True

    def _compact(self) -> None:
        """Move the last rows into slots that no newcomer took, so that a slice covers all."""
        while self._rows and max(self._rows) >= len(self._rows):
            row = self._rows.pop(max(self._rows))
            caches, row.slot = self._export(row) if row.length else None, self._free_slot()
            self._seat(row, caches)

    def _free_slot(self) -> int:
        return next(slot for slot in range(self._slots) if slot not in self._rows)

    def _seat(self, row: _Row, caches: list[Any] | None) -> None:
        self._rows[row.slot] = row
        for layer, cache in _leaves(self._nested, caches):
            layer.restore(row.slot, cache, row.length)
        mx.eval(self._arrays())

    def _arrays(self) -> list[list[mx.array]]:
        return [layer.arrays() for layer, _ in self._layers]

    def _caches(self, make: Callable[[Any], Any]) -> list[Any]:
        return [CacheList(*map(make, x)) if isinstance(x, tuple) else make(x) for x in self._nested]

    def _export(self, row: Any) -> list[Any]:
        caches = self._caches(lambda layer: layer.export(row.slot, row.length))
        mx.eval([cache.state for cache in caches])
        return caches

    def open(self, prefix: Snapshot | None, length: int, room: int) -> _Row | None:
        if not self._fit(len(self._rows) + 1, room):
            return None
        row = _Row(length, self._free_slot(), room)
        self._seat(row, prefix.caches if prefix else None)
        return row

    def reserve(self, sequence: _Row, room: int) -> bool:
        if fits := self._fit(len(self._rows), room):
            sequence.room = max(sequence.room, room)
        return fits

    def close(self, sequence: _Row) -> None:
        del self._rows[sequence.slot]

    def forward(self, feeds: list[Feed], network: Any = None, causal: bool = True) -> Any:
        self._compact()
        network = network or self._network
        groups = _micro_batches(feeds, self.form)
        batches = [_batch(group, causal) for group in groups]
        if self.packed:
            logits = self._packed_pass(network, feeds, batches)
        else:
            parts, order = [], []
            for group, batch in zip(groups, batches, strict=True):
                mx.eval(self._arrays())  # a pass still reading them would force a copy
                parts.append(self._padded_pass(network, group, batch))
                order += [feed.sequence for feed in group for _ in range(feed.logits)]
            rank = {feed.sequence: index for index, feed in enumerate(feeds)}
            logits = None
            if order:
                back = mx.array(np.argsort([rank[row] for row in order], kind="stable"))
                logits = mx.concatenate([part for part in parts if part is not None])[back]
        for feed in feeds:
            feed.sequence.length += len(feed.tokens)
        mx.async_eval(self._arrays())
        return logits

    def _packed_pass(self, network: Any, feeds: list[Feed], batches: list[Batch]) -> Any:
        counts = np.array([len(feed.tokens) for feed in feeds])
        ends, slots = np.cumsum(counts), np.array([feed.sequence.slot for feed in feeds])
        firsts = np.zeros(self._slots, int)
        firsts[slots] = ends - counts
        shifts = [feed.sequence.length for feed in feeds] - firsts[slots]
        positions = (np.repeat(shifts, counts) + np.arange(ends[-1])).astype(np.int32)
        order, done, filled = np.zeros(ends[-1], np.int32), 0, []
        for batch in batches:
            tokens = np.where(batch.real, firsts[batch.slots, None] + np.arange(batch.width), 0)
            order[tokens[batch.real]] = done + np.flatnonzero(batch.real)
            done += tokens.size
            filled.append((batch, mx.array(tokens)))
        shared = mx.array(order), Writes(np.repeat(slots, counts), positions), mx.array(positions)
        caches = self._caches(lambda layer: _PackedCache(layer, filled, *shared))
        packed = mx.array([[token] for feed in feeds for token in feed.tokens])
        return network(packed, caches, picks(feeds, ends))

    def _padded_pass(self, network: Any, feeds: list[Feed], batch: Batch) -> Any:
        tokens = np.zeros(batch.real.shape, np.int32)
        tokens[batch.real] = [token for feed in feeds for token in feed.tokens]
        rows, columns = np.nonzero(batch.real)
        writes = Writes(batch.slots[rows], batch.starts[rows] + columns)
        real = mx.array(np.flatnonzero(batch.real))
        caches = self._caches(
            lambda layer: (
                layer.before(batch)
                if isinstance(layer, RecurrentSlots)
                else _PaddedCache(layer, batch, writes, real)
            )
        )
        ends = (np.arange(len(tokens)) * batch.width + batch.counts)[batch.counts > 0]
        logits = network(mx.array(tokens), caches, picks(feeds, ends))
        for layer, cache in _leaves(self._nested, caches):
            if isinstance(layer, RecurrentSlots):
                layer.after(batch, cache)
        return logits


def _leaves(layers: list[Any], caches: list[Any] | None) -> Iterator[tuple[Any, Any]]:
    for layer, cache in zip(layers, caches or [None] * len(layers), strict=True):
        if isinstance(layer, tuple):
            yield from ((part, cache and cache[index]) for index, part in enumerate(layer))
        else:
            yield layer, cache


def _micro_batches(feeds: list[Feed], form: Form) -> list[list[Feed]]:
    """Group feeds by length, with at most a quarter padding, or with none."""
    short, fill = _SHORT if form == "packed" else 1, 1 if form == "unpadded" else 0.75
    groups: list[list[Feed]] = []
    for feed in sorted(feeds, key=lambda feed: -len(feed.tokens)):
        width = len(groups[-1][0].tokens) if groups else 1 << 30
        # Rows with no draft stay apart: Metal has a faster kernel for a single query.
        if (width <= short and len(feed.tokens) > 1) or fill * width <= len(feed.tokens):
            groups[-1].append(feed)
        else:
            groups.append([feed])
    return [sorted(group, key=lambda feed: feed.sequence.slot) for group in groups]


def _batch(feeds: list[Feed], causal: bool) -> Batch:
    table = np.array([(f.sequence.slot, f.sequence.length, len(f.tokens)) for f in feeds], np.int32)
    slots = np.arange(table[0, 0], table[-1, 0] + 1)
    if table[:, 2].max() <= _SHORT and len(slots) <= 2 * len(feeds):
        # Computing a few gaps costs less than copying the KV of every row around them.
        whole = np.zeros((len(slots), 3), np.int32)
        whole[:, 0], whole[table[:, 0] - slots[0]] = slots, table
        table = whole
    return Batch(table[:, 0], table[:, 1], table[:, 2], causal)
