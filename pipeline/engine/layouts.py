"""Finds the layouts that work for a model, by trying each of their forms against the model."""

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
from pipeline.engine.model.specs import LayerSpec, changed, with_options
from pipeline.feedback.errors import JobError
from pipeline.records import Model

Builder = Callable[[Decoder, int], Layout]  # from a network and a budget
_Form = Callable[[Forward, list[LayerSpec], int], Layout]

_PROBE_BUDGET = 1 << 32
_log = logging.getLogger(__name__)


def working_layouts(
    network: Network, backend: Backend, model: Model, first: str = "shared"
) -> Iterator[tuple[str, Builder]]:
    """Each layout that gives the model's own logits, in its fastest form. Tried as asked for."""
    forms, batches = _forms(backend, bool(model.kv_bits)), False
    # Eight bits try the code for quantized KV, and change little.
    tried = replace(model, kv_bits=model.kv_bits and 8, quantized_kv_start=0, max_kv_size=None)
    probe = Probe(network, backend.rounds)
    for name in sorted(forms, key=lambda name: name != first):
        for form in forms[name]:
            try:
                _build(form, model, network, 0)
                probe.check(_build(form, tried, network, _PROBE_BUDGET), bool(model.kv_bits))
            except Exception as error:  # a model may fail in any way on caches it did not expect
                _log.debug("%s does not suit %s: %r", name, model.name, error)
                continue
            batches = True
            yield name, partial(_build, form, model)
            break
    if not batches:
        if model.max_kv_size:
            raise JobError(f"{model.name} has its own kind of cache, so max_kv_size cannot apply.")
        yield "single", lambda _, budget: SingleLayout(network, budget)


def _forms(backend: Backend, quantized: bool) -> dict[str, list[_Form]]:
    def shared(network: Forward, specs: list[LayerSpec], budget: int, **form: bool) -> Layout:
        stored = [changed(spec, backend.paged) for spec in specs]
        return SharedLayout(network, stored, budget, backend.pages, **form)

    fused = partial(FusedLayout, fuses=backend.fuses, attention=backend.attention())
    hosts = (True, False) if backend.takes_numpy else (False,)
    # A model that takes keys and values as arrays makes quantized ones be unpacked.
    arrays = (False, True) if quantized else (True,)
    return {
        "shared": [partial(shared, narrows=n, on_host=h) for h in hosts for n in (True, False)],
        "fused": [
            *(partial(fused, form="packed", narrows=n) for n in (True, False)),
            *(partial(fused, form="padded", arrays=a) for a in arrays),
            *(partial(fused, form="unpadded", arrays=a) for a in arrays),
        ],
    }


def _build(form: _Form, model: Model, network: Decoder, budget: int) -> Layout:
    return form(network, [with_options(spec, model) for spec in network.specs], budget)
