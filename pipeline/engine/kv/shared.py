"""The `shared` layout: a prefix's KV is stored once, and all its rows read it together.

A sequence is a chain of blocks, of which it writes only the last. A pass packs every token of every
feed along the batch axis, each at its own position, so the model computes no padding.
"""

import heapq
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import mlx.core as mx
import numpy as np

from pipeline.engine.kv.buffer import Quantization, from_cache, to_cache
from pipeline.engine.kv.layout import Feed, Sequence, picks
from pipeline.engine.kv.pages import PAGE, Pages, Plan
from pipeline.engine.model.network import Network, PackedCache


@dataclass(eq=False, slots=True)
class _Block:
    start: int  # the position of its first token
    serial: int = field(default_factory=count().__next__)
    pages: list[int] = field(default_factory=list)
    readers: int = 1


_Span = tuple[int, int, _Block]  # a block's serial, the position it is read up to, and the block


@dataclass(eq=False, slots=True)
class _Chain(Sequence):
    frozen: list[_Span]
    own: _Block

    def spans(self) -> list[_Span]:
        return [*self.frozen, (self.own.serial, self.length, self.own)]


class _Cache(PackedCache):
    def __init__(self, layer: Any, plan: Plan, offset: Any) -> None:
        self.layer, self.plan, self.offset = layer, plan, offset

    def make_mask(self, _: int, window_size: int | None = None, **__: Any) -> None:
        if window_size is not None:
            raise NotImplementedError("it has a sliding window")

    def write(self, keys: Any, values: Any) -> None:
        self.layer.write(self.plan, keys, values)

    def attend(self, queries: Any, scale: float, mask: Any, sinks: Any) -> Any:
        if mask is not None:
            raise NotImplementedError("it makes its own attention mask")
        return self.layer.attend(self.plan, queries, scale, sinks)


