"""Finds the layouts that work for a model, by trying each of their variants against the model."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from pipeline.engine.backends.base import Backend
from pipeline.engine.kv.fused import FusedLayout
from pipeline.engine.kv.layout import Layout
from pipeline.engine.kv.probe import Probe
from pipeline.engine.kv.shared import SharedLayout
from pipeline.engine.kv.single import SingleLayout
from pipeline.engine.model.network import Decoder, Forward, Network
from pipeline.engine.model.specs import LayerSpec, map_attention_specs, with_options
from pipeline.feedback.errors import JobError
from pipeline.records import Model

Builder = Callable[[Decoder, int], Layout]  # from a network and a budget
_Variant = Callable[[Forward, list[LayerSpec], int], Layout]

_PROBE_BUDGET = 1 << 32
_log = logging.getLogger(__name__)


def working_layouts(
    network: Network, backend: Backend, model: Model, first: str = "shared"
) -> Iterator[tuple[str, Builder]]:
    """Each layout that gives the model's own logits, in its fastest variant.

    Lazy, since a probe costs several passes. `first` is tried first.
    """
    variants, found = _variants(backend, bool(model.kv_bits)), False
    # Eight bits run the code for quantized KV, and stay near the exact logits.
    tried = replace(model, kv_bits=model.kv_bits and 8, quantized_kv_start=0, max_kv_size=None)
    probe = Probe(network, backend.reduces_precision)
    for name in sorted(variants, key=lambda name: name != first):
        for variant in variants[name]:
            try:
                _build(variant, model, network, 0)  # may refuse options that the probe leaves out
                probe.check(_build(variant, tried, network, _PROBE_BUDGET), bool(model.kv_bits))
            except Exception as error:  # a model may fail in any way on caches it did not expect
                _log.debug("%s does not suit %s: %r", name, model.name, error)
                continue
            found = True
            yield name, partial(_build, variant, model)
            break
    if not found:
        if model.max_kv_size:
            raise JobError(f"{model.name} has its own kind of cache, so max_kv_size cannot apply.")
        yield "single", lambda _, budget: SingleLayout(network, budget)


def _variants(backend: Backend, quantized: bool) -> dict[str, list[_Variant]]:
    def shared(network: Forward, specs: list[LayerSpec], budget: int, **options: bool) -> Layout:
        stored = [map_attention_specs(spec, backend.page_spec) for spec in specs]
        return SharedLayout(network, stored, budget, backend.make_pages, **options)

    fused = partial(
        FusedLayout, has_flash_attention=backend.has_flash_attention, attention=backend.attention()
    )
    numpy_choices = (True, False) if backend.takes_numpy else (False,)
    # A model that takes keys and values as arrays makes quantized ones be unpacked.
    arrays = (False, True) if quantized else (True,)
    return {
        "shared": [
            partial(shared, narrows=n, numpy_inputs=h) for h in numpy_choices for n in (True, False)
        ],
        "fused": [
            *(partial(fused, form="packed", narrows=n) for n in (True, False)),
            *(partial(fused, form="padded", arrays=a) for a in arrays),
            *(partial(fused, form="unpadded", arrays=a) for a in arrays),
        ],
    }


def _build(variant: _Variant, model: Model, network: Decoder, budget: int) -> Layout:
    return variant(network, [with_options(spec, model) for spec in network.specs], budget)
