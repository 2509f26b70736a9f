"""Launches the kernels in the .metal files beside this one, and divides their work.

All that a launch needs beside its arrays is worked out once a step, and not in each layer.
"""

from collections.abc import Callable
from functools import cache, partial
from importlib.resources import files
from typing import cast

import mlx.core as mx
import numpy as np

from pipeline.engine.devices.metal import products
from pipeline.engine.kv.layout import UNLIMITED
from pipeline.engine.kv.page_plan import PagePlan, expand
from pipeline.engine.kv.page_table import PAGE
from pipeline.engine.model.hooks import Function
from pipeline.engine.model.specs import AttentionSpec

_LANES = 32  # threads in a simdgroup, on every Apple GPU
_SIMDS = 8  # simdgroups in a threadgroup
_QUERY_FLOATS = 2048  # a simdgroup's queries and their sums: 64 registers a thread
_STAGE_BYTES = 16 << 10  # half of the threadgroup memory that Metal allows
_LEAST_PAGES = 4  # in a task

# `after` is never read. It makes MLX run the kernel after the one that produced it.
_SIGNATURES = {
    "attend": ("queries keys values tasks reads horizons scale window after", "partials"),
    "attend_quantized": (
        "queries keys key_scales key_biases values value_scales value_biases "
        "tasks reads horizons scale window after",
        "partials",
    ),
    "merge": ("partials order bounds sinks", "out"),
    "write": ("key_pages value_pages keys values index after", "written"),
}


def source(name: str) -> str:
    return files(__package__).joinpath(f"{name}.metal").read_text()


@cache
def _kernel(name: str) -> Function:
    inputs, output = _SIGNATURES[name]
    file, _, form = name.partition("_")
    header = f"#define QUANTIZED {int(bool(form))}\n{source('element')}" if file == "attend" else ""
    kernel = mx.fast.metal_kernel(f"paged_{name}", inputs.split(), [output], source(file), header)
    return cast(Function, kernel)


def beginning(pool: mx.array) -> mx.array:
    """A view that a kernel can index as far as the pool goes, since it is given only a pointer.

    MLX commits its command buffer whenever the inputs so far pass some 40 million elements. A whole
    pool would do that at each write, and again at each read.
    """
    return pool[:PAGE]


class Writer:
    """Stores keys and values in these two pools, in place."""

    def __init__(self, keys: mx.array, values: mx.array) -> None:
        self._pools = [keys, values]
        key = keys.shape[1]
        value = values.shape[1]
        self._template = [("T", keys.dtype), ("KEY", key), ("VALUE", value)]
        self._threads = _whole(max(key, value))

    def write(self, keys: mx.array, values: mx.array, index: mx.array, after: mx.array) -> mx.array:
        """Returns a zero that exists only once they are stored."""
        return _kernel("write")(
            inputs=[*self._pools, keys, values, index, after],
            template=self._template,
            grid=(self._threads, index.size, 1),
            threadgroup=(_LANES, 1, 1),
            output_shapes=[(1,)],
            output_dtypes=[mx.uint32],
        )[0]


