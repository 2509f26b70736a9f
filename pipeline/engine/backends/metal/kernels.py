"""Launches the kernels in the .metal files beside this one, and divides their work."""

from functools import cache
from importlib.resources import files
from typing import NamedTuple, cast

import mlx.core as mx
import numpy as np

from pipeline.engine.kv.buffer import Buffer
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

# `queue_after` is never read. It makes MLX run the kernel after the one that produced it.
_SIGNATURES = {
    "attend": (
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
def _kernel(name: str, quantized: bool = False) -> Function:
    inputs, output = _SIGNATURES[name]
    header = f"#define QUANTIZED {int(quantized)}\n{source('element')}" if name == "attend" else ""
    kernel = mx.fast.metal_kernel(f"paged_{name}", inputs.split(), [output], source(name), header)
    return cast(Function, kernel)


def write(
    pages: tuple[mx.array, mx.array],
    new: tuple[mx.array, mx.array],
    index: mx.array,
    queue_after: mx.array,
) -> mx.array:
    """Store keys and values in place. Returns a zero that exists only once they are stored."""
    key, value = (part.shape[1] for part in pages)
    (written,) = _kernel("write")(
        inputs=[*pages, *new, index, queue_after],
        template=[("T", pages[0].dtype), ("KEY", key), ("VALUE", value)],
        grid=(_whole(max(key, value)), index.size, 1),
        threadgroup=(_LANES, 1, 1),
        output_shapes=[(1,)],
        output_dtypes=[mx.uint32],
    )
    return written


def attend(
    spec: AttentionSpec,
    pages: tuple[Buffer, Buffer],
    plan: PagePlan,
    queries: mx.array,
    scale: float,
    sinks: mx.array | None,
    queue_after: mx.array,
) -> mx.array:
    (count, heads, _), widths = queries.shape, spec.key_size + spec.value_size
    group = heads // spec.kv_heads
    rows = max(min(_QUERY_FLOATS // widths, 8), -(-group // _SIMDS))
    work = plan.once(_divide, rows * _SIMDS // group)
    sharing, bits = spec.quantization or (1, 0)
    # Plain pages have no scales or biases, and stand in for them.
    stored = [part for buffer in pages for part in (buffer.parts * 3)[:3]]
    sizes = {"KEY": spec.key_size, "VALUE": spec.value_size, "HEADS": spec.kv_heads, "GROUP": group}
    sizes |= {"BITS": bits, "SHARING": sharing, "PAGE": PAGE, "SIMDS": _SIMDS, "ROWS": rows}
    sizes["STAGE"] = min(max(_STAGE_BYTES // (4 * widths), 1), PAGE)
    window = plan.window or UNLIMITED
    (partials,) = _kernel("attend", bool(bits))(
        inputs=[
            queries,
            *stored,
            work.tasks,
            work.reads,
            work.context_lengths,
            float(scale),
            window,
            queue_after,
        ],
        template=list(sizes.items()),
        grid=(_LANES * _SIMDS, spec.kv_heads, len(work.tasks)),
        threadgroup=(_LANES * _SIMDS, 1, 1),
        output_shapes=[(len(work.order), heads, spec.value_size + 2)],
        output_dtypes=[mx.float32],
    )
    options = {"T": queries.dtype, "VALUE": spec.value_size, "HEADS": heads}
    (out,) = _kernel("merge")(
        inputs=[partials, work.order, work.bounds, partials if sinks is None else sinks],
        template=[*options.items(), ("SINKS", sinks is not None)],
        grid=(_whole(spec.value_size), heads, count),
        threadgroup=(_LANES, 1, 1),
        output_shapes=[(count, heads, spec.value_size)],
        output_dtypes=[queries.dtype],
    )
    return out


def _whole(threads: int) -> int:
    return threads + -threads % _LANES


class _Work(NamedTuple):
    tasks: mx.array  # rows of: first read, end read, first token, tokens, first partial result
    reads: mx.array
    context_lengths: mx.array
    order: mx.array  # the partial results, by token
    bounds: mx.array  # where each token's are in `order`


def _divide(plan: PagePlan, height: int) -> _Work:
    """Each task is up to `height` tokens against some pages that all of them read."""
    readers, total = plan.reads[:, 3:], len(plan.context_lengths)
    starts = np.flatnonzero(np.append(True, (readers[1:] != readers[:-1]).any(axis=1)))
    ends, (first, end) = np.append(starts[1:], len(readers)), readers[starts].T
    # Long runs are split to keep the GPU busy, but not so finely that the partial results add up.
    span = np.maximum(-((starts - ends) // max(512 // total, 8)), _LEAST_PAGES)
    pieces, tiles = -((starts - ends) // span), -((first - end) // height)
    run, rank = expand(pieces * tiles)
    first_read = starts[run] + rank // tiles[run] * span[run]
    first_token = first[run] + rank % tiles[run] * height
    tokens = np.minimum(end[run] - first_token, height)
    end_read = np.minimum(first_read + span[run], ends[run])
    tasks = np.stack(
        [first_read, end_read, first_token, tokens, np.cumsum(tokens) - tokens], axis=1
    )
    task, offset = expand(tokens)
    owners = first_token[task] + offset
    order, bounds = np.argsort(owners, kind="stable"), np.append(0, np.bincount(owners).cumsum())
    parts = tasks, plan.reads, plan.context_lengths, order, bounds
    return _Work(*(mx.array(part.astype(np.int32)) for part in parts))
