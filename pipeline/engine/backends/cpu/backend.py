"""The backend of numba kernels."""

import ctypes
from collections.abc import Mapping
from dataclasses import replace

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from pipeline.engine.backends.base import Backend
from pipeline.engine.backends.cpu import dots, functions, layers, sampler
from pipeline.engine.backends.cpu.arrays import host
from pipeline.engine.backends.cpu.pages import HostPages
from pipeline.engine.decode.draws import BLOCK, Draws
from pipeline.engine.kv.pages import LayerPages
from pipeline.engine.model import weights
from pipeline.engine.model.hooks import Array, Function
from pipeline.engine.model.network import Network
from pipeline.engine.model.specs import AttentionSpec
from pipeline.records import Model

# glibc's. It would hand each large activation back to Linux, and fault it in again.
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3


class CpuBackend(Backend):
    overlaps = False  # a kernel has finished when it returns
    takes_numpy = True
    _integers = False

    def kernels(self, layout: str = "shared") -> list[str]:
        products = f"CPU products ({dots.NAME})" if self._integers else "CPU products"
        return [products, "CPU sampling", "CPU attention"]

    def stand_ins(self) -> Mapping[Function, Function]:
        return functions.STAND_INS

    def weight_bytes(self, module: nn.Module, model: Model) -> int:
        return layers.size(module)

    def load(self, module: nn.Module, model: Model) -> Network:
        # A model that is stored in float32, or is asked to run in it, keeps all its precision.
        narrow = any(x.dtype != mx.float32 for x in weights.arrays(module) if x.ndim > 1)
        self.rounds = narrow and model.dtype != "float32"
        bits = {getattr(layer, "bits", None) for layer in module.modules()}
        self._integers = self.rounds and not bits.isdisjoint(dots.ACTIVATIONS)
        return super().load(module, model)

    def prepare(self, module: nn.Module, model: Model, dtype: mx.Dtype | None = None) -> None:
        ctypes.CDLL(None).mallopt(_TRIM_THRESHOLD, 64 << 20)
        ctypes.CDLL(None).mallopt(_MMAP_THRESHOLD, 32 << 20)
        layers.install(module, exact=not self.rounds)
        super().prepare(module, model, mx.float32)
        # Compiles the sampler, as part of loading.
        option, keys = np.ones(1, np.float32), np.zeros((1, 2), np.uint32)
        self.sample(
            np.zeros((1, BLOCK), np.float32), Draws(option, option, option, option, keys, None)
        )

    def attention(self) -> Function:
        return functions.attention

    def paged(self, spec: AttentionSpec) -> AttentionSpec:
        return replace(spec, dtype=mx.float16) if self.rounds and not spec.quantization else spec

    def pages(self, spec: AttentionSpec, limit: int) -> LayerPages:
        return super().pages(spec, limit) if spec.quantization else HostPages(spec, limit)

    def sample(self, logits: Array, draws: Draws) -> Array:
        return sampler.sample(logits, draws)

    def score(self, logits: Array, rows: np.ndarray, tokens: np.ndarray) -> Array:
        values = host(logits)
        # A row at a time stays in the processor's cache.
        totals = [np.log(np.exp(row - (top := row.max())).sum()) + top for row in values]
        return values[rows, tokens] - np.array(totals, np.float32)[rows]
