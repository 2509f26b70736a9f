"""The `shared` layout: a prefix's KV is stored once, and all its rows read it together.

Every pass is packed, so the model computes no padding. Attention layers keep pages, from one pool
for each window size. Recurrent layers keep a state for each sequence, and one for each snapshot.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate

import mlx.core as mx
import numpy as np

from pipeline.engine.arrays import Array
from pipeline.engine.kv import recurrent
from pipeline.engine.kv.buffer import SlotMapping, from_cache, to_cache, token_bytes
from pipeline.engine.kv.layout import UNLIMITED, Feed, logit_indices, model_input, positions
from pipeline.engine.kv.page_plan import SHORT_FEED, PagePlan, Span
from pipeline.engine.kv.page_table import PAGE, PagePool, PageTable
from pipeline.engine.kv.pages import LayerPages
from pipeline.engine.model.hooks import PackedCache
from pipeline.engine.model.network import Forward
from pipeline.engine.model.specs import (
    AttentionSpec,
    LayerSpec,
    MlxLmCache,
    RecurrentSpec,
    flat_caches,
    flat_specs,
    nested_caches,
)

_LEAST_GROWTH = 64  # pages


@dataclass(eq=False, slots=True)
class PagedKV:
    """The page tables and recurrent state of a sequence or a snapshot."""

    tables: dict[PagePool, PageTable]
    state: recurrent.State
    state_bytes: int


@dataclass
class _PagedLayer:
    spec: AttentionSpec
    pool: PagePool
    pages: LayerPages


@dataclass
class _PackedFeeds:
    """A pass's feeds in the order of its tokens."""

    feeds: list[Feed[PagedKV]]
    causal: bool
    numpy_inputs: bool
    _plans: dict[tuple[PagePool, int | None], PagePlan] = field(default_factory=dict)

    @cached_property
    def offset(self) -> Array:
        return positions(self.feeds) if self.numpy_inputs else mx.array(positions(self.feeds))

    @cached_property
    def narrowed(self) -> "_PackedFeeds":
        feeds = [feed.narrowed() for feed in self.feeds if feed.logits]
        return _PackedFeeds(feeds, self.causal, self.numpy_inputs)

    def plan(self, pool: PagePool, window: int | None = None) -> PagePlan:
        window = min(filter(None, (window, pool.window)), default=None)
        if (pool, window) not in self._plans:
            spans = [Span(feed.kv.tables[pool], feed.start, feed.end) for feed in self.feeds]
            self._plans[pool, window] = PagePlan(spans, window, self.causal)
        return self._plans[pool, window]


class _PagedCache(PackedCache):
    def __init__(self, layer: _PagedLayer, feeds: _PackedFeeds) -> None:
        self._layer, self._feeds = layer, feeds

    @property
    def offset(self) -> Array:
        return (self._feeds.narrowed if self.narrowed else self._feeds).offset

    def write(self, keys: mx.array, values: mx.array) -> None:
        places = self._feeds.plan(self._layer.pool).places
        self._layer.pages.write(places, keys.squeeze(2), values.squeeze(2))

    def attend(
        self, queries: mx.array, scale: float, window: int | None, sinks: mx.array | None
    ) -> mx.array:
        feeds = self._feeds.narrowed if self.narrowed else self._feeds
        plan = feeds.plan(self._layer.pool, window)
        out = self._layer.pages.attend(plan, queries.squeeze(2), scale, sinks)
        return out.reshape(*queries.shape[:3], -1)


