"""MLX's own gated delta rule, which takes a prompt in chunks. mlx-lm's goes token by token."""

from collections.abc import Callable
from typing import NamedTuple

import mlx.core as mx
from mlx_lm.models import gated_delta

from pipeline.engine.kv.page_plan import SHORT_FEED
from pipeline.engine.model.hooks import Function

OPTION = "chunked recurrence"
stock: Function = gated_delta.gated_delta_update


class DeltaSpec(NamedTuple):
    keys: tuple[int, ...]  # heads, and the size of each
    values: tuple[int, ...]
    dtype: mx.Dtype


def chunked(
    q: mx.array, k: mx.array, v: mx.array, a: mx.array, b: mx.array, A_log: mx.array,
    dt_bias: mx.array, state: mx.array | None,
) -> list[mx.array]:  # fmt: skip
    decay = gated_delta.compute_g(A_log, a, dt_bias)
    return mx.fast.gated_delta_update(q, k, v, decay, mx.sigmoid(b), state)


def stand_in(has_passed: Callable[[DeltaSpec], bool]) -> Function:
    """For mlx-lm's function. Even a short feed asks `has_passed`, so that the trial is at load."""

    def gated_delta_update(
        q: mx.array, k: mx.array, v: mx.array, a: mx.array, b: mx.array, A_log: mx.array,
        dt_bias: mx.array, state: mx.array | None = None, mask: mx.array | None = None,
        *, use_kernel: bool = True, **variant: float | None,
    ) -> object:  # fmt: skip
        is_plain = mask is None and a.ndim == 3 and not any(variant.values())
        passed = is_plain and has_passed(DeltaSpec(k.shape[2:], v.shape[2:], q.dtype))
        if passed and q.shape[1] > SHORT_FEED:
            return chunked(q, k, v, a, b, A_log, dt_bias, state)
        return stock(q, k, v, a, b, A_log, dt_bias, state, mask, use_kernel=use_kernel, **variant)

    return gated_delta_update