class Attention:
    """One pass's attention over short feeds, for all the layers of one shape."""

    def __init__(
        self,
        spec: AttentionSpec,
        multiplies: bool,
        plan: PagePlan,
        heads: int,
        dtype: mx.Dtype,
        scale: float,
        has_sinks: bool,
    ) -> None:
        """`multiplies` leaves widely shared pages to matrix products."""
        self.shared, reads = products.split(plan, heads) if multiplies else ([], plan.reads)
        count = len(plan.context_lengths)
        group = heads // spec.kv_heads
        widths = spec.key_size + spec.value_size
        simds, rows = _threadgroup(reads, group, widths)
        self.tasks, owned = _divide(reads, count, rows * simds // group)
        self.reads = reads

        multiplied = [np.arange(count)[prefix.tokens] for prefix in self.shared]
        owners = np.concatenate([owned, *multiplied])
        self._work = [_integers(x) for x in (self.tasks, reads, plan.context_lengths)]
        self._work += [mx.array(float(scale)), mx.array(plan.window or UNLIMITED)]
        # The partial results by token, and where each token's are among those.
        self._order = _integers(owners.argsort(kind="stable"))
        self._bounds = _integers(np.bincount(owners + 1).cumsum())

        sharing, bits = spec.quantization or (1, 0)
        sizes = {"KEY": spec.key_size, "VALUE": spec.value_size, "HEADS": spec.kv_heads}
        sizes |= {"GROUP": group, "BITS": bits, "SHARING": sharing, "PAGE": PAGE}
        sizes |= {"SIMDS": simds, "ROWS": rows}
        sizes["STAGE"] = min(max(_STAGE_BYTES // (4 * widths), 1), PAGE)
        self._attend = partial(
            _kernel("attend_quantized" if bits else "attend"),
            template=list(sizes.items()),
            grid=(_LANES * simds, spec.kv_heads, len(self.tasks)),
            threadgroup=(_LANES * simds, 1, 1),
            output_shapes=[(len(owned), heads, spec.value_size + 2)],
            output_dtypes=[mx.float32],
        )
        options = {"T": dtype, "VALUE": spec.value_size, "HEADS": heads, "SINKS": has_sinks}
        self._merge = partial(
            _kernel("merge"),
            template=list(options.items()),
            grid=(_whole(spec.value_size), heads, count),
            threadgroup=(_LANES, 1, 1),
            output_shapes=[(count, heads, spec.value_size)],
            output_dtypes=[dtype],
        )

    def attend(self, queries: mx.array, pools: list[mx.array], after: mx.array) -> mx.array:
        """The partial results of the kernel's tasks."""
        return self._attend(inputs=[queries, *pools, *self._work, after])[0]

    def merge(self, partials: mx.array, sinks: mx.array | None) -> mx.array:
        """Takes the kernel's partial results, and then those of each shared prefix."""
        inputs = [partials, self._order, self._bounds, partials if sinks is None else sinks]
        return self._merge(inputs=inputs)[0]


@cache
def attention_for(spec: AttentionSpec, multiplies: bool) -> Callable[..., Attention]:
    """The same object for all the layers of a shape, so that `PagePlan.once` finds it quickly."""
    return partial(Attention, spec, multiplies)


def _whole(threads: int) -> int:
    return threads + -threads % _LANES


def _integers(x: np.ndarray) -> mx.array:
    return mx.array(x.astype(np.int32, order="C"))


def _threadgroup(reads: np.ndarray, group: int, widths: int) -> tuple[int, int]:
    """Its simdgroups, and the queries of each. Each answer is compiled, so there are only two."""
    least_rows = -(-group // _SIMDS)
    if (reads[:, 4] - reads[:, 3]).max() == 1:  # no page has two readers, so more would idle
        return min(max(group, _SIMDS // 2), _SIMDS), least_rows
    return _SIMDS, max(min(_QUERY_FLOATS // widths, 8), least_rows)


def _divide(reads: np.ndarray, total: int, height: int) -> tuple[np.ndarray, np.ndarray]:
    """Each task is up to `height` of the `total` tokens, against pages that all of them read.

    Returns rows of: first read, end read, first token, tokens, first partial result. With them
    comes the token of each partial result.
    """
    readers = reads[:, 3] * (total + 1) + reads[:, 4]
    (changes,) = (readers[1:] != readers[:-1]).nonzero()
    bounds = np.concatenate([[0], changes + 1, [len(reads)]])
    starts = bounds[:-1]
    ends = bounds[1:]
    first, end = reads[starts, 3:].T
    # Long runs are split to keep the GPU busy, but not so finely that the partial results add up.
    span = np.maximum(-((starts - ends) // max(512 // total, 8)), _LEAST_PAGES)
    pieces = -((starts - ends) // span)
    tiles = -((first - end) // height)
    run, rank = expand(pieces * tiles)
    piece, tile = divmod(rank, tiles[run])
    first_read = starts[run] + piece * span[run]
    first_token = first[run] + tile * height
    tokens = np.minimum(end[run] - first_token, height)
    end_read = np.minimum(first_read + span[run], ends[run])
    task, offset = expand(tokens)
    tasks = np.array([first_read, end_read, first_token, tokens, tokens.cumsum() - tokens]).T
    return tasks, first_token[task] + offset
