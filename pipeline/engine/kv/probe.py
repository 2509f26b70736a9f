"""Tries a layout against the stock model, since a model can misread a batch without an error."""

from collections.abc import Iterator
from functools import partial
from random import Random

import mlx.core as mx
import numpy as np
from mlx_lm.models.cache import make_prompt_cache

from pipeline.engine import device
from pipeline.engine.arrays import Array
from pipeline.engine.kv.layout import Feed, Layout
from pipeline.engine.model.network import Network


class Probe:
    """Rows of unequal length with a common prefix, and the logits they get one at a time."""

    PREFIX, SUFFIXES, STEPS = 5, (9, 7, 2), 3

    def __init__(self, network: Network, reduces_precision: bool) -> None:
        self._exact = network.dtype == mx.float32 and not reduces_precision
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

    def _batched(self, layout: Layout, quantized: bool) -> Iterator[np.ndarray]:
        first = layout.open(None, 0, self.PREFIX)
        layout.forward([Feed(first, 0, self._prefix)])
        prefixes = [layout.snapshot(first, self.PREFIX)] * len(self._rows)
        if layout.name == "shared" and not layout.can_truncate and not quantized:
            # Saved prefixes are the model's own caches, so each array must be where it has it.
            self._network(
                mx.array([self._prefix]), own := make_prompt_cache(self._network.model), []
            )
            prefixes[-1] = layout.restore(own, self.PREFIX)
        kvs = [layout.open(prefix, self.PREFIX, 64) for prefix in prefixes]
        starts = [self.PREFIX] * len(kvs)
        for left in range(self.STEPS, -1, -1):
            wrong = (
                [0, 1] if layout.can_undo_drafts and left == self.STEPS - 1 else []
            )  # a refused draft
            feeds = []
            for index, (kv, row) in enumerate(zip(kvs, self._rows, strict=True)):
                start, starts[index] = starts[index], self.PREFIX + len(row) - left
                layout.reserve(kv, start, starts[index] + len(wrong))
                tokens = (self._prefix + row)[start : starts[index]] + wrong
                feeds.append(Feed(kv, start, tokens, 1 + len(wrong), len(wrong)))
            yield _floats(layout.forward(feeds))[:: 1 + len(wrong)]

    def check(self, layout: Layout, quantized: bool) -> None:
        tolerance = 0.15
        if self._exact and not quantized:
            tolerance = 2e-3 if device.on_cpu() else 2e-2  # a GPU may multiply in TF32
        difference = np.stack(list(self._batched(layout, quantized)), axis=1) - self._expected
        error = difference.std(axis=-1) / (self._expected.std(axis=-1) + 1e-9)
        # Rounding can send one token to another expert. A fault spoils a whole row.
        if not (worst := np.median(error, axis=1).max()) <= tolerance:
            raise ValueError(f"its logits are off by {worst:.2g} of their spread")


def _floats(logits: Array | None) -> np.ndarray:
    assert logits is not None
    return np.array(mx.array(logits).astype(mx.float32))