class SharedLayout:
    name = "shared"
    packed = rewinds = trims = True
    max_feed = 1 << 30

    def __init__(
        self,
        network: Network,
        quantization: list[Quantization | None],
        budget: int,
        numpy_tokens: bool = False,
    ) -> None:
        self._network, self._quantization = network, quantization
        self._array: Any = np.array if numpy_tokens else mx.array
        plain = [Pages(*pair) for pair in zip(network.example, quantization, strict=True)]
        self.token_bytes = sum(layer.keys.cell_bytes + layer.values.cell_bytes for layer in plain)
        self._limit = budget // (PAGE * self.token_bytes)
        self._layers: list[Any] = plain
        if network.cpu_kernels and not any(quantization):
            from pipeline.engine.backends.cpu.pages import HostPages

            self._layers = [HostPages(cache, self._limit) for cache in network.example]
        self._size = 0
        self._free: list[int] = []  # a heap, so that untouched memory stays untouched

    def open(self, prefix: _Chain | None, length: int, room: int) -> _Chain | None:
        chain = self._fork(prefix.spans() if prefix else [], length)
        if self.reserve(chain, room):
            return chain
        self.close(chain)
        return None

    def _fork(self, spans: list[_Span], length: int) -> _Chain:
        frozen = [(n, min(end, length), block) for n, end, block in spans if block.start < length]
        for _, _, block in frozen:
            block.readers += 1
        return _Chain(length, frozen, _Block(length))

    def reserve(self, sequence: _Chain, room: int) -> bool:
        own = sequence.own
        missing = -((own.start - room) // PAGE) - len(own.pages)
        if missing <= 0:
            return True
        if (short := missing - len(self._free)) > 0:
            if self._size + short > self._limit:
                return False
            size = min(max(self._size * 2, self._size + short), self._limit)
            for layer in self._layers:
                layer.grow(size)
            self._free += range(self._size, size)
            self._size = size
        own.pages += [heapq.heappop(self._free) for _ in range(missing)]
        return True

    def close(self, sequence: _Chain) -> None:
        for _, _, block in sequence.spans():
            block.readers -= 1
            if not block.readers:
                for page in block.pages:
                    heapq.heappush(self._free, page)

    drop = close

    def snapshot(self, sequence: _Chain) -> _Chain:
        own = sequence.own
        if used := -((own.start - sequence.length) // PAGE):
            sequence.frozen = sequence.spans()
            sequence.own = _Block(sequence.length, pages=own.pages[used:])
            del own.pages[used:]
        return self._fork(sequence.frozen, sequence.length)

    def forward(self, feeds: list[Feed], network: Any = None, causal: bool = True) -> Any:
        for feed in feeds:
            feed.sequence.length += len(feed.tokens)
        # In this order, the tokens that read any one block are neighbours.
        spans = [feed.sequence.spans() for feed in feeds]
        order = sorted(range(len(feeds)), key=spans.__getitem__)
        tokens: list[int] = []
        positions: list[int] = []
        readers: dict[_Span, list[int]] = {}
        ends = [0] * len(feeds)
        for index in order:
            chain, new, _ = feeds[index]
            first = len(tokens)
            tokens += new
            positions += range(chain.length - len(new), chain.length)
            ends[index] = end = len(tokens)
            for span in spans[index]:
                readers.setdefault(span, [first, 0])[1] = end

        plan = _plan(readers, np.array(positions, np.int32), causal)
        offset = self._array(np.array(positions, np.int32))
        caches = [_Cache(layer, plan, offset) for layer in self._layers]
        network = network or self._network
        logits = network(self._array(tokens)[:, None], caches, picks(feeds, ends))
        mx.async_eval([layer.arrays() for layer in self._layers])
        return logits

    def _places(self, chain: _Chain) -> tuple[np.ndarray, np.ndarray]:
        pages, cells = [], []
        for _, end, block in chain.spans():
            offsets = np.arange(end - block.start, dtype=np.int32)
            pages.append(np.array(block.pages, np.int32)[offsets // PAGE])
            cells.append(offsets % PAGE)
        return np.concatenate(pages), np.concatenate(cells)

    def export(self, snapshot: _Chain) -> list[Any]:
        places = self._places(snapshot)
        pairs = [layer.export(*places) for layer in self._layers]
        return [to_cache(k, v, how) for (k, v), how in zip(pairs, self._quantization, strict=True)]

    def restore(self, caches: list[Any], length: int) -> _Chain | None:
        if chain := self.open(None, 0, length):
            chain.length = length
            for layer, cache in zip(self._layers, caches, strict=True):
                layer.restore(*self._places(chain), *from_cache(cache, length))
                mx.eval(layer.arrays())
        return chain


def _plan(readers: dict[_Span, list[int]], positions: np.ndarray, causal: bool) -> Plan:
    """Expand each block, with the range of tokens that read it, into pages."""
    listed: list[int] = []
    rows: list[int] = []
    for (_, end, block), tokens in readers.items():
        used = -((block.start - end) // PAGE)
        rows += used, block.start - len(listed) * PAGE, end, *tokens
        listed += block.pages[:used]
    table, pages = np.array(rows, np.int32).reshape(-1, 5), np.array(listed, np.int32)
    reads = table.repeat(table[:, 0], axis=0)
    starts = reads[:, 1] + np.arange(0, len(pages) * PAGE, PAGE)
    reads[:, 0], reads[:, 1], reads[:, 2] = pages, np.minimum(reads[:, 2] - starts, PAGE), starts
    # A feed's own block is the last that it lists, and the next feed's tokens follow its own.
    own = table[np.append(table[1:, 3] >= table[:-1, 4], True)]
    _, origins, lengths, _, _ = own.repeat(own[:, 4] - own[:, 3], axis=0).T
    index, cells = np.divmod(positions - origins, PAGE)
    return Plan(pages[index], cells, positions + 1 if causal else lengths.copy(), reads)
