"""Pages that are watched: each result is computed again, plainly, from the same inputs.

Logits in bfloat16 are several percent off after a few layers, which would hide a wrong kernel. One
attention is off by little more than the rounding of its result.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple, Protocol

import mlx.core as mx
import numpy as np

from pipeline.engine.kv.buffer import Encoded, SlotMapping
from pipeline.engine.kv.page_plan import PagePlan
from pipeline.engine.kv.pages import LayerPages
from pipeline.engine.model.specs import AttentionSpec

_Stored = tuple[np.ndarray, np.ndarray]  # keys and values, each (tokens, heads, size)


class _Typed(Protocol):
    @property
    def dtype(self) -> mx.Dtype: ...


def tolerance(spec: _Typed) -> float:
    """Between what sound attention is off by, and 1%.

    Rounding to bfloat16 costs 0.17% each time. float16 has three more bits, and so has the TF32 in
    which a GPU may multiply float32.
    """
    return 0.007 if spec.dtype == mx.bfloat16 else 0.005


class _Feed(NamedTuple):
    """What one feed of a pass attended to."""

    tokens: slice  # among the pass's
    entries: np.ndarray  # in the record, one for each position from the first that it sees
    ends: np.ndarray  # each token sees the entries below this


class CheckedPages:
    """Only `error` waits for the device, so a write that overtakes a read still shows."""

    def __init__(self, pages: LayerPages, spec: AttentionSpec) -> None:
        self._pages = pages
        self._spec = spec
        # The record only grows, so each read is compared with what was there in its time.
        self._keys: list[Encoded] = []
        self._values: list[Encoded] = []
        self._count = 0
        self._entries: dict[tuple[int, int], int] = {}  # by page and cell
        self._checks: list[Callable[[_Stored], Iterator[float]]] = []

    def error(self) -> float:
        """The relative RMS error of the worst feed or export so far."""
        if not self._checks:
            return 0.0
        # Quantized KV may be unpacked to float32, or to its own dtype. Both are right.
        dtypes = [mx.float32, self._spec.dtype] if self._spec.quantization else [mx.float32]
        errors = []
        for dtype in dtypes:
            stored = _unpacked(self._keys, dtype), _unpacked(self._values, dtype)
            errors.append([error for check in self._checks for error in check(stored)])
        return float(np.min(errors, axis=0).max())

    def attention_bytes(self, tokens: int) -> int:
        return self._pages.attention_bytes(tokens)

    def resize(self, pages: int) -> None:
        self._pages.resize(pages)

    def pending(self) -> list[mx.array]:
        return self._pages.pending()

    def write(self, places: SlotMapping, keys: mx.array, values: mx.array) -> None:
        self._record(places, self._encoded(keys), self._encoded(values))
        self._pages.write(places, keys, values)

    def restore(self, places: SlotMapping, keys: Encoded, values: Encoded) -> None:
        if self._spec.quantization:
            self._record(places, keys, values)
        else:
            self._record(places, self._encoded(keys.decode()), self._encoded(values.decode()))
        self._pages.restore(places, keys, values)

    def export(self, places: SlotMapping) -> list[Encoded]:
        exported = self._pages.export(places)
        entries = self._find(places.blocks, places.cells)
        self._checks.append(partial(_export_errors, entries, exported))
        return exported

    def attend(
        self, plan: PagePlan, queries: mx.array, scale: float, sinks: mx.array | None
    ) -> mx.array:
        # These are copied, since a model may go on to change its arrays in place.
        attention = _Attention(mx.array(queries), scale, sinks, plan.window)
        out = self._pages.attend(plan, queries, scale, sinks)
        self._checks.append(partial(attention.errors, list(self._feeds(plan)), mx.array(out)))
        return out

    def _encoded(self, x: mx.array) -> Encoded:
        return Encoded.of(mx.array(x).astype(self._spec.dtype), self._spec.quantization)

    def _record(self, places: SlotMapping, keys: Encoded, values: Encoded) -> None:
        self._keys.append(keys)
        self._values.append(values)
        for place in zip(places.blocks.tolist(), places.cells.tolist(), strict=True):
            self._entries[place] = self._count
            self._count += 1

    def _find(self, pages: np.ndarray, cells: np.ndarray) -> np.ndarray:
        places = zip(pages.tolist(), cells.tolist(), strict=True)
        return np.array([self._entries[place] for place in places])

    def _feeds(self, plan: PagePlan) -> Iterator[_Feed]:
        done = 0
        for span in plan.spans:
            tokens = slice(done, done + span.end - span.start)
            first = plan.first_seen(span)
            entries = self._find(*span.table.locate(first, span.end))
            yield _Feed(tokens, entries, plan.context_lengths[tokens] - first)
            done = tokens.stop


class _Attention(NamedTuple):
    """One call of `attend`. It is computed again in NumPy, which shares no fault with the GPU."""

    queries: mx.array
    scale: float
    sinks: mx.array | None
    window: int | None

    def errors(self, feeds: list[_Feed], out: mx.array, stored: _Stored) -> Iterator[float]:
        queries = floats(self.queries)
        results = floats(out)
        for feed in feeds:
            keys, values = (x[feed.entries] for x in stored)
            expected = self._plainly(queries[feed.tokens], keys, values, feed.ends)
            yield relative_error(results[feed.tokens], expected)

    def _plainly(
        self, queries: np.ndarray, keys: np.ndarray, values: np.ndarray, ends: np.ndarray
    ) -> np.ndarray:
        distance = ends[:, None] - np.arange(len(keys))
        visible = (distance > 0) & (distance <= (self.window or len(keys)))
        heads = queries.shape[1]
        # A sink is one more score in the softmax, with no value.
        sinks = np.full(heads, -np.inf, np.float32) if self.sinks is None else floats(self.sinks)
        results = []
        for head, sink in enumerate(sinks):
            kv_head = head * keys.shape[1] // heads
            scores = self.scale * queries[:, head] @ keys[:, kv_head].T
            scores = np.where(visible, scores, -np.inf)
            top = np.maximum(scores.max(axis=1, keepdims=True), sink)
            weights = np.exp(scores - top)
            total = weights.sum(axis=1, keepdims=True) + np.exp(sink - top)
            results.append(weights @ values[:, kv_head] / total)
        return np.stack(results, axis=1)


def floats(x: mx.array) -> np.ndarray:
    """Waits until the device has them."""
    return np.array(mx.array(x).astype(mx.float32))


def _unpacked(record: list[Encoded], dtype: mx.Dtype) -> np.ndarray:
    """With each number as `dtype` would hold it."""

    def cast(part: mx.array) -> mx.array:
        return part if part.dtype == mx.uint32 else part.astype(dtype)

    return floats(mx.concatenate([x.map(cast).decode() for x in record]))


def _export_errors(
    entries: np.ndarray, exported: list[Encoded], stored: _Stored
) -> Iterator[float]:
    for got, expected in zip(exported, stored, strict=True):
        yield relative_error(_unpacked([got], mx.float32), expected[entries])


def relative_error(got: np.ndarray, expected: np.ndarray) -> float:
    error = float(np.linalg.norm(got - expected) / (np.linalg.norm(expected) + 1e-30))
    return math.inf if math.isnan(error) else error
