"""The layout of last resort: the model's own caches, and a pass for each row."""

import copy
from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import make_prompt_cache

from pipeline.engine.kv.layout import Feed, picks
from pipeline.engine.kv.snapshots import Snapshot, Snapshots
from pipeline.engine.model.network import Network


class SingleLayout(Snapshots):
    name = "single"
    packed = rewinds = trims = False
    max_feed = 1 << 30

    def __init__(self, network: Network, budget: int) -> None:
        self._network, self._budget = network, budget
        self._rooms: dict[Snapshot, int] = {}

    def _bytes(self, rows: int, length: int) -> int:
        # mlx-lm's caches grow in steps of 256 tokens, and the example holds one step.
        return rows * -(-length // 256) * sum(cache.nbytes for cache in self._network.example)

    def _spare(self) -> int:
        rows = sum(self._bytes(1, room) for room in self._rooms.values())
        return self._budget - self._snapshot_bytes - rows

    def _export(self, row: Snapshot) -> list[Any]:
        return copy.deepcopy(row.caches)

    def open(self, prefix: Snapshot | None, length: int, room: int) -> Snapshot | None:
        caches = self._export(prefix) if prefix else make_prompt_cache(self._network.model)
        row = Snapshot(length, caches)
        return row if self.reserve(row, room) else None

    def reserve(self, sequence: Snapshot, room: int) -> bool:
        held = self._rooms.get(sequence, 0)
        if fits := self._bytes(1, room) - self._bytes(1, held) <= self._spare():
            self._rooms[sequence] = max(held, room)
        return fits

    def close(self, sequence: Snapshot) -> None:
        del self._rooms[sequence]

    def forward(self, feeds: list[Feed], network: Any = None, causal: bool = True) -> Any:
        parts = []
        for feed in feeds:
            row, tokens, wanted = feed
            logits = self._network(mx.array([tokens]), row.caches, picks([feed], [len(tokens)]))
            mx.async_eval([cache.state for cache in row.caches])
            row.length += len(tokens)
            parts += [logits] if wanted else []
        return mx.concatenate(parts) if parts else None
