"""Stand-ins for the layers that mlx-lm's models are built from.

Each returns the kind of array that it was given. Most models only reshape and add between layers,
so when they are fed NumPy tokens, their own code runs with no copy and no wait on MLX's thread.
"""

import ctypes
import logging
from functools import lru_cache
from pathlib import Path
from typing import TypeVar, cast

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_map
from mlx_lm.models.rope_utils import Llama3RoPE

from pipeline.engine.backends.cpu import elementwise, matmul
from pipeline.engine.backends.cpu.simd import LANES, THREADS
from pipeline.engine.model.hooks import Array

X = TypeVar("X", bound=Array)

_PRODUCTS = (nn.Linear, nn.QuantizedLinear, nn.Embedding, nn.QuantizedEmbedding)


def host(x: Array) -> np.ndarray:
    if isinstance(x, mx.array):
        x = np.array(x if x.dtype == mx.float32 else x.astype(mx.float32), copy=False)
    return np.ascontiguousarray(x, np.float32)


def like(given: X, result: np.ndarray) -> X:
    return cast(X, result if isinstance(given, np.ndarray) else mx.array(result))


def _dense(layer: nn.Module) -> np.ndarray:
    weight = layer.weight
    if "scales" in layer:
        scales, biases = layer.scales, layer.get("biases")
        if biases is not None:
            scales, biases = scales.astype(mx.float32), biases.astype(mx.float32)
        weight = mx.dequantize(weight, scales, biases, layer.group_size, layer.bits, layer.mode)
    if weight.dtype == mx.bfloat16:
        return np.array(weight.view(mx.uint16), copy=False)
    return host(weight)


class Linear(nn.Module):
    def __init__(self, stock: nn.Module) -> None:
        super().__init__()
        weight = _dense(stock)
        self._width, self._panels = len(weight), matmul.pack(weight)
        self._bias = host(stock.bias) if "bias" in stock else None

    def __call__(self, x: X) -> X:
        rows = host(x).reshape(-1, x.shape[-1])
        # Threads that write halves of one cache line slow each other, once there are many rows.
        allocate = matmul.aligned if len(rows) > 8 else np.empty
        out = allocate((len(rows), len(self._panels) * LANES), np.float32)
        matmul.multiply(rows, self._panels, out, THREADS)
        out = out[:, : self._width] if self._bias is None else out[:, : self._width] + self._bias
        return like(x, out.reshape(*x.shape[:-1], self._width))


class Embedding(nn.Module):
    def __init__(self, stock: nn.Module) -> None:
        super().__init__()
        self._stock = stock
        self._head: Linear | None = None
        mx.eval(stock.parameters())

    def __call__(self, tokens: X) -> X:
        return like(tokens, host(self._stock(mx.array(tokens))))

    def as_linear(self, x: X) -> X:
        if self._head is None:  # only a tied head needs the packed copy
            self._head = Linear(self._stock)
        return self._head(x)


class RMSNorm(nn.Module):
    def __init__(self, stock: nn.Module) -> None:
        super().__init__()
        self.weight, self.eps, self._weight = stock.weight, stock.eps, host(stock.weight)

    def __call__(self, x: X) -> X:
        rows = host(x).reshape(-1, x.shape[-1])
        out = np.empty_like(rows)
        elementwise.rms_norm(rows, self._weight, self.eps, out)
        return like(x, out.reshape(x.shape))


class RoPE(nn.Module):
    def __init__(self, stock: nn.Module) -> None:
        super().__init__()
        self._stock = stock
        if isinstance(stock, Llama3RoPE):
            rates = 1 / host(stock._freqs)
        else:
            rates = stock.scale * stock.base ** -(np.arange(0, stock.dims, 2) / stock.dims)
        self._rates = host(rates).tobytes()

    def __call__(self, x: X, offset: Array | int = 0) -> X:
        if isinstance(offset, int) or x.ndim != 4 or x.shape[2] != 1:
            return self._stock(x, offset=offset)
        heads = host(x).reshape(x.shape[0], -1, x.shape[-1])
        out = np.empty_like(heads)
        elementwise.rope(heads, *_angles(np.asarray(offset, np.int32).tobytes(), self._rates), out)
        return like(x, out.reshape(x.shape))


@lru_cache(maxsize=4)  # every layer of a pass asks for the same
def _angles(positions: bytes, rates: bytes) -> tuple[np.ndarray, np.ndarray]:
    angles = np.outer(np.frombuffer(positions, np.int32).astype("f"), np.frombuffer(rates, "f"))
    return np.cos(angles), np.sin(angles)


def swiglu(gate: X, x: X) -> X:
    out = np.empty(x.shape, np.float32)
    elementwise.swiglu(host(gate).reshape(-1), host(x).reshape(-1), out.reshape(-1))
    return like(x, out)


def _stand_in(layer: nn.Module) -> nn.Module:
    kind = type(layer)
    if kind in (nn.Linear, nn.QuantizedLinear):
        return Linear(layer)
    if kind in (nn.Embedding, nn.QuantizedEmbedding):
        return Embedding(layer)
    if kind is nn.RMSNorm:
        return RMSNorm(layer)
    if kind in (nn.RoPE, Llama3RoPE) and not layer.traditional:
        return RoPE(layer)
    return layer


def size(model: nn.Module) -> int:
    """The bytes that `install` will leave the model taking, or a little more."""
    total = 0
    for layer in model.modules():
        for name, value in layer.items():
            if not isinstance(value, mx.array):
                continue
            if type(layer) not in _PRODUCTS or name != "weight":
                total += value.size * 4
                continue
            count = value.size * 32 // layer.bits if "scales" in layer else value.size
            total += count * (2 if value.dtype == mx.bfloat16 else 4)
            total += value.nbytes * hasattr(layer, "as_linear")
    return total


def install(model: nn.Module) -> None:
    """Replace the model's layers, one at a time, so that its weights are never held twice."""
    if not any(Path(matmul.multiply.stats.cache_path).glob("*multiply*.nbi")):
        logging.getLogger("pipeline.notice").warning("Compiling CPU kernels. This happens once.")
    # glibc would hand each large activation back to the kernel, and fault it in again.
    trim_threshold, mmap_threshold = -1, -3
    ctypes.CDLL(None).mallopt(trim_threshold, 64 << 20)
    ctypes.CDLL(None).mallopt(mmap_threshold, 32 << 20)
    for parent in [layer for layer in model.modules() if layer.children()]:
        for name in list(parent.children()):
            parent[name] = tree_map(_stand_in, parent[name], is_leaf=nn.Module.is_module)
    model.set_dtype(mx.float32)
