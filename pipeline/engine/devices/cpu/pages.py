"""The `shared` layout's pages. `kv/pages.py` is the plain version, and its oracle."""

import ctypes
import mmap

import mlx.core as mx
import numpy as np

from pipeline.engine.devices.cpu.arrays import host, like, padded
from pipeline.engine.devices.cpu.attention import no_sinks
from pipeline.engine.devices.cpu.jit import kernel, like_memory, pointer, routine
from pipeline.engine.devices.cpu.paged_attention import attend_pages
from pipeline.engine.devices.cpu.simd import FLOAT16, LANES, aligned, load, stack_floats, store
from pipeline.engine.devices.cpu.threads import claim_range, parallel, team
from pipeline.engine.kv.buffer import Encoded, SlotMapping
from pipeline.engine.kv.layout import UNLIMITED
from pipeline.engine.kv.page_plan import PagePlan
from pipeline.engine.kv.page_table import PAGE
from pipeline.engine.model.specs import AttentionSpec


class HostPages:
    """One layer's pages. Keys are stored as panels, so both products run along a vector."""

    def __init__(self, spec: AttentionSpec, limit: int) -> None:
        self._half, self._width = spec.dtype == mx.float16, spec.value_size
        dtype, pages = FLOAT16 if self._half else np.float32, (limit, spec.kv_heads)
        # Linux commits memory only when a page is first written, so nothing has to grow.
        self.keys = aligned((*pages, PAGE // LANES, spec.key_size, LANES), dtype)
        self.values = aligned((*pages, PAGE, self._width + -self._width % LANES), dtype)

    def attention_bytes(self, tokens: int) -> int:
        return 0

    def resize(self, pages: int) -> None:
        """Hands the memory of the pages past these back to Linux, for another pool to use."""
        for array in self.keys, self.values:
            unused = array[pages:]
            skipped = -unused.ctypes.data % mmap.PAGESIZE
            if (size := (unused.nbytes - skipped) // mmap.PAGESIZE * mmap.PAGESIZE) > 0:
                start = ctypes.c_void_p(unused.ctypes.data + skipped)
                ctypes.CDLL(None).madvise(start, ctypes.c_size_t(size), mmap.MADV_DONTNEED)

    def pending(self) -> list[mx.array]:
        return []

    def write(self, places: SlotMapping, keys: mx.array, values: mx.array) -> None:
        pages, cells = (x.astype(np.int32, copy=False) for x in (places.blocks, places.cells))
        new = padded(host(keys), LANES), padded(host(values), LANES)
        _write(team(), self.keys, self.values, pages, cells, *new)

    def attend(
        self, plan: PagePlan, queries: mx.array, scale: float, sinks: mx.array | None
    ) -> mx.array:
        tokens, heads, _ = queries.shape
        out = np.empty((tokens, heads, self._width), np.float32)
        attend_pages(
            team(), host(queries), float(scale), no_sinks(heads) if sinks is None else host(sinks),
            self.keys, self.values, plan.once(_by_position), plan.context_lengths,
            plan.window or UNLIMITED, out,
        )  # fmt: skip
        return like(queries, out)

    def export(self, places: SlotMapping) -> list[Encoded]:
        pages, cells = places.blocks, places.cells
        keys = self.keys[pages, :, cells // LANES, :, cells % LANES]
        pair = keys, self.values[pages, :, cells, : self._width]
        return [Encoded([mx.array(x.view(np.float16) if self._half else x)], None) for x in pair]

    def restore(self, places: SlotMapping, keys: Encoded, values: Encoded) -> None:
        self.write(places, keys.decode(), values.decode())


def _by_position(plan: PagePlan) -> np.ndarray:
    """So that each token meets its pages in order."""
    return plan.reads[np.argsort(plan.reads[:, 2], kind="stable")]


@kernel
def _write(
    team: np.ndarray, keys: np.ndarray, values: np.ndarray, pages: np.ndarray, cells: np.ndarray,
    new_keys: np.ndarray, new_values: np.ndarray,
) -> None:  # fmt: skip
    parallel(team, _write_tokens, (team, keys, values, pages, cells, new_keys, new_values))


@routine
def _write_tokens(
    _: int, team: np.ndarray, keys: np.ndarray, values: np.ndarray, pages: np.ndarray,
    cells: np.ndarray, new_keys: np.ndarray, new_values: np.ndarray,
) -> None:  # fmt: skip
    (_, heads, key_width), depth, width = new_keys.shape, keys.shape[3], values.shape[3]
    key = like_memory(keys, stack_floats(key_width))
    while True:
        first, last = claim_range(team, len(pages), LANES)
        if first >= last:
            return
        for index in range(first * heads, last * heads):
            token, head = divmod(index, heads)
            cell = (pages[token] * heads + head) * PAGE + cells[token]
            for i in range(0, width, LANES):
                store(values, cell * width + i, load(new_values, index * width + i))
            for i in range(0, key_width, LANES):
                store(key, i, load(new_keys, index * key_width + i))
            column = pointer(keys, cell // LANES * LANES * depth + cell % LANES)
            for i in range(depth):
                column[i * LANES] = key[i]
