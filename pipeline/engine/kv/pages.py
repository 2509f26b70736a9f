"""One layer's pages, and attention over them in MLX's own operations.

A long feed gathers what it sees, and goes through MLX's attention. Short feeds are cut into groups:
some neighbouring queries that read one page. `gather_mm` multiplies every group with its page, and
each query's pages meet under one softmax.
"""

from typing import NamedTuple, Protocol

import mlx.core as mx
import numpy as np

from pipeline.engine.kv.attention import HIDDEN, causal_attention, masked_attention, queue_after
from pipeline.engine.kv.buffer import Buffer, Encoded, SlotMapping, buffers
from pipeline.engine.kv.layout import UNLIMITED
from pipeline.engine.kv.page_plan import SHORT_FEED, PagePlan, expand
from pipeline.engine.kv.page_table import PAGE
from pipeline.engine.model.specs import AttentionSpec

_GROUP_SIZES = (32, 4, 1)  # for shared prefixes, drafts, a row's own pages
_GATHER_BYTES = 64 << 20  # of keys and values at once, unless one head has more


class LayerPages(Protocol):
    """What each device stores a layer's KV in. Arrays are (tokens, heads, size)."""

    def attention_bytes(self, tokens: int) -> int: ...

    def resize(self, pages: int) -> None: ...

    def pending(self) -> list[mx.array]:
        """What must be evaluated for the writes so far to happen."""

    def write(self, places: SlotMapping, keys: mx.array, values: mx.array) -> None: ...

    def attend(
        self, plan: PagePlan, queries: mx.array, scale: float, sinks: mx.array | None
    ) -> mx.array: ...

    def export(self, places: SlotMapping) -> list[Encoded]:
        """Keys and values, as they are stored."""

    def restore(self, places: SlotMapping, keys: Encoded, values: Encoded) -> None: ...


