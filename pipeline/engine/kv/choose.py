"""Finds the layouts that work for a model, from its caches and by trying each against the model."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, get_args

from mlx_lm.models import cache as stock

from pipeline.engine.kv.buffer import Quantization
from pipeline.engine.kv.fused import Form, FusedLayout
from pipeline.engine.kv.layout import Layout
from pipeline.engine.kv.probe import Probe
from pipeline.engine.kv.shared import SharedLayout
from pipeline.engine.kv.single import SingleLayout
from pipeline.engine.kv.slots import AttentionSlots, LateQuantizedSlots, RecurrentSlots, Ring
from pipeline.engine.model.network import Network
from pipeline.errors import JobError
from pipeline.records import Model

Builder = Callable[[Any, Model, int], Layout]  # from a network, the KV options and a budget

_KEPT_BY_ROTATION = 4
_PROBE_BUDGET = 1 << 32
_log = logging.getLogger(__name__)


def working_layouts(
    network: Network, model: Model, first: str = "shared"
) -> Iterator[tuple[str, Builder]]:
    """Each layout that gives the model's own logits, in its fastest form. Tried as asked for."""
    forms: dict[str, list[Builder]] = {
        "shared": [partial(_shared, numpy_tokens=True), partial(_shared, numpy_tokens=False)],
        "fused": [partial(_fused, form=form) for form in get_args(Form)],
    }
    probe, batches = Probe(network), False
    for name in sorted(forms, key=lambda name: name != first):
        # `shared` has kernels of its own for quantized KV. Eight bits try them, and change little.
        bits = 8 if model.kv_bits and name == "shared" else None
        plain = replace(model, kv_bits=bits, max_kv_size=None)
        for build in forms[name]:
            try:
                build(network, model, 0)
                probe.check(build(network, plain, _PROBE_BUDGET), rounded=bool(bits))
                if name == "shared":
                    probe.check_scores()
            except Exception as error:  # a model may fail in any way on caches it did not expect
                _log.debug("%s does not suit %s: %r", name, model.name, error)
                continue
            batches = True
            yield name, build
            break
    if not batches:
        if model.max_kv_size:
            raise JobError(f"{model.name} has its own kind of cache, so max_kv_size cannot apply.")
        yield "single", lambda network, _, budget: SingleLayout(network, budget)


def quantization(cache: Any, model: Model) -> Quantization | None:
    """Only plain full attention is quantized, and only in whole groups."""
    if not model.kv_bits or model.max_kv_size or type(cache) is not stock.KVCache:
        return None
    if cache.keys is None or any(
        x.shape[-1] % model.kv_group_size for x in (cache.keys, cache.values)
    ):
        return None
    return Quantization(model.kv_group_size, model.kv_bits)


def _shared(network: Network, model: Model, budget: int, numpy_tokens: bool) -> Layout:
    how = [quantization(cache, model) for cache in network.example]
    if model.max_kv_size or any(type(cache) is not stock.KVCache for cache in network.example):
        raise NotImplementedError("not every layer has full attention")
    if any(how) and model.quantized_kv_start:
        raise NotImplementedError("a page is either quantized or not")
    if numpy_tokens and (any(how) or not network.cpu_kernels):
        raise NotImplementedError("only the CPU kernels take NumPy arrays")
    return SharedLayout(network, how, budget, numpy_tokens)


def _fused(network: Network, model: Model, budget: int, form: Form) -> Layout:
    def slots(cache: Any, how: Quantization | None = None) -> Any:
        match type(cache):
            case stock.CacheList:
                return tuple(slots(part) for part in cache.caches)
            case stock.ArraysCache if form != "packed":
                return RecurrentSlots(cache)
            case stock.RotatingKVCache:
                return AttentionSlots(cache, Ring(cache.max_size - cache.keep, cache.keep), None)
            case stock.KVCache if model.max_kv_size:
                ring = Ring(model.max_kv_size - _KEPT_BY_ROTATION, _KEPT_BY_ROTATION)
                return AttentionSlots(cache, ring, None)
            case stock.KVCache if how and model.quantized_kv_start:
                return LateQuantizedSlots(cache, how, model.quantized_kv_start)
            case stock.KVCache:
                return AttentionSlots(cache, Ring(), how)
        raise NotImplementedError(f"it has a {type(cache).__name__}")

    layers = [slots(cache, quantization(cache, model)) for cache in network.example]
    return FusedLayout(network, layers, budget, form)