class SharedLayout:
    name = "shared"
    packed = can_undo_drafts = True
    max_feed = UNLIMITED

    def __init__(
        self,
        network: Forward,
        specs: list[LayerSpec],
        budget: int,
        make_pages: Callable[[AttentionSpec, int], LayerPages],
        narrows: bool,
        numpy_inputs: bool = False,
    ) -> None:
        """`make_pages` is given the most pages that fit."""
        self._network, self._specs, self._spare = network, specs, budget
        self._narrows, self._numpy_inputs = narrows, numpy_inputs
        flat = dict(enumerate(flat_specs(specs)))
        attention = {i: spec for i, spec in flat.items() if isinstance(spec, AttentionSpec)}
        if any(spec.keep or spec.quantized_from for spec in attention.values()):
            raise NotImplementedError("pages treat the first positions like all others")
        windows = sorted({spec.window for spec in attention.values()}, key=lambda size: size or 0)
        pools = {window: PagePool(window) for window in windows}
        for spec in attention.values():
            pools[spec.window].page_bytes += PAGE * token_bytes(spec)
        self._pools, self._layers = list(pools.values()), dict[int, _PagedLayer]()
        for index, spec in attention.items():
            pool = pools[spec.window]
            self._layers[index] = _PagedLayer(
                spec, pool, make_pages(spec, budget // pool.page_bytes)
            )
        states = {i: spec for i, spec in flat.items() if isinstance(spec, RecurrentSpec)}
        self._recurrent, self._count = recurrent.RecurrentLayers(states), len(flat)
        self._running: dict[PagedKV, None] = {}
        self.can_truncate = not states and not any(windows)

    def snapshot_bytes(self, length: int) -> int:
        kept = ((length - pool.oldest(length)) * pool.page_bytes // PAGE for pool in self._pools)
        return sum(kept) + self._recurrent.nbytes

    def attention_bytes(self, tokens: int) -> int:
        return max(
            (layer.pages.attention_bytes(tokens) for layer in self._layers.values()), default=0
        )

    def open(self, prefix: PagedKV | None, length: int, capacity: int) -> PagedKV | None:
        # A step makes the new state beside the old.
        if not (kv := self._fork(prefix or self._empty(0), length, 2 * self._recurrent.nbytes)):
            return None
        # A window's later pages are taken as its earlier ones are let go.
        ends = [
            min(capacity, length + pool.window) if pool.window else capacity for pool in self._pools
        ]
        self._running[kv] = None
        if all(self._extend(kv, pool, end) for pool, end in zip(self._pools, ends, strict=True)):
            return kv
        self.close(kv)
        return None

    def _empty(self, length: int, caches: list[MlxLmCache] | None = None) -> PagedKV:
        tables = {pool: PageTable([], [pool.oldest(length)]) for pool in self._pools}
        return PagedKV(tables, self._recurrent.new(length, caches), 0)

    def _fork(self, source: PagedKV, length: int, state_bytes: int) -> PagedKV | None:
        if not self._take(state_bytes):
            return None
        tables = {pool: pool.fork(table, length) for pool, table in source.tables.items()}
        state = recurrent.State(source.state.batch, source.state.row, length)
        return PagedKV(tables, state, state_bytes)

    def reserve(self, kv: PagedKV, start: int, end: int) -> bool:
        if kv.state.undo:
            kv.state.commit(start)
        for pool, table in kv.tables.items():
            if pool.window:
                pool.slide(table, start)
            if end > table.bounds[-1] and not self._extend(kv, pool, end):
                return False
        return True

    def _extend(self, kv: PagedKV, pool: PagePool, end: int) -> bool:
        if (short := kv.tables[pool].missing(end) - pool.free) > 0:
            if not self._can_spare(short * pool.page_bytes, beside=pool):
                return False
            # Growing copies the pool and waits, so it doubles, but leaves room for the others.
            more = min(max(pool.size, _LEAST_GROWTH), self._spare // pool.page_bytes // 2)
            self._resize(pool, pool.size + max(short, more))
        pool.extend(kv.tables[pool], end)
        return True

    def _take(self, size: int) -> bool:
        if fits := self._can_spare(size):
            self._spare -= size
        return fits

    def _can_spare(self, size: int, beside: PagePool | None = None) -> bool:
        """Shrinks the other pools, if that is what it takes."""
        if size > self._spare:
            least = {pool: pool.least_size for pool in self._pools if pool is not beside}
            if size <= self._spare + sum((p.size - n) * p.page_bytes for p, n in least.items()):
                for pool, pages in least.items():
                    self._resize(pool, pages)
        return size <= self._spare

    def _resize(self, pool: PagePool, size: int) -> None:
        self._spare -= (size - pool.size) * pool.page_bytes
        pool.resize(size)
        for layer in self._layers.values():
            if layer.pool is pool:
                layer.pages.resize(size)

    def close(self, kv: PagedKV) -> None:
        del self._running[kv]
        self.drop(kv)

    def drop(self, snapshot: PagedKV) -> None:
        self._spare += snapshot.state_bytes
        for pool, table in snapshot.tables.items():
            pool.release(table.pages)

    def clear(self) -> None:
        for pool in self._pools:
            self._resize(pool, 0)

    def snapshot(self, kv: PagedKV, length: int) -> PagedKV | None:
        if self._recurrent.specs:
            recurrent.rewind([(kv.state, length)])
        if snapshot := self._fork(kv, length, self._recurrent.nbytes):
            recurrent.detach([snapshot.state])
        return snapshot

    def forward(
        self,
        feeds: list[Feed[PagedKV]],
        unread: Array | None = None,
        draft_forward: Forward | None = None,
    ) -> Array | None:
        # In this order, the tokens that read any one page are neighbours.
        ranks = [
            (len(feed.tokens) > SHORT_FEED, [table.pages for table in feed.kv.tables.values()])
            for feed in feeds
        ]
        order = sorted(range(len(feeds)), key=ranks.__getitem__)
        packed = _PackedFeeds(
            [feeds[index] for index in order], draft_forward is None, self._numpy_inputs
        )
        ends = dict(zip(order, accumulate(len(feed.tokens) for feed in packed.feeds), strict=True))

        caches: dict[int, object] = {i: _PagedCache(x, packed) for i, x in self._layers.items()}
        states = (
            self._recurrent_pass(packed.feeds)
            if self._recurrent.specs and not draft_forward
            else None
        )
        for index, spec in self._recurrent.specs.items():
            caches[index] = states and recurrent.PackedState(index, spec, states)

        tokens = np.array([[token] for feed in packed.feeds for token in feed.tokens], np.int32)
        inputs = model_input(tokens, unread)
        logits = (draft_forward or self._network)(
            np.array(inputs) if self._numpy_inputs else inputs,
            nested_caches(self._specs, map(caches.get, range(self._count))),
            logit_indices(feeds, map(ends.__getitem__, range(len(feeds)))),
            self._narrows,
        )
        mx.async_eval(
            [x.pages.pending() for x in self._layers.values()], states and states.pending()
        )
        return logits

    def _recurrent_pass(self, feeds: list[Feed[PagedKV]]) -> recurrent.RecurrentPass:
        fed, batches = {feed.kv for feed in feeds}, {feed.kv.state.batch for feed in feeds}
        resting = (kv.state for kv in self._running if kv not in fed)
        recurrent.detach([state for state in resting if state.batch in batches])
        return recurrent.RecurrentPass(
            [(feed.kv.state, feed.start, len(feed.tokens), feed.undoable) for feed in feeds]
        )

    def _places(self, kv: PagedKV, length: int) -> dict[PagePool, SlotMapping]:
        return {p: SlotMapping(*t.locate(p.oldest(length), length)) for p, t in kv.tables.items()}

    def export(self, snapshot: PagedKV, length: int) -> list[MlxLmCache]:
        places = self._places(snapshot, length)
        caches = {i: self._recurrent.export(snapshot.state, i) for i in self._recurrent.specs}
        for index, layer in self._layers.items():
            keys, values = layer.pages.export(places[layer.pool])
            caches[index] = to_cache(layer.spec, keys, values, length)
        mx.eval([cache.state for cache in caches.values()])
        return nested_caches(self._specs, map(caches.get, range(self._count)))

    def restore(self, caches: list[MlxLmCache], length: int) -> PagedKV | None:
        flat = flat_caches(self._specs, caches)
        if not self._take(self._recurrent.nbytes):
            return None
        kv = self._empty(length, flat)
        kv.state_bytes = self._recurrent.nbytes
        if not all(self._extend(kv, pool, length) for pool in self._pools):
            self.drop(kv)
            return None
        places = self._places(kv, length)
        for index, layer in self._layers.items():
            layer.pages.restore(places[layer.pool], *from_cache(layer.spec, flat[index], length))
            mx.eval(layer.pages.pending())
        return kv
