"""Tries a layout against the stock model, since a model can misread a batch without an error."""

from collections.abc import Iterator
from functools import partial
from random import Random
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.models.cache import make_prompt_cache

from pipeline.engine.kv.layout import Feed, Layout
from pipeline.engine.network import Network


class Probe:
    """Rows of unequal length with a common prefix, and the logits they get one at a time."""

    PREFIX, SUFFIXES, STEPS = 5, (9, 7, 2), 3

    def __init__(self, network: Network) -> None:
        draw = partial(Random(0).choices, range(min(network.vocab_size, 10_000)))
        self._prefix = draw(k=self.PREFIX)
        self._rows = [draw(k=length + self.STEPS) for length in self.SUFFIXES]
        self._exact = network.dtype == mx.float32
        self._expected = np.stack([self._alone(network, row) for row in self._rows])

    def _alone(self, network: Network, row: list[int]) -> np.ndarray:
        tokens = self._prefix + row
        picks = list(range(len(tokens)))[-self.STEPS - 1 :]
        caches = make_prompt_cache(network.model)
        return _floats(network(mx.array([tokens]), caches, picks))

    def _batched(self, layout: Any) -> Iterator[np.ndarray]:
        first = layout.open(None, 0, self.PREFIX)
        layout.forward([Feed(first, self._prefix, 0)])
        prefix = layout.snapshot(first)
        rows = [(layout.open(prefix, self.PREFIX, 64), tokens) for tokens in self._rows]
        yield _floats(layout.forward([Feed(row, t[: -self.STEPS], 1) for row, t in rows]))
        for step in range(-self.STEPS, 0):
            yield _floats(layout.forward([Feed(row, [t[step]], 1) for row, t in rows]))

    def check(self, layout: Layout, rounded: bool) -> None:
        tolerance = 2e-3 if self._exact and not rounded else 0.15
        difference = np.stack(list(self._batched(layout)), axis=1) - self._expected
        error = difference.std(axis=-1) / (self._expected.std(axis=-1) + 1e-9)
        # Rounding can send one token to another expert. A fault spoils a whole row.
        if not (worst := np.median(error, axis=1).max()) <= tolerance:
            raise ValueError(f"its logits are off by {worst:.2g} of their spread")


def _floats(logits: Any) -> np.ndarray:
    return np.array(mx.array(logits).astype(mx.float32))
