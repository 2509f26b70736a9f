"""One layer's pages, and attention over them in MLX's own operations.

A long feed gathers what it sees, and goes through MLX's attention. Short feeds are cut into tiles:
some neighbouring queries against one page. `gather_mm` multiplies every tile with its page, and
each query's tiles meet under one softmax.
"""

from typing import NamedTuple, Protocol

import mlx.core as mx
import numpy as np

from pipeline.engine.kv.attention import HIDDEN, after, causal_attention
from pipeline.engine.kv.buffer import Buffer, Encoded, Places, buffers
from pipeline.engine.kv.page_plan import NO_WINDOW, SHORT_FEED, PagePlan, expand
from pipeline.engine.kv.paging import PAGE
from pipeline.engine.model.specs import AttentionSpec

_HEIGHTS = (32, 4, 1)  # queries in a tile: shared prefixes, drafts, a row's own pages
_GATHER_BYTES = 64 << 20  # of keys and values at once, unless one head has more


class LayerPages(Protocol):
    """What each backend stores a layer's KV in. Arrays are (tokens, heads, size)."""

    def score_bytes(self, tokens: int) -> int: ...

    def resize(self, pages: int) -> None: ...

    def pending(self) -> list[mx.array]:
        """What must be evaluated for the writes so far to happen."""

    def write(self, places: Places, keys: mx.array, values: mx.array) -> None: ...

    def attend(
        self, plan: PagePlan, queries: mx.array, scale: float, sinks: mx.array | None
    ) -> mx.array: ...

    def export(self, places: Places) -> list[Encoded]:
        """Keys and values, as they are stored."""

    def restore(self, places: Places, keys: Encoded, values: Encoded) -> None: ...


