"""Stand-ins for the layers that mlx-lm's models are built from.

Each returns the kind of array that it was given. Most models only reshape and add between layers,
so when they are fed NumPy tokens, their own code runs with no copy and no wait on MLX's thread.
"""

from functools import cached_property, lru_cache, partial

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_map
from mlx_lm.models.rope_utils import Llama3RoPE, ProportionalRoPE, YarnRoPE
from mlx_lm.models.switch_layers import QuantizedSwitchLinear, SwitchLinear

from pipeline.engine.backends.cpu import elementwise, recurrent
from pipeline.engine.backends.cpu.arrays import X, host, like
from pipeline.engine.backends.cpu.threads import team
from pipeline.engine.backends.cpu.weights import packed
from pipeline.engine.model.hooks import Array


class _Product(nn.Module):
    def __init__(self, stock: nn.Module, exact: bool) -> None:
        super().__init__()
        self._weights = packed(stock, exact)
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
            np.arange(len(rows)).reshape(x.shape[:-1]), np.array(indices)[..., None]
        )
        order = np.argsort(experts, axis=None, kind="stable")
        counts = tuple(np.bincount(experts.ravel()).tolist())
        results = self._weights.times(rows[sources.ravel()[order]], counts)
        out = np.empty(results.shape, np.float32)
        out[order] = results
        if self._bias is not None:
            out += self._bias[experts.ravel()]
        return like(x, out.reshape(*experts.shape, self._weights.outputs))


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
        if options or isinstance(offset, int) or x.shape[:-3] + x.shape[-2:-1] != (offset.size, 1):
            return self._stock(x, offset=offset, **options)
        heads = host(x).reshape(x.shape[0], -1, x.shape[-1])
        positions = np.asarray(offset, np.int32).tobytes()
        out = np.empty_like(heads)
        elementwise.rope(team(), heads, *_angles(positions, self._rates, self._factor), out)
        return like(x, out.reshape(x.shape))


@lru_cache(maxsize=4)  # every layer of a pass asks for the same
def _angles(positions: bytes, rates: bytes, factor: float) -> tuple[np.ndarray, np.ndarray]:
    angles = np.outer(np.frombuffer(positions, np.int32).astype("f"), np.frombuffer(rates, "f"))
    return factor * np.cos(angles), factor * np.sin(angles)


class DepthwiseConv(nn.Conv1d):
    def __init__(self, stock: nn.Module) -> None:
        nn.Module.__init__(self)
        dict.update(self, stock)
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


def _stand_in(layer: nn.Module, exact: bool) -> nn.Module:
    kind = type(layer)
    if kind in _PRODUCTS:
        return _PRODUCTS[kind](layer, exact)
    if kind is nn.RMSNorm:
        return RMSNorm(layer)
    if kind in (nn.RoPE, Llama3RoPE, YarnRoPE, ProportionalRoPE) and not layer.traditional:
        return RoPE(layer)
    if kind is nn.Conv1d and (layer.stride, layer.dilation, layer.padding) == (1, 1, 0):
        channels, _, inputs = layer.weight.shape
        return DepthwiseConv(layer) if (layer.groups, inputs) == (channels, 1) else layer
    return layer


def size(model: nn.Module) -> int:
    """The bytes that `install` will leave the model taking. All but packed weights is float32."""
    return sum(
        x.nbytes if name == "weight" and type(layer) in _PRODUCTS else 4 * x.size
        for layer in model.modules()
        for name, x in layer.items()
        if isinstance(x, mx.array)
    )


def install(model: nn.Module, exact: bool) -> None:
    """Replace the model's layers, one at a time, so that its weights are never held twice."""
    for parent in [layer for layer in model.modules() if layer.children()]:
        for name in list(parent.children()):
            replace = partial(_stand_in, exact=exact)
            parent[name] = tree_map(replace, parent[name], is_leaf=nn.Module.is_module)
            mx.clear_cache()
