"""The work on which a trial checks and times an option: random data, in a layer's real shape."""

from collections.abc import Callable, Collection, Iterator
from itertools import count
from typing import Protocol

import mlx.core as mx
import numpy as np

from pipeline.engine.devices.metal import delta
from pipeline.engine.devices.metal.pages import pages_with
from pipeline.engine.kv import checked
from pipeline.engine.kv.buffer import SlotMapping
from pipeline.engine.kv.page_plan import PagePlan, Span
from pipeline.engine.kv.page_table import PAGE, PagePool, PageTable
from pipeline.engine.kv.pages import LayerPages
from pipeline.engine.model.specs import AttentionSpec

ROWS, PREFIX, OWN = 32, 1000, 500  # a batch some way into its answers
PROMPT = 256
SHORT_PROMPT = 40
LARGE_POOL = 50 << 20  # elements: more than any Mac lets one command buffer take
_LAYERS = 8  # in one timing


class Scene(Protocol):
    def errors(self) -> Iterator[float]:
        """Goes through every path, a little at a time. Anything over one is a wrong result."""

    def work(self, option: str) -> Callable[[], None]:
        """What this option is meant to make faster."""


class PagesScene:
    """One layer's pages, filled with the same random rows whatever their options."""

    def __init__(self, options: Collection[str], spec: AttentionSpec) -> None:
        self._spec = spec
        self._options = options

    def _fill(self, pages: LayerPages) -> None:
        self._pages = pages
        self._pool = PagePool(None)
        self._seeds = count()
        self._prefix = PageTable([], [0])
        self._grow(self._prefix.missing(PREFIX))
        self._write(self._extended(self._prefix, 0, PREFIX))
        self._grow(ROWS * PageTable([], [0]).missing(OWN + PAGE))
        self._tables = [self._pool.fork(self._prefix, PREFIX) for _ in range(ROWS)]
        for table in self._tables:
            self._write(self._extended(table, PREFIX, OWN))

    def _grow(self, pages: int) -> None:
        self._pool.resize(self._pool.size + pages)
        self._pages.resize(self._pool.size)

    def _extended(self, table: PageTable, start: int, tokens: int) -> Span:
        short = table.missing(start + tokens) - self._pool.free
        if short > 0:
            self._grow(short)
        self._pool.extend(table, start + tokens)
        return Span(table, start, start + tokens)

    def _decoding(self, rows: int, tokens: int) -> list[Span]:
        return [self._extended(table, PREFIX + OWN, tokens) for table in self._tables[:rows]]

    def _prompts(self, rows: int, tokens: int) -> list[Span]:
        tables = [self._pool.fork(self._prefix, PREFIX) for _ in range(rows)]
        return [self._extended(table, PREFIX, tokens) for table in tables]

    def _inputs(self, plan: PagePlan) -> list[mx.array]:
        spec = self._spec
        tokens = len(plan.context_lengths)
        shapes = [
            (tokens, spec.query_heads, spec.key_size),
            (tokens, spec.kv_heads, spec.key_size),
            (tokens, spec.kv_heads, spec.value_size),
        ]
        return [_normal(shape, next(self._seeds)).astype(spec.dtype) for shape in shapes]

    def _write(self, span: Span) -> None:
        plan = PagePlan([span], None)
        self._pages.write(plan.places, *self._inputs(plan)[1:])
        mx.eval(self._pages.pending())

    def _layer(self, plan: PagePlan, inputs: list[mx.array], sinks: mx.array | None) -> None:
        self._pages.write(plan.places, *inputs[1:])
        # Sharp enough that a few tokens decide each result, so a misplaced one shows.
        out = self._pages.attend(plan, inputs[0], 3 * self._spec.key_size**-0.5, sinks)
        mx.async_eval(out, self._pages.pending())

    def errors(self) -> Iterator[float]:
        spec = self._spec
        self._fill(watched := checked.CheckedPages(pages_with(self._options, spec), spec))
        sinks = mx.linspace(0, 12, spec.query_heads).astype(spec.dtype)
        mixed = self._decoding(ROWS, 1) + self._prompts(2, SHORT_PROMPT)
        steps = [
            (self._decoding(ROWS, 3), None, None),
            (self._decoding(ROWS, 1), 100, sinks),
            (self._decoding(1, 1), 5, None),  # MLX compiles other kernels for such small inputs
            (self._decoding(1, SHORT_PROMPT), 100, sinks),
            (mixed, None, sinks),
            (mixed, spec.window, None),
        ]
        # None is read before the last is queued, so that a write that overtakes a read would show.
        for spans, window, floors in steps:
            plan = PagePlan(spans, window)
            self._layer(plan, self._inputs(plan), floors)
            yield 0.0

        saved = watched.export(SlotMapping(*self._prefix.locate(0, PREFIX)))
        mx.eval([x.parts for x in saved])
        restored = self._extended(PageTable([], [0]), 0, PREFIX + 1).table  # which grows the pool
        watched.restore(SlotMapping(*restored.locate(0, PREFIX)), *saved)
        plan = PagePlan([*self._decoding(1, 1), Span(restored, PREFIX, PREFIX + 1)], None)
        self._layer(plan, self._inputs(plan), None)
        yield watched.error() / checked.tolerance(spec)

    def work(self, option: str) -> Callable[[], None]:
        spec = self._spec
        self._fill(pages_with(self._options, spec))
        if option == "few commits":
            self._grow(LARGE_POOL // (PAGE * spec.kv_heads * (spec.key_size + spec.value_size)))
        prompts = {"flash": (1, PROMPT), "joined prompts": (4, SHORT_PROMPT)}.get(option)
        spans = self._prompts(*prompts) if prompts else self._decoding(ROWS, 1)
        plan = PagePlan(spans, spec.window)
        mx.eval(inputs := self._inputs(plan))

        def layers() -> None:
            for _ in range(_LAYERS):
                self._layer(plan, inputs, None)
                if option != "few commits":  # a real step reaches this layer again only much later
                    mx.synchronize()

        return layers


class DeltaScene:
    """A prompt that goes through one recurrent layer, after some that left a state."""

    def __init__(self, options: Collection[str], spec: delta.DeltaSpec) -> None:
        self._spec = spec
        self._update = delta.chunked if delta.OPTION in options else delta.stock

    def _inputs(self, rows: int, tokens: int) -> list[mx.array]:
        keys, values, dtype = self._spec
        shapes = keys, keys, values, values[:1], values[:1]
        q, k, v, a, b = (_normal((rows, tokens, *shape), seed) for seed, shape in enumerate(shapes))
        q, k = (x / mx.linalg.norm(x, axis=-1, keepdims=True) for x in (q, k))
        log_rates = mx.linspace(-6, 1, values[0])  # from heads that remember to those that do not
        state = _normal((rows, *values, keys[1]), 5)
        return [*(x.astype(dtype) for x in (q, k, v, a, b)), log_rates, mx.zeros(values[0]), state]

    def errors(self) -> Iterator[float]:
        for rows, tokens in (4, SHORT_PROMPT + 1), (1, PROMPT):
            inputs = self._inputs(rows, tokens)
            exact = delta.stock(*(x.astype(mx.float32) for x in inputs), use_kernel=False)
            for got, expected in zip(self._update(*inputs), exact, strict=True):
                error = checked.relative_error(checked.floats(got), np.array(expected))
                yield error / checked.tolerance(self._spec)

    def work(self, option: str) -> Callable[[], None]:
        mx.eval(inputs := self._inputs(1, PROMPT))
        return lambda: mx.async_eval([self._update(*inputs) for _ in range(_LAYERS)])


def _normal(shape: tuple[int, ...], seed: int) -> mx.array:
    return mx.random.normal(shape, key=mx.random.key(seed))
