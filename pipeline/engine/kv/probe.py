"""Tries a layout against the stock model, since a model can misread a batch without an error."""

from collections.abc import Iterator
from functools import partial
from random import Random
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.models.cache import make_prompt_cache

from pipeline.engine import device
from pipeline.engine.kv.layout import Feed, Layout
from pipeline.engine.model.network import Network, PackedCache

_SCORE_STEP = 0.5  # the widest gap between two neighbouring scores that is let pass


class Probe:
    """Rows of unequal length with a common prefix, and the logits they get one at a time."""

    PREFIX, SUFFIXES, STEPS = 5, (9, 7, 2), 3

    def __init__(self, network: Network) -> None:
        draw = partial(Random(0).choices, range(min(network.vocab_size, 10_000)))
        self._prefix = draw(k=self.PREFIX)
        self._rows = [draw(k=length + self.STEPS) for length in self.SUFFIXES]
        self._network = network
        self._expected = np.stack([self._alone(row) for row in self._rows])

    def _alone(self, row: list[int]) -> np.ndarray:
        tokens = self._prefix + row
        picks = list(range(len(tokens)))[-self.STEPS - 1 :]
        caches = make_prompt_cache(self._network.model)
        return _floats(self._network(mx.array([tokens]), caches, picks))

    def _batched(self, layout: Any) -> Iterator[np.ndarray]:
        first = layout.open(None, 0, self.PREFIX)
        layout.forward([Feed(first, self._prefix, 0)])
        prefix = layout.snapshot(first)
        rows = [(layout.open(prefix, self.PREFIX, 64), tokens) for tokens in self._rows]
        yield _floats(layout.forward([Feed(row, t[: -self.STEPS], 1) for row, t in rows]))
        for step in range(-self.STEPS, 0):
            yield _floats(layout.forward([Feed(row, [t[step]], 1) for row, t in rows]))

    def check(self, layout: Layout, rounded: bool) -> None:
        tolerance = 0.15
        if self._network.dtype == mx.float32 and not rounded:
            tolerance = 2e-3 if device.on_cpu() else 2e-2  # a GPU may multiply in TF32
        difference = np.stack(list(self._batched(layout)), axis=1) - self._expected
        error = difference.std(axis=-1) / (self._expected.std(axis=-1) + 1e-9)
        # Rounding can send one token to another expert. A fault spoils a whole row.
        if not (worst := np.median(error, axis=1).max()) <= tolerance:
            raise ValueError(f"its logits are off by {worst:.2g} of their spread")

    def check_scores(self) -> None:
        """Refuse attention scores too large for the model's own type, in which `shared` has them.

        Qwen2's can run to thousands. Rounding those spoils answers, but too subtly for `check`.
        """
        if self._network.dtype == mx.float32:
            return
        tokens = self._prefix + self._rows[0]
        caches = [_ScoreGauge(len(tokens)) for _ in self._network.example]
        self._network(mx.array(tokens)[:, None], caches, [])
        largest = max(cache.largest for cache in caches)
        if not largest * mx.finfo(self._network.dtype).eps <= _SCORE_STEP:
            raise ValueError(f"its attention scores reach {largest:.0f}")


class _ScoreGauge(PackedCache):
    """Plain attention over one row, which notes its largest score."""

    def __init__(self, length: int) -> None:
        self.offset, self.largest = mx.arange(length), 0.0

    def make_mask(self, *_: Any, **__: Any) -> None:
        pass

    def write(self, keys: mx.array, values: mx.array) -> None:
        self._pair = [x.swapaxes(0, 1)[None] for x in (keys, values)]

    def attend(self, queries: mx.array, scale: float, mask: Any, sinks: Any) -> mx.array:
        (keys, values), queries = self._pair, queries.swapaxes(0, 1)[None]
        each = mx.repeat(keys, queries.shape[1] // keys.shape[1], axis=1).astype(mx.float32)
        self.largest = float(mx.abs(mx.tril(scale * (queries @ each.swapaxes(2, 3)))).max())
        out = mx.fast.scaled_dot_product_attention(
            queries, keys, values, scale=scale, mask="causal", sinks=sinks
        )
        return out[0].swapaxes(0, 1)


def _floats(logits: Any) -> np.ndarray:
    return np.array(mx.array(logits).astype(mx.float32))
