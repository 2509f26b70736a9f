"""The `fused` layout: each row has a slot, a prefix is copied into it, and plain attention runs.

It suits every kind of layer. A model whose attention goes through mlx-lm's helper gets its tokens
packed, and only the attention is padded. Any other gets length-sorted micro-batches: padded ones,
or, if its recurrent state would absorb the padding, ones of equal length.
"""

import math
from collections.abc import Callable
from itertools import accumulate

import mlx.core as mx
import numpy as np

from pipeline.engine.kv.layout import (
    UNLIMITED,
    CopyingLayout,
    Feed,
    Snapshot,
    logit_indices,
    model_input,
)
from pipeline.engine.kv.micro_batches import (
    ArrayCache,
    Form,
    PaddedCache,
    Slot,
    SlotCache,
    Unpacking,
    by_length,
    micro_batch,
)
from pipeline.engine.kv.slots import (
    DECODE_WIDTH,
    AttentionSlots,
    RecurrentSlots,
    Ring,
    Writes,
    copy_slot,
    slots_for,
)
from pipeline.engine.model.hooks import Function
from pipeline.engine.model.network import Forward
from pipeline.engine.model.specs import (
    AttentionSpec,
    LayerSpec,
    MlxLmCache,
    flat_caches,
    flat_specs,
    nested_caches,
)

_GROWTH = 256  # cells added to every slot at once
_LAYER_BYTES = 1 << 32  # Metal gathers from a slice of a larger buffer with 32-bit offsets