class Pages:
    def __init__(self, spec: AttentionSpec, fused: bool) -> None:
        """`fused` says whether MLX's attention is one kernel at these head sizes."""
        self.spec, self._fused = spec, fused
        self.keys, self.values = buffers(spec)

    def score_bytes(self, tokens: int) -> int:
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

    def write(self, places: Places, keys: mx.array, values: mx.array) -> None:
        self.restore(places, self.keys.encode(keys), self.values.encode(values))

    def restore(self, places: Places, keys: Encoded, values: Encoded) -> None:
        self.keys.write(places, keys)
        self.values.write(places, values)

    def export(self, places: Places) -> list[Encoded]:
        index = self._index(places)
        return [self.keys.gather(index), self.values.gather(index)]

    def _index(self, places: Places) -> mx.array:
        return self.keys.index(places)

    def attend(
        self, plan: PagePlan, queries: mx.array, scale: float, sinks: mx.array | None
    ) -> mx.array:
        done = len(plan.short.horizons)
        pieces = [self._decode(plan.short, queries[:done], scale, sinks)] if done else []
        for count, places in plan.long:
            own = queries[done : done + count].swapaxes(0, 1)[None]
            index = after(self._index(places), pieces)
            pieces.append(self._prefill(own, index, scale, plan.window, sinks)[0].swapaxes(0, 1))
            done += count
        return mx.concatenate(pieces)

    def _prefill(
        self,
        queries: mx.array,
        index: mx.array,
        scale: float,
        window: int | None,
        sinks: mx.array | None,
    ) -> mx.array:
        spec, pieces = self.spec, list[mx.array]()
        head_bytes = len(index) * (spec.key_size + spec.value_size) * spec.dtype.size
        step, group = max(_GATHER_BYTES // head_bytes, 1), queries.shape[1] // spec.kv_heads
        for first in range(0, spec.kv_heads, step):
            rows = after(index.T[None, first : first + step], pieces)
            keys, values = self.keys.gather(rows).decode(), self.values.gather(rows).decode()
            heads = slice(first * group, (first + step) * group)
            own, floors = queries[:, heads], None if sinks is None else sinks[heads]
            pieces.append(causal_attention(own, keys, values, scale, window, floors, self._fused))
        return mx.concatenate(pieces, axis=1)

    def _decode(
        self, plan: PagePlan, queries: mx.array, scale: float, sinks: mx.array | None
    ) -> mx.array:
        (count, heads, size), kv_heads = queries.shape, self.spec.kv_heads
        shape = (count + 1, kv_heads, heads // kv_heads)
        scaled = queries.astype(mx.float32) * scale
        grouped = mx.pad(scaled, [(0, 1), (0, 0), (0, 0)]).reshape(*shape, size)
        # A sink is one more score in the softmax, with no value.
        floor = mx.full((heads,), HIDDEN) if sinks is None else sinks.astype(mx.float32)
        floor = mx.broadcast_to(floor.reshape(shape[1:]), shape)

        top, scored = floor, []
        for tiles in plan.once(_tiles, kv_heads):
            scores = _product(grouped[tiles.tokens].swapaxes(1, 2), self.keys, tiles, True)
            scores = mx.where(tiles.visible, scores, HIDDEN)
            top = top.at[tiles.tokens].maximum(scores.max(-1).swapaxes(1, 2))
            scored.append((tiles, scores))

        total, out = mx.exp(floor - top), mx.zeros((*shape, self.spec.value_size))
        for tiles, scores in scored:
            weights = mx.exp(scores - top[tiles.tokens].swapaxes(1, 2)[..., None])
            total = total.at[tiles.tokens].add(weights.sum(-1).swapaxes(1, 2))
            part = _product(weights, self.values, tiles, False)
            out = out.at[tiles.tokens].add(part.swapaxes(1, 2))
        return (out / total[..., None])[:count].reshape(count, heads, -1).astype(queries.dtype)


class _Tiles(NamedTuple):
    tokens: mx.array  # (tiles, height); padding points one past the last token
    visible: mx.array  # (tiles, 1, height, 1, PAGE)
    blocks: mx.array  # (tiles, KV heads): each head's page, among all
    used: mx.array  # the distinct pages
    used_blocks: mx.array  # as `blocks`, among those


def _tiles(plan: PagePlan, kv_heads: int) -> list[_Tiles]:
    page, filled, position, first, end = plan.reads.T
    horizons, cells, result = np.append(plan.horizons, 0), np.arange(PAGE), []
    for height in _HEIGHTS:
        # A read takes tiles of this height while more than half of one would be used.
        counts = np.maximum(end - first + (height - 1) // 2, 0) // height
        read, rank = expand(counts)
        if not len(read):
            continue
        tokens = (first[read] + rank * height)[:, None] + np.arange(height)
        tokens = np.where(tokens < end[read, None], tokens, len(plan.horizons))
        first = first + counts * height
        ahead = (horizons[tokens] - position[read, None])[:, None, :, None, None]
        seen = np.minimum(filled[read, None, None, None, None], ahead)
        visible = (cells < seen) & (cells >= ahead - (plan.window or NO_WINDOW))
        used, among = np.unique(page[read], return_inverse=True)
        blocks, used_blocks = (
            x[:, None] * kv_heads + np.arange(kv_heads) for x in (page[read], among)
        )
        indices = [mx.array(x.astype(np.uint32)) for x in (tokens, blocks, used, used_blocks)]
        result.append(_Tiles(indices[0], mx.array(visible), *indices[1:]))
    return result


def _in_place(buffer: Buffer) -> bool:
    """For a float32 product, MLX would widen any other kind of pool whole."""
    return buffer.parts[0].dtype == mx.float32


def _product(x: mx.array, buffer: Buffer, tiles: _Tiles, transpose: bool) -> mx.array:
    """x, (tiles, KV heads, height, group, size), times each tile's page, in float32."""
    flat, stored, blocks = x.flatten(2, 3), buffer.view(), tiles.blocks
    if not _in_place(buffer):
        stored, blocks = stored.map(lambda part: part[tiles.used]), tiles.used_blocks
    if how := stored.quantization:
        codes, scales, biases = stored.parts
        out = mx.gather_qmm(
            flat, codes, scales, biases, rhs_indices=blocks, transpose=transpose, **how._asdict()
        )
    else:
        pages = stored.parts[0].astype(mx.float32)
        out = mx.gather_mm(flat, pages.swapaxes(2, 3) if transpose else pages, rhs_indices=blocks)
    return out.reshape(*x.shape[:-1], -1)
