"""`kv/pages.py` with kernels: one for decoding, and then one for writing too."""

import mlx.core as mx

from pipeline.engine.backends.metal import kernels
from pipeline.engine.kv.buffer import Encoded, SlotMapping
from pipeline.engine.kv.page_plan import PagePlan
from pipeline.engine.kv.pages import Pages
from pipeline.engine.model.specs import AttentionSpec


class KernelPages(Pages):
    def __init__(self, spec: AttentionSpec, flash: bool) -> None:
        super().__init__(spec, flash)
        self._written = mx.array([0], mx.uint32)

    def attention_bytes(self, tokens: int) -> int:
        return 0

    def _decode(
        self, plan: PagePlan, queries: mx.array, scale: float, sinks: mx.array | None
    ) -> mx.array:
        pages = self.keys, self.values
        return kernels.attend(self.spec, pages, plan, queries, scale, sinks, self._written)


class InPlacePages(KernelPages):
    """MLX's own write copies the whole pool if the last step is still reading it. This never does.

    MLX orders kernels only by their inputs and outputs. So each read takes an output of the last
    write, and each write an output of the last read.
    """

    def __init__(self, spec: AttentionSpec, flash: bool) -> None:
        super().__init__(spec, flash)
        self._latest = self._written

    def pending(self) -> list[mx.array]:
        return [self._latest, *super().pending()]

    def write(self, places: SlotMapping, keys: mx.array, values: mx.array) -> None:
        pages = zip(self.keys.parts, self.values.parts, strict=True)
        new = zip(self.keys.encode(keys).parts, self.values.encode(values).parts, strict=True)
        for pair, x in zip(pages, new, strict=True):
            self._latest = kernels.write(pair, x, self.keys.index(places), self._latest)
        self._written = self._latest

    def attend(
        self, plan: PagePlan, queries: mx.array, scale: float, sinks: mx.array | None
    ) -> mx.array:
        out = super().attend(plan, queries, scale, sinks)
        self._latest = mx.isnan(out[0, 0, :1])  # any small array that a kernel makes from it
        return out

    def _index(self, places: SlotMapping) -> mx.array:
        return super()._index(places) + self._written

    def resize(self, pages: int) -> None:
        mx.eval(self._latest)
        super().resize(pages)

    def restore(self, places: SlotMapping, keys: Encoded, values: Encoded) -> None:
        mx.eval(self._latest)
        super().restore(places, keys, values)


# Each needs the one before it.
KERNELS: dict[str, type[Pages]] = {"attention": KernelPages, "write": InPlacePages}
