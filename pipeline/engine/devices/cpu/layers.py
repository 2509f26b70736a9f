"""Stand-ins for the layers that mlx-lm's models are built from.

Each returns the kind of array that it was given. Most models only reshape and add between layers,
so when they are fed NumPy tokens, their own code runs with no copy and no wait on MLX's thread.
"""

from functools import cached_property, lru_cache

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_map
from mlx_lm.models.rope_utils import Llama3RoPE, ProportionalRoPE, YarnRoPE
from mlx_lm.models.switch_layers import QuantizedSwitchLinear, SwitchLinear
from mlx_lm.tuner.lora import LoRALinear

from pipeline.engine.devices.cpu import elementwise, recurrent
from pipeline.engine.devices.cpu.arrays import Array, X, host, like, view
from pipeline.engine.devices.cpu.threads import team
from pipeline.engine.devices.cpu.weights import QuantizedWeights, Weights, packed


class _Product(nn.Module):
    def __init__(self, stock: nn.Module) -> None:
        super().__init__()
        self._weights = packed(stock)
        self._bias = host(stock.bias) if "bias" in stock else None
        if "bias" in stock:
            self.bias = stock.bias


class Linear(_Product):
    @cached_property
    def weight(self) -> mx.array:
        """Unpacked, for DoRA and the few models that multiply by it themselves."""
        return mx.array(self._weights.rows(np.arange(self._weights.outputs)))

    def __call__(self, x: X) -> X:
        rows = host(x).reshape(-1, x.shape[-1])
        out = self._weights.times(rows, (len(rows),))
        if self._bias is not None:
            out += self._bias
        return like(x, out.reshape(*x.shape[:-1], out.shape[1]))


class Embedding(Linear):
    """A tied head reads the same copy of the weights."""

    as_linear = Linear.__call__

    def __call__(self, tokens: X) -> X:
        indices = np.array(tokens).astype(np.int64).ravel()
        if ((indices < 0) | (indices >= self._weights.outputs)).any():
            raise IndexError("a token is outside the model's vocabulary")
        rows = self._weights.rows(indices)
        return like(tokens, rows.reshape(*tokens.shape, rows.shape[1]))


class Experts(_Product):
    def __call__(self, x: X, indices: Array, sorted_indices: bool = False) -> X:
        """Each (1, inputs) matrix of x goes to the experts that its index broadcasts with."""
        rows = host(x).reshape(-1, x.shape[-1])
        sources, experts = np.broadcast_arrays(
            np.arange(len(rows)).reshape(x.shape[:-1]), view(indices).astype(int)[..., None]
        )
        order = np.argsort(experts, axis=None, kind="stable")
        counts = tuple(np.bincount(experts.ravel()).tolist())
        results = self._weights.times(rows[sources.ravel()[order]], counts)
        out = np.empty(results.shape, np.float32)
        out[order] = results
        if self._bias is not None:
            out += self._bias[experts.ravel()]
        return like(x, out.reshape(*experts.shape, self._weights.outputs))


class LoRA(nn.Module):
    def __init__(self, stock: nn.Module) -> None:
        super().__init__()
        self.linear, self._scale = _stand_in(stock.linear), stock.scale
        self._down, self._up = (Weights(x.T) for x in (stock.lora_a, stock.lora_b))

    def __call__(self, x: X) -> X:
        rows = host(x).reshape(-1, x.shape[-1])
        change = self._up.times(host(self._down.times(rows, (len(rows),))), (len(rows),))
        return like(x, (self.linear(rows) + self._scale * change).reshape(*x.shape[:-1], -1))


class RMSNorm(nn.Module):
    def __init__(self, stock: nn.Module) -> None:
        super().__init__()
        self.weight, self.eps, self._weight = stock.weight, stock.eps, host(stock.weight)

    def __call__(self, x: X) -> X:
        rows = host(x).reshape(-1, x.shape[-1])
        out = np.empty_like(rows)
        elementwise.rms_norm(team(), rows, self._weight, float(self.eps), out)
        return like(x, out.reshape(x.shape))


