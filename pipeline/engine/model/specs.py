"""What each layer keeps between passes, read from the caches that the model makes for itself.

A layer that reads another's keys and values, as Gemma 4's last ones do, has no cache and no spec.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

import mlx.core as mx
from mlx_lm.models.cache import ArraysCache, CacheList, KVCache, RotatingKVCache, _BaseCache

from pipeline.records import Model

MlxLmCache: TypeAlias = _BaseCache

_KEPT_BY_ROTATION = 4


class Quantization(NamedTuple):
    group_size: int
    bits: int


@dataclass(frozen=True)
class AttentionSpec:
    query_heads: int
    kv_heads: int
    key_size: int
    value_size: int
    dtype: mx.Dtype
    window: int | None = None  # a token sees this many positions, its own included
    keep: int = 0  # the first positions, which it sees beside the window
    quantization: Quantization | None = None
    quantized_from: int = 0


@dataclass(frozen=True)
class RecurrentSpec:
    """Short convolutions' last inputs, and the state of a state-space or linear-attention layer."""

    zeros: tuple[mx.array | None, ...]  # the state of one row that has seen nothing

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in self.zeros if x is not None)


# A tuple is a layer that keeps several things. None is a cache that only its model understands.
LayerSpec: TypeAlias = "AttentionSpec | RecurrentSpec | tuple[LayerSpec, ...] | None"


def spec_of(cache: MlxLmCache, query_heads: int) -> LayerSpec:
    """For a cache that has been through a pass."""
    kind = type(cache)
    if kind is CacheList:
        return tuple(spec_of(part, query_heads) for part in cache.caches)
    if kind is ArraysCache:
        return RecurrentSpec(tuple(None if x is None else mx.zeros_like(x) for x in cache.cache))
    if kind not in (KVCache, RotatingKVCache) or cache.keys is None:
        return None
    keys = cache.keys
    values = cache.values
    heads = keys.shape[1]
    dtype = mx.result_type(keys, values)
    spec = AttentionSpec(max(query_heads, heads), heads, keys.shape[3], values.shape[3], dtype)
    if kind is RotatingKVCache:
        return replace(spec, window=cache.max_size - cache.keep, keep=cache.keep)
    return spec


def with_options(spec: LayerSpec, model: Model, quantize: bool = True) -> LayerSpec:
    """The job's KV options apply to full attention, and quantize only whole groups."""
    if isinstance(spec, tuple):
        return tuple(with_options(part, model, quantize=False) for part in spec)
    if not isinstance(spec, AttentionSpec) or spec.window:
        return spec
    if model.max_kv_size:
        return replace(spec, window=model.max_kv_size - _KEPT_BY_ROTATION, keep=_KEPT_BY_ROTATION)
    group = model.kv_group_size
    if quantize and model.kv_bits and not spec.key_size % group and not spec.value_size % group:
        how = Quantization(group, model.kv_bits)
        return replace(spec, quantization=how, quantized_from=model.quantized_kv_start)
    return spec


def map_attention_specs(
    spec: LayerSpec, change: Callable[[AttentionSpec], AttentionSpec]
) -> LayerSpec:
    if isinstance(spec, tuple):
        return tuple(map_attention_specs(part, change) for part in spec)
    return change(spec) if isinstance(spec, AttentionSpec) else spec


def is_quantized(spec: LayerSpec, model: Model) -> bool:
    spec = with_options(spec, model)
    return isinstance(spec, AttentionSpec) and spec.quantization is not None


def flat_specs(specs: Iterable[LayerSpec]) -> list[AttentionSpec | RecurrentSpec]:
    flat: list[AttentionSpec | RecurrentSpec] = []
    for spec in specs:
        if spec is None:
            raise NotImplementedError("it has its own kind of cache")
        flat += flat_specs(spec) if isinstance(spec, tuple) else [spec]
    return flat


def flat_caches(specs: Iterable[LayerSpec], caches: Iterable[MlxLmCache]) -> list[MlxLmCache]:
    """One for each of `flat_specs`."""
    flat = []
    for spec, cache in zip(specs, caches, strict=True):
        flat += flat_caches(spec, cache.caches) if isinstance(spec, tuple) else [cache]
    return flat


def nested_caches(specs: Iterable[LayerSpec], flat: Iterator[object]) -> list[MlxLmCache]:
    """The reverse of `flat_caches`: what the model takes."""
    return [
        CacheList(*nested_caches(spec, flat)) if isinstance(spec, tuple) else next(flat)
        for spec in specs
    ]
