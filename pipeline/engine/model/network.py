"""An mlx-lm model, with the few hooks that the engine needs. The model's own code does the rest."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.models import activations, base
from mlx_lm.models.cache import make_prompt_cache

_LAYERS_PER_FLUSH = 4


class PackedCache(ABC):
    """The cache of a pass whose batch axis holds single tokens, from any number of rows.

    `offset` gives each token its position. Only the cache knows which tokens belong together,
    so it also does the attention.
    """

    offset: Any

    @abstractmethod
    def write(self, keys: Any, values: Any) -> None: ...

    @abstractmethod
    def attend(self, queries: Any, scale: float, mask: Any, sinks: Any) -> Any: ...

    def update_and_fetch(self, keys: Any, values: Any) -> tuple["PackedCache", "PackedCache"]:
        """Returns itself in place of arrays, so a model that reads them fails loudly."""
        self.write(*(x.reshape(x.shape[0], x.shape[1], x.shape[3]) for x in (keys, values)))
        return self, self


def _attention(
    queries: Any, keys: Any, values: Any, cache: Any, scale: float, mask: Any, sinks: Any = None
) -> Any:
    if not isinstance(keys, PackedCache):
        return base.scaled_dot_product_attention(queries, keys, values, cache, scale, mask, sinks)
    tokens, heads, _, depth = queries.shape
    out = keys.attend(queries.reshape(tokens, heads, depth), scale, mask, sinks)
    return out.reshape(tokens, heads, 1, -1)


class Hooks:
    """Swaps the helpers that a model's files imported by name, for the length of a pass."""

    def __init__(self, model: nn.Module, cpu_kernels: bool) -> None:
        swaps: list[tuple[str, Any, Any]]
        swaps = [("scaled_dot_product_attention", base.scaled_dot_product_attention, _attention)]
        if cpu_kernels:
            from pipeline.engine.backends.cpu import layers

            swaps.append(("swiglu", activations.swiglu, layers.swiglu))
        calls = {inspect.getattr_static(type(m), "__call__", None) for m in model.modules()}
        files = [call.__globals__ for call in calls if inspect.isfunction(call)]
        self._swaps = [(f, *swap) for f in files for swap in swaps if f.get(swap[0]) is swap[1]]

    @contextmanager
    def installed(self) -> Iterator[None]:
        for file, name, _, ours in self._swaps:
            file[name] = ours
        try:
            yield
        finally:
            for file, name, theirs, _ in self._swaps:
                file[name] = theirs


class _NoLogitsWanted(Exception):
    pass


class Network:
    def __init__(self, model: nn.Module, cpu_kernels: bool = False) -> None:
        self.model, self.cpu_kernels = model, cpu_kernels
        self.hooks = Hooks(model, cpu_kernels)
        self.example = make_prompt_cache(model)  # shows what each layer keeps, and its shapes
        logits = model(mx.array([[0, 1]]), cache=self.example)
        mx.eval(logits, [cache.state for cache in self.example])
        self.vocab_size: int = logits.shape[-1]
        self.dtype = logits.dtype
        self.hidden: dict[int, Any] = {}  # the last pass's outputs of the layers that are keys here
        self._picks: Any = None
        for index, layer in enumerate(model.layers):
            _after(layer, partial(self._after_layer, index))
        _after(_trunk(model), self._pick)

    def __call__(self, tokens: Any, caches: list[Any], picks: list[int]) -> Any:
        """The logits of the picked tokens, counted through the whole batch, or None for none."""
        indices = np.array(picks, np.int32)
        self._picks = indices if isinstance(tokens, np.ndarray) else mx.array(indices)
        try:
            with self.hooks.installed():
                logits = self.model(tokens, cache=caches).reshape(len(picks), self.vocab_size)
        except _NoLogitsWanted:
            return None
        finally:
            self._picks = None
        if isinstance(logits, mx.array):
            mx.async_eval(logits)
        return logits

    def _after_layer(self, index: int, out: Any) -> Any:
        if index in self.hidden:
            self.hidden[index] = out
        if index % _LAYERS_PER_FLUSH == 1 and isinstance(out, mx.array):
            mx.async_eval(out)  # the device starts while Python builds the rest of the graph
        return out

    def _pick(self, hidden: Any) -> Any:
        if self._picks is None:
            return hidden
        if not len(self._picks):
            raise _NoLogitsWanted
        picks = mx.array(self._picks) if isinstance(hidden, mx.array) else self._picks
        return hidden.reshape(-1, 1, hidden.shape[-1])[picks]


def _trunk(model: nn.Module) -> nn.Module:
    """The module that holds the layers: what it returns goes to the output head."""
    first = model.layers[0]
    for module in model.modules():
        lists = [value for value in module.values() if isinstance(value, list)]
        if callable(module) and any(item is first for items in lists for item in items):
            return module
    return model


def _after(module: Any, change: Callable[[Any], Any]) -> None:
    """Pass the module's results through `change`, leaving its attributes where they are."""
    kind = type(module)

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        return self._change(kind.__call__(self, *args, **kwargs))

    # On the instance, not in the class, so that dropping the model frees it.
    object.__setattr__(module, "_change", change)
    object.__setattr__(module, "__class__", type(kind.__name__, (kind,), {"__call__": call}))
