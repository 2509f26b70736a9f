"""Attention over pages that many rows may read, in a fixed number of MLX calls.

The work is cut into tiles: some neighbouring queries against one page. `gather_mm` multiplies
every tile with its page where the page lies, and each query's tiles meet under one softmax.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from pipeline.engine.kv.buffer import Buffer, Quantization

PAGE = 64
_HEIGHTS = (32, 4, 1)  # queries in a tile: prefill and shared prefixes, drafts, a row's own pages
_HIDDEN = -1e30


class Tiles(NamedTuple):
    tokens: mx.array  # (tiles, height); padding points one past the last token
    pages: mx.array  # (tiles,)
    visible: mx.array  # (tiles, 1, height, 1, PAGE)


@dataclass
class Plan:
    """One pass's writes and reads, which every layer shares."""

    pages: np.ndarray  # where each token is written
    cells: np.ndarray
    horizons: np.ndarray  # each token sees the positions below this
    reads: np.ndarray  # rows of: page, cells filled, first position, first token, end token

    @cached_property
    def places(self) -> tuple[mx.array, mx.array]:
        return mx.array(self.pages), mx.array(self.cells)

    @cached_property
    def tiles(self) -> list[Tiles]:
        page, filled, position, first, end = self.reads.T
        horizons = np.append(self.horizons, 0)
        result = []
        for height in _HEIGHTS:
            # A read takes tiles of this height while more than half of one would be used.
            counts = np.maximum(end - first + (height - 1) // 2, 0) // height
            if not counts.any():
                continue
            read = np.repeat(np.arange(len(counts)), counts)
            rank = np.arange(len(read)) - (np.cumsum(counts) - counts)[read]
            tokens = (first[read] + rank * height)[:, None] + np.arange(height)
            tokens = np.where(tokens < end[read, None], tokens, len(self.horizons))
            first = first + counts * height
            seen = np.minimum(filled[read, None], horizons[tokens] - position[read, None])
            needed = (seen > 0).any(axis=1)
            if needed.any():
                visible = mx.arange(PAGE) < mx.array(seen[needed])[:, None, :, None, None]
                indices = (mx.array(x[needed].astype(np.uint32)) for x in (tokens, page[read]))
                result.append(Tiles(next(indices), next(indices), visible))
        return result


class Pages:
    """One layer's pages."""

    def __init__(self, example: Any, quantization: Quantization | None) -> None:
        self.keys = Buffer(example.keys, quantization)
        self.values = Buffer(example.values, quantization)

    def grow(self, pages: int) -> None:
        self.keys.resize(pages, PAGE)
        self.values.resize(pages, PAGE)

    def arrays(self) -> list[mx.array]:
        return self.keys.parts + self.values.parts

    def write(self, plan: Plan, keys: mx.array, values: mx.array) -> None:
        self.keys.write(*plan.places, keys)
        self.values.write(*plan.places, values)

    def attend(self, plan: Plan, queries: mx.array, scale: float, sinks: mx.array | None) -> Any:
        count, heads, depth = queries.shape
        kv_heads = self.keys.parts[0].shape[1]
        shape = (count + 1, kv_heads, heads // kv_heads)
        grouped = mx.pad(queries * scale, [(0, 1), (0, 0), (0, 0)]).reshape(*shape, depth)
        # A sink is one more score in the softmax, with no value.
        floor = mx.full((heads,), _HIDDEN) if sinks is None else sinks.astype(mx.float32)
        floor = mx.broadcast_to(floor.reshape(shape[1:]), shape)

        top, scored = floor, []
        for tiles in plan.tiles:
            blocks = tiles.pages[:, None] * kv_heads + mx.arange(kv_heads, dtype=mx.uint32)
            scores = _product(grouped[tiles.tokens].swapaxes(1, 2), self.keys, blocks, True)
            scores = mx.where(tiles.visible, scores.astype(mx.float32), _HIDDEN)
            top = top.at[tiles.tokens].maximum(scores.max(-1).swapaxes(1, 2))
            scored.append((tiles.tokens, blocks, scores))

        total, out = mx.exp(floor - top), mx.zeros((*shape, self.values.width))
        for tokens, blocks, scores in scored:
            weights = mx.exp(scores - top[tokens].swapaxes(1, 2)[..., None])
            total = total.at[tokens].add(weights.sum(-1).swapaxes(1, 2))
            part = _product(weights.astype(queries.dtype), self.values, blocks, False)
            out = out.at[tokens].add(part.swapaxes(1, 2).astype(mx.float32))
        return (out / total[..., None])[:count].reshape(count, heads, -1).astype(queries.dtype)

    def export(self, pages: np.ndarray, cells: np.ndarray) -> tuple[list[mx.array], ...]:
        return tuple(b.export(mx.array(pages), mx.array(cells)) for b in (self.keys, self.values))

    def restore(self, pages: np.ndarray, cells: np.ndarray, keys: Any, values: Any) -> None:
        self.keys.restore(mx.array(pages), mx.array(cells), keys)
        self.values.restore(mx.array(pages), mx.array(cells), values)


def _product(x: mx.array, buffer: Buffer, blocks: mx.array, transpose: bool) -> mx.array:
    """x, (tiles, KV heads, height, group, depth), times each tile's page."""
    flat = x.flatten(2, 3)
    if how := buffer.quantization:
        codes, scales, biases = buffer.parts
        out = mx.gather_qmm(
            flat, codes, scales, biases, rhs_indices=blocks, transpose=transpose, **how._asdict()
        )
    else:
        pages = buffer.parts[0]
        out = mx.gather_mm(flat, pages.swapaxes(2, 3) if transpose else pages, rhs_indices=blocks)
    return out.reshape(*x.shape[:-1], -1)