class FusedLayout(CopyingLayout[Slot]):
    """Implements `Layout`, where its methods are described."""

    name = "fused"
    rests_freely = True

    def __init__(
        self,
        network: Forward,
        specs: list[LayerSpec],
        budget: int,
        has_flash_attention: Callable[[AttentionSpec], bool],
        attention: Function,
        form: Form,
        narrows: bool = False,
        arrays: bool = False,
    ) -> None:
        """`arrays` is for a model that reads its keys and values itself."""
        self._network = network
        self._specs = specs
        self._budget = budget
        self.form = form
        self.packed = form == "packed"
        self._narrows = narrows
        self._arrays = arrays
        self._layers = [slots_for(spec, attention) for spec in flat_specs(specs)]
        self._attention = [layer for layer in self._layers if isinstance(layer, AttentionSlots)]
        self.can_undo_drafts = len(self._attention) == len(self._layers)
        if self.packed and not self.can_undo_drafts:
            raise NotImplementedError("a packed pass cannot keep recurrent state in slots")
        rings = {layer.ring for layer in self._attention}
        self.can_truncate = self.can_undo_drafts and rings == {Ring()}
        self.max_feed = min((ring.slack for ring in rings - {Ring()}), default=UNLIMITED)
        self._has_flash_attention = has_flash_attention
        self._occupied: dict[int, Slot] = {}
        self._slot_count = self._capacity = 0

    def snapshot_bytes(self, length: int) -> int:
        return sum(layer.slot_bytes(length) for layer in self._layers)

    def attention_bytes(self, tokens: int) -> int:
        def stores(spec: AttentionSpec) -> bool:
            in_place = spec.quantization is not None and tokens <= DECODE_WIDTH
            return in_place or not self.packed or not self._has_flash_attention(spec)

        specs = (layer.spec for layer in self._attention if stores(layer.spec))
        return max((6 * s.dtype.size * max(s.query_heads, 32) for s in specs), default=0)

    def _spare(self) -> int:
        slot_bytes = self._slot_count * self.snapshot_bytes(self._capacity)
        return self._budget - self._held_bytes - slot_bytes

    def _fit(self, rows: int, expected_length: int) -> bool:
        """Make the buffers hold this many rows, one of them this long. They seldom change."""
        if rows <= self._slot_count and expected_length <= self._capacity:
            return True
        longest = max([expected_length, *(row.expected_length for row in self._occupied.values())])
        capacity = math.ceil(longest / _GROWTH) * _GROWTH
        # Rows leave a fifth for the prefixes that save them from prefilling.
        for_prefixes = self._budget // 5 if rows > 1 else 0
        allowed = self._budget - max(self._held_bytes, for_prefixes)
        power_of_two = 1 << (rows - 1).bit_length()
        slots = min(power_of_two, allowed // self.snapshot_bytes(capacity))
        largest = max(layer.slot_bytes(capacity) for layer in self._layers)
        slots = min(slots, max(_LAYER_BYTES // largest, 1))
        if slots < rows:
            return False
        self._compact()
        # Shrinking comes first, so that the buffers are never larger than both shapes.
        self._resize(min(slots, self._slot_count), min(capacity, self._capacity))
        self._resize(slots, capacity)
        return True

    def _resize(self, slots: int, capacity: int) -> None:
        for layer in self._layers:
            layer.resize(slots, capacity)
        self._slot_count = slots
        self._capacity = capacity

    def _compact(self) -> None:
        """Move the last rows into slots that no newcomer took, so that a slice covers all."""
        while self._occupied and max(self._occupied) >= len(self._occupied):
            row = self._occupied.pop(max(self._occupied))
            target = self._free_slot()
            for layer in self._layers:
                copy_slot(layer, self._slot_count, row.index, target)
            row.index = target
            self._occupied[target] = row

    def _free_slot(self) -> int:
        return next(slot for slot in range(self._slot_count) if slot not in self._occupied)

    def _pending(self) -> list[list[mx.array]]:
        return [layer.arrays() for layer in self._layers]

    def _copy(self, kv: Slot, length: int) -> list[MlxLmCache]:
        caches = [layer.export(kv.index, length) for layer in self._layers]
        mx.eval([cache.state for cache in caches])
        return nested_caches(self._specs, iter(caches))

    def open(
        self, prefix: Snapshot | None, length: int, capacity: int, more: int = 0
    ) -> Slot | None:
        if not self._fit(len(self._occupied) + 1, capacity):
            return None
        row = Slot(self._free_slot(), capacity)
        self._occupied[row.index] = row
        caches = flat_caches(self._specs, prefix.caches) if prefix else [None] * len(self._layers)
        for layer, cache in zip(self._layers, caches, strict=True):
            layer.restore(row.index, cache, length)
        mx.eval(self._pending())
        return row

    def reserve(self, kv: Slot, start: int, end: int, drafts: int = 0) -> bool:
        fits = self._fit(len(self._occupied), end)
        if fits:
            kv.expected_length = max(kv.expected_length, end)
        return fits

    def close(self, kv: Slot) -> None:
        del self._occupied[kv.index]

    def clear(self) -> None:
        self._resize(0, 0)

    def forward(
        self,
        feeds: list[Feed[Slot]],
        unread: mx.array | None = None,
        draft_forward: Forward | None = None,
    ) -> mx.array | None:
        self._compact()
        if self.packed:
            unpacking = Unpacking(feeds, causal=draft_forward is None)
            caches = (SlotCache(layer, unpacking) for layer in self._attention)
            tokens = np.array([[token] for feed in feeds for token in feed.tokens])
            network = draft_forward or self._network
            logits = network(
                model_input(tokens, unread),
                nested_caches(self._specs, caches),
                logit_indices(feeds, accumulate(len(feed.tokens) for feed in feeds)),
                self._narrows,
            )
        else:
            logits = self._padded_passes(feeds, unread)
        mx.async_eval(self._pending())
        return logits

    def _padded_passes(self, feeds: list[Feed[Slot]], unread: mx.array | None) -> mx.array | None:
        parts: list[mx.array | None] = []
        order = []
        for group in by_length(feeds, self.form):
            if parts:
                mx.eval(self._pending(), parts)  # a pass still reading them would force a copy
            parts.append(self._padded_pass(group, unread))
            order += [feed.kv for feed in group for _ in range(feed.logits)]
        if not order:
            return None
        rank = {feed.kv: index for index, feed in enumerate(feeds)}
        back = mx.array(np.argsort([rank[row] for row in order], kind="stable"))
        return mx.concatenate([part for part in parts if part is not None])[back]

    def _padded_pass(self, feeds: list[Feed[Slot]], unread: mx.array | None) -> mx.array | None:
        batch = micro_batch(feeds, causal=True)
        tokens = np.zeros(batch.real.shape, np.int32)
        tokens[batch.real] = [token for feed in feeds for token in feed.tokens]
        rows, columns = np.nonzero(batch.real)
        writes = Writes(batch.slots[rows], batch.starts[rows] + columns)
        real = mx.array(np.flatnonzero(batch.real))
        caches: list[MlxLmCache] = []
        for layer in self._layers:
            if isinstance(layer, RecurrentSlots):
                caches.append(layer.before(batch))
            else:
                cache = PaddedCache(layer, batch, writes, real)
                caches.append(ArrayCache(cache) if self._arrays else cache)
        ends = (np.arange(len(tokens)) * batch.width + batch.counts)[batch.counts > 0]
        nested = nested_caches(self._specs, iter(caches))
        logits = self._network(model_input(tokens, unread), nested, logit_indices(feeds, ends))
        for layer, state in zip(self._layers, caches, strict=True):
            if isinstance(layer, RecurrentSlots):
                layer.after(batch, state)
        return logits