class Pages:
    """Implements `LayerPages` in MLX's own operations."""

    def __init__(self, spec: AttentionSpec, flash: bool, joins: bool = False) -> None:
        """`flash` puts a prompt through MLX's fused kernel. `joins` those that share a prefix."""
        self.spec = spec
        self._flash = flash
        self._joins = joins
        self.keys, self.values = buffers(spec)

    def attention_bytes(self, tokens: int) -> int:
        if tokens > SHORT_FEED:
            return 0
        # A few float32 copies of each score, and perhaps a share of a widened copy of the pages.
        copy = 0 if _in_place(self.keys) else 3 * (self.keys.cell_bytes + self.values.cell_bytes)
        return 32 * self.spec.query_heads + copy // tokens

    def resize(self, pages: int) -> None:
        self.keys.resize(pages, PAGE)
        self.values.resize(pages, PAGE)

    def pending(self) -> list[mx.array]:
        return self.keys.parts + self.values.parts

    def write(self, places: SlotMapping, keys: mx.array, values: mx.array) -> None:
        self.restore(places, self.keys.encode(keys), self.values.encode(values))

    def restore(self, places: SlotMapping, keys: Encoded, values: Encoded) -> None:
        self.keys.write(places, keys)
        self.values.write(places, values)

    def export(self, places: SlotMapping) -> list[Encoded]:
        index = self._index(places)
        return [self.keys.gather(index), self.values.gather(index)]

    def _index(self, places: SlotMapping) -> mx.array:
        return self.keys.index(places)

    def attend(
        self, plan: PagePlan, queries: mx.array, scale: float, sinks: mx.array | None
    ) -> mx.array:
        if not plan.long:
            return self._decode(plan, queries, scale, sinks)
        done = len(plan.short.context_lengths)
        pieces = [self._decode(plan.short, queries[:done], scale, sinks)] if done else []
        prompts = plan.joined_prompts if self._joins else plan.prompts
        for count, places, visible in prompts:
            own = queries[done : done + count].swapaxes(0, 1)[None]
            index = queue_after(self._index(places), pieces)
            out = self._prefill(own, index, scale, plan.window, visible, sinks)
            pieces.append(out[0].swapaxes(0, 1))
            done += count
        return mx.concatenate(pieces)

    def _prefill(
        self,
        queries: mx.array,
        index: mx.array,
        scale: float,
        window: int | None,
        visible: mx.array | None,
        sinks: mx.array | None,
    ) -> mx.array:
        spec = self.spec
        pieces: list[mx.array] = []
        head_bytes = len(index) * (spec.key_size + spec.value_size) * spec.dtype.size
        step = max(_GATHER_BYTES // head_bytes, 1)
        group = queries.shape[1] // spec.kv_heads
        for first in range(0, spec.kv_heads, step):
            rows = queue_after(index.T[None, first : first + step], pieces)
            keys = self.keys.gather(rows).decode()
            values = self.values.gather(rows).decode()
            heads = slice(first * group, (first + step) * group)
            own = queries[:, heads]
            floors = None if sinks is None else sinks[heads]
            if visible is None:
                out = causal_attention(own, keys, values, scale, window, floors, self._flash)
            else:
                out = masked_attention(own, keys, values, scale, visible, floors, self._flash)
            pieces.append(out)
        return mx.concatenate(pieces, axis=1)

    def _decode(
        self, plan: PagePlan, queries: mx.array, scale: float, sinks: mx.array | None
    ) -> mx.array:
        count, heads, size = queries.shape
        kv_heads = self.spec.kv_heads
        shape = (count + 1, kv_heads, heads // kv_heads)
        scaled = queries.astype(mx.float32) * scale
        grouped = mx.pad(scaled, [(0, 1), (0, 0), (0, 0)]).reshape(*shape, size)
        # A sink is one more score in the softmax, with no value.
        floor = mx.full((heads,), HIDDEN) if sinks is None else sinks.astype(mx.float32)
        floor = mx.broadcast_to(floor.reshape(shape[1:]), shape)

        top = floor
        scored = []
        for groups in plan.once(_query_groups, kv_heads):
            own = grouped[groups.tokens].swapaxes(1, 2)
            scores = _product(own, self.keys, groups, transpose=True)
            scores = mx.where(groups.visible, scores, HIDDEN)
            top = top.at[groups.tokens].maximum(scores.max(-1).swapaxes(1, 2))
            scored.append((groups, scores))

        total = mx.exp(floor - top)
        out = mx.zeros((*shape, self.spec.value_size))
        for groups, scores in scored:
            weights = mx.exp(scores - top[groups.tokens].swapaxes(1, 2)[..., None])
            total = total.at[groups.tokens].add(weights.sum(-1).swapaxes(1, 2))
            part = _product(weights, self.values, groups, transpose=False)
            out = out.at[groups.tokens].add(part.swapaxes(1, 2))
        return (out / total[..., None])[:count].reshape(count, heads, -1).astype(queries.dtype)


class _QueryGroups(NamedTuple):
    """All the groups of one size, each of which reads one page."""

    tokens: mx.array  # (groups, group size); padding points one past the last token
    visible: mx.array  # (groups, 1, group size, 1, PAGE)
    blocks: mx.array  # (groups, KV heads): each head's page, among all
    used: mx.array  # the distinct pages
    used_blocks: mx.array  # as `blocks`, among those


def _query_groups(plan: PagePlan, kv_heads: int) -> list[_QueryGroups]:
    page, filled, position, first, end = plan.reads.T
    context_lengths = np.append(plan.context_lengths, 0)
    cells = np.arange(PAGE)
    result = []
    for group_size in _GROUP_SIZES:
        # A read takes groups of this size while more than half of one would be used.
        counts = np.maximum(end - first + (group_size - 1) // 2, 0) // group_size
        read, rank = expand(counts)
        if not len(read):
            continue
        tokens = (first[read] + rank * group_size)[:, None] + np.arange(group_size)
        tokens = np.where(tokens < end[read, None], tokens, len(plan.context_lengths))
        first = first + counts * group_size
        ahead = (context_lengths[tokens] - position[read, None])[:, None, :, None, None]
        seen = np.minimum(filled[read, None, None, None, None], ahead)
        visible = (cells < seen) & (cells >= ahead - (plan.window or UNLIMITED))
        used, among = np.unique(page[read], return_inverse=True)
        heads = np.arange(kv_heads)
        groups = _QueryGroups(
            tokens=_indices(tokens),
            visible=mx.array(visible),
            blocks=_indices(page[read, None] * kv_heads + heads),
            used=_indices(used),
            used_blocks=_indices(among[:, None] * kv_heads + heads),
        )
        result.append(groups)
    return result


def _indices(values: np.ndarray) -> mx.array:
    return mx.array(values.astype(np.uint32))


def _in_place(buffer: Buffer) -> bool:
    """For a float32 product, MLX would widen any other kind of pool whole."""
    return buffer.parts[0].dtype == mx.float32


def _product(x: mx.array, buffer: Buffer, groups: _QueryGroups, transpose: bool) -> mx.array:
    """x, (groups, KV heads, queries, heads, size), times each group's page, in float32."""
    flat = x.flatten(2, 3)
    stored = buffer.view()
    blocks = groups.blocks
    if not _in_place(buffer):
        stored = stored.map(lambda part: part[groups.used])
        blocks = groups.used_blocks
    how = stored.quantization
    if how:
        codes, scales, biases = stored.parts
        out = mx.gather_qmm(
            flat, codes, scales, biases, rhs_indices=blocks, transpose=transpose, **how._asdict()
        )
    else:
        pages = stored.parts[0].astype(mx.float32)
        out = mx.gather_mm(flat, pages.swapaxes(2, 3) if transpose else pages, rhs_indices=blocks)
    return out.reshape(*x.shape[:-1], -1)
