"""`kv/pages.py` with kernels: one for decoding, and then one for writing too."""

from collections.abc import Collection
from functools import cached_property

import mlx.core as mx

from pipeline.engine.devices.metal import kernels, products
from pipeline.engine.kv.attention import queue_after
from pipeline.engine.kv.buffer import Encoded, SlotMapping
from pipeline.engine.kv.page_plan import PagePlan
from pipeline.engine.kv.pages import Pages
from pipeline.engine.model.specs import AttentionSpec

# The head sizes at which MLX puts a prompt through its fused kernel, and those at which it can.
FUSED_UNASKED = 64, 72, 80, 96, 128
_FUSED_IF_ASKED = (*FUSED_UNASKED, 192, 256)


def options_for(spec: AttentionSpec) -> dict[str, str | None]:
    """What may make a layer faster, in the order to try it, each with the option that it needs."""
    options: dict[str, str | None] = {}
    if spec.key_size == spec.value_size in _FUSED_IF_ASKED:
        options["flash"] = None
    if not spec.window:
        options["joined prompts"] = None
    options |= {"attention": None, "write": "attention", "few commits": "write"}
    if not spec.window or spec.window > products.LEAST_POSITIONS:
        options["prefix products"] = "attention"
    return options


def pages_with(options: Collection[str], spec: AttentionSpec) -> Pages:
    flash = "flash" in options
    joins = "joined prompts" in options
    multiplies = "prefix products" in options
    if "write" in options:
        return InPlacePages(spec, flash, joins, multiplies, "few commits" in options)
    if "attention" in options:
        return KernelPages(spec, flash, joins, multiplies)
    return Pages(spec, flash, joins)


class KernelPages(Pages):
    def __init__(
        self, spec: AttentionSpec, flash: bool, joins: bool = False, multiplies: bool = False
    ) -> None:
        """`multiplies` leaves a prefix that many tokens share to matrix products."""
        super().__init__(spec, flash, joins)
        self._attention = kernels.attention_for(spec, multiplies)
        self._written = mx.array([0], mx.uint32)

    def attention_bytes(self, tokens: int) -> int:
        return 0

    @property
    def _pools(self) -> list[mx.array]:
        return self.keys.parts + self.values.parts

    def _decode(
        self, plan: PagePlan, queries: mx.array, scale: float, sinks: mx.array | None
    ) -> mx.array:
        heads = queries.shape[1]
        has_sinks = sinks is not None
        attention = plan.once(self._attention, heads, queries.dtype, scale, has_sinks)
        partials = attention.attend(queries, self._pools, self._written)
        if attention.shared:
            pieces: list[mx.array] = []
            for tokens, parts in attention.shared:
                indices = [queue_after(self._index(part), pieces) for part in parts]
                pieces.append(
                    products.attend(queries[tokens], self.keys, self.values, indices, scale)
                )
            partials = mx.concatenate([partials, *pieces])
        return attention.merge(partials, sinks)


class InPlacePages(KernelPages):
    """MLX's own write copies the whole pool if the last step is still reading it. This never does.

    MLX orders kernels only by their inputs and outputs. So each read takes an output of the last
    write, and each write an output of the last read.
    """

    def __init__(
        self,
        spec: AttentionSpec,
        flash: bool,
        joins: bool = False,
        multiplies: bool = False,
        few_commits: bool = False,
    ) -> None:
        super().__init__(spec, flash, joins, multiplies)
        self._few_commits = few_commits
        self._latest = self._written

    @cached_property
    def _pools(self) -> list[mx.array]:
        pools = super()._pools
        return [kernels.beginning(pool) for pool in pools] if self._few_commits else pools

    @cached_property
    def _writers(self) -> list[kernels.Writer]:
        parts = len(self.keys.parts)
        return list(map(kernels.Writer, self._pools[:parts], self._pools[parts:]))

    def pending(self) -> list[mx.array]:
        return [self._latest]

    def write(self, places: SlotMapping, keys: mx.array, values: mx.array) -> None:
        index = self.keys.index(places)
        new_keys = self.keys.parts_of(keys)
        new_values = self.values.parts_of(values)
        for writer, key, value in zip(self._writers, new_keys, new_values, strict=True):
            self._latest = writer.write(key, value, index, self._latest)
        self._written = self._latest

    def attend(
        self, plan: PagePlan, queries: mx.array, scale: float, sinks: mx.array | None
    ) -> mx.array:
        out = super().attend(plan, queries, scale, sinks)
        # It is kept until the next step, so a prompt's gives way to something small made from it.
        self._latest = mx.isnan(out[0, 0, :1]) if plan.long else out
        return out

    def _index(self, places: SlotMapping) -> mx.array:
        return super()._index(places) + self._written

    def resize(self, pages: int) -> None:
        self._let_go()
        super().resize(pages)

    def restore(self, places: SlotMapping, keys: Encoded, values: Encoded) -> None:
        self._let_go()
        super().restore(places, keys, values)
        mx.eval(super().pending())

    def _let_go(self) -> None:
        """MLX is about to change the pools itself, so the kernels must be done with them."""
        mx.eval(self._latest)
        vars(self).pop("_pools", None)
        vars(self).pop("_writers", None)