class RoPE(nn.Module):
    def __init__(self, stock: nn.Module) -> None:
        super().__init__()
        self._stock, self._factor = stock, getattr(stock, "mscale", 1.0)
        if type(stock) is nn.RoPE:
            rates = stock.scale * stock.base ** -(np.arange(0, stock.dims, 2) / stock.dims)
        else:
            rates = 1 / host(stock._freqs)
        self._rates = host(rates).tobytes()

    def __call__(self, x: X, offset: Array | int = 0, **options: float) -> X:
        if options or x.ndim != 4:
            return self._stock(x, offset=offset, **options)
        rows, heads, length, width = x.shape
        starts = np.asarray(offset, np.int32).tobytes()
        angles = _angles(starts, rows, length, self._rates, self._factor)
        tokens = host(view(x).swapaxes(1, 2)).reshape(-1, heads, width)
        out = np.empty_like(tokens)
        elementwise.rope(team(), tokens, *angles, out)
        return like(x, out.reshape(rows, length, heads, width).swapaxes(1, 2))


@lru_cache(maxsize=4)  # every layer of a pass asks for the same
def _angles(
    starts: bytes, rows: int, length: int, rates: bytes, factor: float
) -> tuple[np.ndarray, np.ndarray]:
    positions = np.broadcast_to(np.frombuffer(starts, np.int32), rows)[:, None] + np.arange(length)
    angles = np.outer(positions.astype("f"), np.frombuffer(rates, "f"))
    return factor * np.cos(angles), factor * np.sin(angles)


class DepthwiseConv(nn.Conv1d):
    def __init__(self, stock: nn.Module) -> None:
        dict.update(self, stock)
        vars(self).update(vars(stock))
        self._taps = host(host(stock.weight)[:, :, 0].T)

    def __call__(self, x: X) -> X:
        out = np.empty((x.shape[0], x.shape[1] - len(self._taps) + 1, x.shape[2]), np.float32)
        recurrent.convolve(team(), host(x), self._taps, out)
        return like(x, out + host(self.bias) if "bias" in self else out)


_PRODUCTS = {
    **dict.fromkeys([nn.Linear, nn.QuantizedLinear], Linear),
    **dict.fromkeys([nn.Embedding, nn.QuantizedEmbedding], Embedding),
    **dict.fromkeys([SwitchLinear, QuantizedSwitchLinear], Experts),
}


def _stand_in(layer: nn.Module) -> nn.Module:
    kind = type(layer)
    if kind in _PRODUCTS:
        return _PRODUCTS[kind](layer)
    if kind is LoRALinear:
        return LoRA(layer)
    if kind is nn.RMSNorm:
        return RMSNorm(layer)
    if kind in (nn.RoPE, Llama3RoPE, YarnRoPE, ProportionalRoPE) and not layer.traditional:
        return RoPE(layer)
    if kind is nn.Conv1d and (layer.stride, layer.dilation, layer.padding) == (1, 1, 0):
        channels, _, inputs = layer.weight.shape
        return DepthwiseConv(layer) if (layer.groups, inputs) == (channels, 1) else layer
    if isinstance(layer, nn.Module):  # a list of layers may lie beside one of their names
        install(layer)
    return layer


def size(model: nn.Module) -> int:
    """The bytes that `install` will leave the model taking. All but packed weights is float32."""
    return sum(
        x.nbytes if name == "weight" and type(layer) in _PRODUCTS else 4 * x.size
        for layer in model.modules()
        for name, x in layer.items()
        if isinstance(x, mx.array)
    )


def install(model: nn.Module) -> None:
    """Replace the model's layers, one at a time, so that its weights are never held twice."""
    for name in list(model.children()):
        model[name] = tree_map(_stand_in, model[name], is_leaf=nn.Module.is_module)
        mx.clear_cache()


def quantized(model: nn.Module) -> list[QuantizedWeights]:
    """Those that `install` has packed."""
    found = (layer._weights for layer in model.modules() if isinstance(layer, _Product))
    return [weights for weights in found if isinstance(weights, QuantizedWeights)]
