"""The sizes of the models, Macs and workloads that are simulated."""

from dataclasses import dataclass

from pipeline.engine.model.specs import AttentionSpec

import mlx.core as mx  # isort: skip  (after the engine, which loads the BLAS)

GIB = 1 << 30
# What Metal recommends using, by the Mac's gigabytes. Later releases of macOS allow a little more.
MACS = {16: int(10.67 * GIB), 24: 16 * GIB, 64: 48 * GIB}


@dataclass(frozen=True)
class Shape:
    weights: float  # bytes, at 4 bits
    vocab: int
    hidden: int
    mlp: int  # the width that one token goes through
    layers: int
    attention: list[AttentionSpec]  # the layers that keep KV
    recurrent: int = 0  # layers
    state_bytes: int = 0  # of one row in one of those
    experts: int = 0
    chosen: int = 0  # experts for each token


def _layers(count: int, heads: int, kv_heads: int, size: int, window: int | None = None) -> list:
    return [AttentionSpec(heads, kv_heads, size, size, mx.bfloat16, window)] * count


_DELTA_STATE = 32 * 128 * 128 * 4 + 3 * 8192 * 2  # and the convolution's last three inputs
_GEMMA = _layers(20, 8, 2, 256, window=512) + _layers(4, 8, 2, 512)
MODELS = {
    "Qwen3-4B": Shape(2.26e9, 151_936, 2560, 9728, 36, _layers(36, 32, 8, 128)),
    "Qwen3.5-4B": Shape(2.37e9, 248_320, 2560, 9216, 32, _layers(8, 16, 4, 256), 24, _DELTA_STATE),
    "Gemma-4-E4B": Shape(4.2e9, 262_144, 2560, 10240, 42, _GEMMA),
    "Qwen3-30B-A3B": Shape(
        17.2e9, 151_936, 2048, 8 * 768, 48, _layers(48, 32, 4, 128), experts=128, chosen=8
    ),
}


@dataclass(frozen=True)
class Workload:
    rows: int
    prompt: tuple[int, int] = (60, 140)  # tokens, after a short system prompt
    answer: tuple[int, int] = (100, 300)
    notes: int = 0  # as under `repeat`: so many inputs over and over, each with one of four tasks


WORKLOADS = {
    "chat": Workload(500),
    "long": Workload(300, answer=(250, 400)),
    "short": Workload(500, prompt=(40, 70), answer=(20, 50)),
    "repeat": Workload(2400, answer=(20, 40), notes=120),
    "many": Workload(1000),
}
