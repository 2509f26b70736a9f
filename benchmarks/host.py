"""The host's time to build a decoding step's graph as a Mac would, beside the stock model's.

    python -m benchmarks.host

Nothing is evaluated. Both graphs are built while MLX traces a function, since only then does it
take a Metal kernel without Metal. So MLX's writing of each kernel's source is timed too.
"""

import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from itertools import product
from unittest.mock import patch

from benchmarks import harness
from pipeline.engine.devices.metal.device import MetalDevice
from pipeline.engine.kv.layout import Feed
from pipeline.engine.kv.shared import SharedLayout
from pipeline.engine.model.network import Network
from tests.engine import tiny

import mlx.core as mx  # isort: skip  (after the engine, which loads the BLAS)
from mlx_lm.models import gated_delta  # isort: skip
from mlx_lm.models.cache import make_prompt_cache  # isort: skip

CONTEXT, STEPS = 300, 60
# The layers of SmolLM2-360M, and as many of Qwen3.5's. The host's work hardly depends on widths.
MODELS = {
    "llama": {"num_hidden_layers": 32, "num_attention_heads": 15, "num_key_value_heads": 5},
    "qwen3_5": tiny.REAL_HEADS["qwen3_5"] | {"num_hidden_layers": 32},
}
MODELS["llama"] |= {"head_dim": 64, "layer_types": None}


def _stock(family: str, rows: int) -> Callable[[int], object]:
    model = tiny.build(family, **MODELS[family])[0].eval()
    model(mx.zeros((1, CONTEXT), mx.int32), cache=(caches := make_prompt_cache(model)))
    batched = [type(cache).merge([cache] * rows) for cache in caches]
    tokens = mx.zeros((rows, 1), mx.int32)
    return lambda _: model(tokens, cache=batched)


def _ours(family: str, rows: int) -> Callable[[int], object]:
    device = MetalDevice(0, print, False)
    model = tiny.build(family, **MODELS[family])[0].eval()
    network = Network(model, device.stand_ins(), device.logit_rows)
    layout = SharedLayout(network, network.specs, 1 << 50, device.make_pages, narrows=True)
    kvs = [layout.open(None, 0, CONTEXT + STEPS) for _ in range(rows)]
    return lambda step: layout.forward([Feed(kv, CONTEXT + step, [1], 1) for kv in kvs])


def milliseconds(family: str, rows: int) -> list[float]:
    """Ours, and then mlx-lm's. They take turns."""
    times: list[list[float]] = [[], []]

    def traced(x: mx.array) -> mx.array:
        with patch.object(mx.metal, "is_available", lambda: True):
            kernel = gated_delta._make_gated_delta_packed_kernel()
        with patch.object(gated_delta, "_gated_delta_kernel_packed", kernel):
            steps, graphs = [_ours(family, rows), _stock(family, rows)], []
            for step, (own, build) in product(range(STEPS), zip(times, steps, strict=True)):
                started = time.thread_time()
                graphs.append(build(step))  # kept, since freeing one is not building it
                own.append(time.thread_time() - started)
        return x + 1

    swaps = [(mx, name, lambda *_: None) for name in ("eval", "async_eval")]
    swaps += [(gated_delta, "gated_delta_ops", gated_delta.gated_delta_kernel)]
    swaps += [(MetalDevice, "_passes", lambda *_: True)]
    with ExitStack() as stack:
        for swap in swaps:
            stack.enter_context(patch.object(*swap))
        mx.export_function(lambda _: None, traced, mx.zeros(1))
    return [1e3 * statistics.median(own) for own in times]


if __name__ == "__main__":
    for family, rows in product(MODELS, (64, 256)):
        milliseconds(family, rows)  # the first time, both mostly wait for fresh memory
        ours, theirs = milliseconds(family, rows)
        harness.report(family=family, rows=rows, ms=ours, mlx_lm=theirs, ratio=ours / theirs)
