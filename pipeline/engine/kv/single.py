"""The layout of last resort: the model's own caches, and a pass for each row."""

import copy
import math

import mlx.core as mx
import numpy as np
from mlx_lm.models.cache import make_prompt_cache

from pipeline.engine.kv.layout import (
    UNLIMITED,
    CopyingLayout,
    Feed,
    Snapshot,
    logit_indices,
    model_input,
)
from pipeline.engine.model.network import Forward, Network
from pipeline.engine.model.specs import MlxLmCache


class SingleLayout(CopyingLayout[Snapshot]):
    """Implements `Layout`, where its methods are described."""

    name = "single"
    packed = can_undo_drafts = can_truncate = False
    rests_freely = True
    max_feed = UNLIMITED

    def __init__(self, network: Network, budget: int) -> None:
        self._network = network
        self._budget = budget
        self._capacities: dict[Snapshot, int] = {}

    def snapshot_bytes(self, length: int) -> int:
        # mlx-lm's caches grow in steps of 256 tokens, and the example holds one step.
        return math.ceil(length / 256) * self._network.example_bytes

    def attention_bytes(self, tokens: int) -> int:
        return 6 * self._network.dtype.size * (self._network.query_heads or 32)

    def _spare(self) -> int:
        row_bytes = sum(map(self.snapshot_bytes, self._capacities.values()))
        return self._budget - self._held_bytes - row_bytes

    def _copy(self, kv: Snapshot, length: int) -> list[MlxLmCache]:
        return copy.deepcopy(kv.caches)

    def open(
        self, prefix: Snapshot | None, length: int, capacity: int, more: int = 0
    ) -> Snapshot | None:
        caches = self._copy(prefix, length) if prefix else make_prompt_cache(self._network.model)
        kv = Snapshot(caches)
        return kv if self.reserve(kv, length, capacity) else None

    def reserve(self, kv: Snapshot, start: int, end: int, drafts: int = 0) -> bool:
        held = self._capacities.get(kv, 0)
        fits = self.snapshot_bytes(end) - self.snapshot_bytes(held) <= self._spare()
        if fits:
            self._capacities[kv] = max(held, end)
        return fits

    def close(self, kv: Snapshot) -> None:
        del self._capacities[kv]

    def clear(self) -> None:
        """No cache is used twice."""

    def forward(
        self,
        feeds: list[Feed[Snapshot]],
        unread: mx.array | None = None,
        draft_forward: Forward | None = None,
    ) -> mx.array | None:
        parts = []
        for feed in feeds:
            tokens = model_input(np.array([feed.tokens]), unread)
            wanted = logit_indices([feed], [len(feed.tokens)])
            logits = self._network(tokens, feed.kv.caches, wanted)
            if logits is not None:
                parts.append(logits)
            mx.async_eval([cache.state for cache in feed.kv.caches])
        return mx.concatenate(parts) if parts else None
