"""How `fused` cuts a pass into micro-batches, and the caches that show those to the model."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import mlx.core as mx
import numpy as np

from pipeline.engine.kv.layout import UNLIMITED, Feed, positions
from pipeline.engine.kv.slots import (
    DECODE_WIDTH,
    AttentionSlots,
    MicroBatch,
    Writes,
)
from pipeline.engine.model.hooks import AttentionCache, PackedCache

Form = Literal["packed", "padded", "unpadded"]


@dataclass(eq=False, slots=True)
class Slot:
    """Where a sequence's KV lies in the `fused` layout."""

    index: int
    expected_length: int


class PaddedCache(AttentionCache):
    """A layer's cache for one micro-batch, if its attention goes through mlx-lm's helper."""

    def __init__(
        self, layer: AttentionSlots, batch: MicroBatch, writes: Writes, real: mx.array
    ) -> None:
        self.layer = layer
        self.batch = batch
        self._writes = writes
        self._real = real
        self.offset = mx.array(batch.starts)

    def write(self, keys: mx.array, values: mx.array) -> None:
        pair = (x.swapaxes(1, 2).flatten(0, 1)[self._real] for x in (keys, values))
        self.layer.write(self._writes, *pair)

    def attend(
        self, queries: mx.array, scale: float, window: int | None, sinks: mx.array | None
    ) -> mx.array:
        return self.layer.attend(self.batch, queries, scale, window, sinks)


class ArrayCache:
    """Shows a `PaddedCache` to a model that needs its keys, values and mask as arrays."""

    def __init__(self, cache: PaddedCache) -> None:
        self._cache = cache
        self.offset = cache.offset

    def make_mask(self, _: int, window_size: int | None = None, **__: bool) -> mx.array:
        return self._cache.batch.mask(self._cache.layer.ring, window_size)

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> list[mx.array]:
        self._cache.write(keys, values)
        return self._cache.layer.read(self._cache.batch)


class Unpacking:
    """How the tokens of a packed pass fill its micro-batches."""

    def __init__(self, feeds: list[Feed[Slot]], causal: bool) -> None:
        self._feeds = feeds
        self._causal = causal
        counts = np.array([len(feed.tokens) for feed in feeds])
        slots = np.array([feed.kv.index for feed in feeds])
        firsts = np.zeros(slots.max() + 1, int)
        firsts[slots] = np.cumsum(counts) - counts
        order = np.zeros(counts.sum(), np.int32)
        done = 0
        self.batches: list[tuple[MicroBatch, mx.array]] = []
        for group in by_length(feeds, "packed"):
            batch = micro_batch(group, causal)
            tokens = np.where(batch.real, firsts[batch.slots, None] + np.arange(batch.width), 0)
            order[tokens[batch.real]] = done + np.flatnonzero(batch.real)
            done += tokens.size
            self.batches.append((batch, mx.array(tokens)))
        self.order = mx.array(order)  # where each token is among the batches' results
        self.writes = Writes(np.repeat(slots, counts), positions(feeds))
        self.offset = mx.array(self.writes.positions)

    @cached_property
    def narrowed(self) -> "Unpacking":
        return Unpacking([feed.narrowed() for feed in self._feeds if feed.logits], self._causal)


class SlotCache(PackedCache):
    """A layer's cache for a packed pass, which is padded only for attention."""

    def __init__(self, layer: AttentionSlots, unpacking: Unpacking) -> None:
        self._layer = layer
        self._whole = unpacking

    @property
    def _unpacking(self) -> Unpacking:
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


def by_length(feeds: list[Feed[Slot]], form: Form) -> list[list[Feed[Slot]]]:
    """Group feeds by length, with at most a quarter padding, or with none."""
    short = DECODE_WIDTH if form == "packed" else 1
    fill = 1 if form == "unpadded" else 0.75
    groups: list[list[Feed[Slot]]] = []
    for feed in sorted(feeds, key=lambda feed: -len(feed.tokens)):
        width = len(groups[-1][0].tokens) if groups else UNLIMITED
        # Rows with no draft stay apart: Metal has a faster kernel for a single query.
        joins_drafts = width <= short and len(feed.tokens) > 1
        if joins_drafts or fill * width <= len(feed.tokens):
            groups[-1].append(feed)
        else:
            groups.append([feed])
    return [sorted(group, key=lambda feed: feed.kv.index) for group in groups]


def micro_batch(feeds: list[Feed[Slot]], causal: bool) -> MicroBatch:
    table = np.array([(feed.kv.index, feed.start, len(feed.tokens)) for feed in feeds], np.int32)
    slots = np.arange(table[0, 0], table[-1, 0] + 1)
    if table[:, 2].max() <= DECODE_WIDTH and len(slots) <= 2 * len(feeds):
        # Computing a few gaps costs less than copying the KV of every row around them.
        whole = np.zeros((len(slots), 3), np.int32)
        whole[:, 0] = slots
        whole[table[:, 0] - slots[0]] = table
        table = whole
    return MicroBatch(table[:, 0], table[:, 1], table[:, 2], causal)
