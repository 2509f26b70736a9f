"""Finds the layouts that work for a model, by trying each of their variants against the model."""

import sys
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from pipeline.engine.devices.base import Device, PassWrapper
from pipeline.engine.kv.fused import FusedLayout
from pipeline.engine.kv.layout import Layout
from pipeline.engine.kv.micro_batches import Form
from pipeline.engine.kv.shared import SharedLayout
from pipeline.engine.kv.single import SingleLayout
from pipeline.engine.layout_check import (
    LayoutCheck,
    MakePages,
    OptionRefused,
    WrongAttention,
    WrongLogits,
)
from pipeline.engine.model.network import Decoder, Forward, Network
from pipeline.engine.model.specs import LayerSpec, map_attention_specs, with_options
from pipeline.feedback.errors import JobError, Tell
from pipeline.records import Model
from pipeline.system.gpu_errors import raise_if_passing

Builder = Callable[[Decoder, int], Layout]  # from a network and a budget
_Variant = Callable[[Forward, list[LayerSpec], int, MakePages], Layout]

_VERDICTS = WrongLogits, WrongAttention, OptionRefused, NotImplementedError
_LIBRARIES = {"mlx", "numpy", "numba", *sys.stdlib_module_names}  # which fail for their callers


class _Failure(NamedTuple):
    """An exception in words. Its traceback would keep a whole layout's memory alive."""

    kind: type[Exception]
    cause: str
    is_bug: bool


def working_layouts(
    network: Network, device: Device, model: Model, budget: int, warn: Tell, asked: str = "auto"
) -> Iterator[tuple[str, Builder]]:
    """Each layout that gives the model's own logits, in its fastest variant.

    Lazy, since a check costs several passes. The layout that is `asked` for is tried first.
    """
    check = LayoutCheck(network, device, model, budget)
    variants = _variants(device, model)
    causes: list[str] = []  # why layouts were passed over
    found = False
    for name in sorted(variants, key=lambda name: name != asked):
        variant, failures = _first_working(name, variants[name], check)
        bugs = [failure for failure in failures if failure.is_bug]
        if bugs and (variant or found):  # which no other line would mention
            warn(f"{model.name} may run slower than it could. In {name}, {bugs[0].cause}.")
        if variant:
            if causes and not found:
                warn(" ".join([f"{model.name} runs in the {name} layout.", *causes]))
            found = True
            yield name, partial(_build, variant, model, device.make_pages)
            continue
        failure = bugs[0] if bugs else failures[-1]
        # A job whose options leave one layout, and which asks for no other, has what it wants.
        if name == asked or failure.kind is not OptionRefused:
            causes.append(f"In {name}, {failure.cause}.")
    if found:
        return
    if model.max_kv_size:
        raise JobError(" ".join([f"max_kv_size cannot apply to {model.name}.", *causes]))
    warn(" ".join([f"{model.name} cannot be batched, so it runs a row at a time.", *causes]))
    yield "single", lambda _, budget: SingleLayout(network, budget)


def _first_working(
    name: str, variants: list[_Variant], check: LayoutCheck
) -> tuple[_Variant | None, list[_Failure]]:
    """With the failures of the variants before it."""
    failures = []
    for index, variant in enumerate(variants):
        try:
            check.verify(f"{name} {index}", partial(_build, variant))
        except Exception as error:  # a model may fail in any way on caches it did not expect
            raise_if_passing(error)
            failures.append(_describe(error))
            if isinstance(error, WrongAttention):
                break  # the next variant has the same kernels, and could only pass by luck
        else:
            return variant, failures
    return None, failures


def _describe(error: Exception) -> _Failure:
    text = " ".join(str(error).split())[:200].rstrip(".")
    module, line = _origin(error)
    is_ours = module.startswith("pipeline.")
    if is_ours and isinstance(error, _VERDICTS):
        return _Failure(type(error), text, is_bug=False)
    cause = f"{module}:{line} raised {type(error).__name__}: {text}"
    if is_ours:
        return _Failure(type(error), f"{cause}, which is a bug in pipeline", is_bug=True)
    return _Failure(type(error), cause, is_bug=False)


def _origin(error: Exception) -> tuple[str, int]:
    """The last module and line of ours or of the model's that the exception passed."""
    frames = traceback.walk_tb(error.__traceback__)
    places = [(frame.f_globals.get("__name__", ""), line) for frame, line in frames]
    return next(x for x in reversed(places) if x[0].partition(".")[0] not in _LIBRARIES)


def _variants(device: Device, model: Model) -> dict[str, list[_Variant]]:
    """The last of each asks least of a model."""

    def shared(
        network: Forward,
        specs: list[LayerSpec],
        budget: int,
        pages: MakePages,
        wrapper: PassWrapper,
        narrows: bool,
    ) -> Layout:
        stored = [map_attention_specs(spec, device.page_spec) for spec in specs]
        return SharedLayout(wrapper(network), stored, budget, pages, narrows)

    def fused(
        network: Forward,
        specs: list[LayerSpec],
        budget: int,
        _: MakePages,
        form: Form,
        **options: bool,
    ) -> Layout:
        flash = device.has_flash_attention
        attention = device.attention()
        return FusedLayout(network, specs, budget, flash, attention, form, **options)

    # A model that takes keys and values as arrays makes quantized ones be unpacked.
    arrays = (False, True) if model.kv_bits else (True,)
    return {
        "shared": [
            partial(shared, wrapper=wrapper, narrows=narrows)
            for wrapper in device.pass_wrappers()
            for narrows in (True, False)
        ],
        "fused": [
            *(partial(fused, form="packed", narrows=n) for n in (True, False)),
            *(partial(fused, form="padded", arrays=a) for a in arrays),
            *(partial(fused, form="unpadded", arrays=a) for a in arrays),
        ],
    }


def _build(
    variant: _Variant, model: Model, pages: MakePages, network: Decoder, budget: int
) -> Layout:
    return variant(network, [with_options(spec, model) for spec in network.specs], budget, pages)
