"""The backend of numba kernels."""

from collections.abc import Mapping
from contextlib import AbstractContextManager

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.models import activations

from pipeline.engine.backends.base import Backend
from pipeline.engine.backends.cpu import blas, layers, sampler
from pipeline.engine.backends.cpu.layers import host
from pipeline.engine.backends.cpu.pages import HostPages
from pipeline.engine.decode.draws import BLOCK, Draws
from pipeline.engine.kv.pages import LayerPages
from pipeline.engine.model import weights
from pipeline.engine.model.hooks import Array, Function
from pipeline.engine.model.specs import AttentionSpec
from pipeline.records import Model


class CpuBackend(Backend):
    overlaps = False  # a kernel has finished when it returns
    takes_numpy = True

    def suits(self, module: nn.Module) -> bool:
        """Unpacking quantized weights makes them several times larger."""
        return layers.size(module) <= max(0.8 * self._room, 2 * weights.stored_size(module))

    def kernels(self, layout: str = "shared") -> list[str]:
        return ["CPU products", "CPU sampling", *["CPU attention"] * (layout == "shared")]

    def stand_ins(self) -> Mapping[Function, Function]:
        return {activations.swiglu: layers.swiglu}

    def loading(self) -> AbstractContextManager[None]:
        return blas.one_thread()

    def weight_bytes(self, module: nn.Module, model: Model) -> int:
        return layers.size(module)

    def prepare(self, module: nn.Module, model: Model, dtype: mx.Dtype | None = None) -> None:
        layers.install(module)
        super().prepare(module, model, mx.float32)
        # Compiles the sampler, as part of loading.
        option, keys = np.ones(1, np.float32), np.zeros((1, 2), np.uint32)
        self.sample(
            np.zeros((1, BLOCK), np.float32), Draws(option, option, option, option, keys, None)
        )

    def pages(self, spec: AttentionSpec, limit: int) -> LayerPages:
        return super().pages(spec, limit) if spec.quantization else HostPages(spec, limit)

    def sample(self, logits: Array, draws: Draws) -> Array:
        return sampler.sample(logits, draws)

    def score(self, logits: Array, rows: np.ndarray, tokens: np.ndarray) -> Array:
        values = host(logits)
        # A row at a time stays in the processor's cache.
        totals = [np.log(np.exp(row - (top := row.max())).sum()) + top for row in values]
        return values[rows, tokens] - np.array(totals, np.float32)[rows]
