"""Counts a Mac's work, ours beside mlx-lm's batch generator's, for tiny models of four families.

Nothing is timed. `mac.py` says how a CPU comes to build a Mac's graphs.
"""

import math
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from typing import Any
from unittest.mock import patch

from pipeline.engine.devices.metal import kernels as metal
from pipeline.engine.devices.metal import products as prefix_products
from pipeline.engine.devices.metal.device import MetalDevice
from pipeline.engine.engine import Engine
from pipeline.engine.kv.buffer import buffers, token_bytes
from pipeline.engine.kv.page_plan import PagePlan, Span
from pipeline.engine.kv.page_table import PAGE, PagePool, PageTable
from pipeline.engine.model.specs import AttentionSpec
from pipeline.records import Constraint, Model
from pipeline.text.tokenizer import tokenizer_of
from tests.engine import mac, oracle, tiny
from tests.helpers import scratch

import mlx.core as mx  # isort: skip  (after the engine, which loads the BLAS)
import mlx.nn as nn  # isort: skip
from mlx_lm import load  # isort: skip
from mlx_lm.generate import BatchGenerator  # isort: skip

PRECISIONS = ["bfloat16", "4bit"]
ROWS = 8
PENALTIES = {"repetition_penalty": 1.1, "presence_penalty": 0.3, "frequency_penalty": 0.5}
# Sampling options, and then settings. The stand-ins' logits are flat, so hot rows never repeat.
STEPS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "greedy": ({}, {}),
    "top_p": ({"temperature": 1, "top_p": 0.9, "logprobs": 3}, {}),
    "top_k": ({"temperature": 1, "top_k": 20, "top_p": 0.8, "min_p": 0.1}, {}),
    "penalties, auto": ({"temperature": 1, **PENALTIES}, {"speculate": "auto"}),
    "grammar": ({"constraint": Constraint("regex", "[a-z]{200}")}, {}),
    "forced text": ({"constraint": Constraint("regex", "([a-z]fixed){40}")}, {"speculate": "auto"}),
    "lookup": ({}, {"speculate": "ngram"}),
    "draft model": (PENALTIES, {"speculate": "draft", "draft": "itself"}),
    "dflash": (PENALTIES, {"speculate": "draft", "draft": "dflash"}),
}
# Query heads, KV heads and head size of a full-size model's widest attention.
HEADS = {"llama": (32, 8, 128), "qwen3_5": (16, 4, 256), "gemma4_text": (8, 1, 512)}
HEADS["gpt_oss"] = (64, 8, 64)


@cache
def model_of(family: str, precision: str, depth: int = 1, **changes: Any) -> Model:
    config = tiny.real_heads(family, depth) | changes
    folder = tiny.checkpoint(scratch(), family, precision, **config)
    return Model(str(folder), dtype="bfloat16")


def _ours(
    model: Model, sampling: dict[str, Any], **settings: Any
) -> tuple[Engine, Callable[[], Any]]:
    """An engine whose rows share a prefix and are all decoding, and its step."""
    settings = {"batch_size": ROWS, "prefill_step": 512, "speculate": "off", **settings}
    engine = oracle.start(model, attention="shared", **settings)
    assert engine.step_loops[model].layout.name == "shared"
    stops = tuple((token, -100.0) for token in tokenizer_of(model).stop_tokens if sampling)
    options = {"max_tokens": 400, "logprobs": None, "logit_bias": stops, **sampling}
    system = oracle.text(70)
    engine.submit(
        [oracle.ask(model, i, oracle.text(9 + i, i), system, i, **options) for i in range(ROWS)]
    )
    return engine, _warmed(engine.step)


def _theirs(model: Model) -> Callable[[], Any]:
    generator = BatchGenerator(load(model.name)[0])
    generator.insert([[1] * (100 + i) for i in range(ROWS)])
    return _warmed(generator.next)


def _warmed(step: Callable[[], Any]) -> Callable[[], Any]:
    for _ in range(5):
        step()
    return step


def _steady(family: str, precision: str, depth: int, figure: str) -> list[int]:
    """A figure of one decoding step: ours, and then mlx-lm's."""
    model, found = model_of(family, precision, depth), []
    with mac.as_on_a_mac() as device:
        for start in (lambda: _ours(model, {})[1]), (lambda: _theirs(model)):
            step = start()
            device.reset()
            step()
            found.append(getattr(device, figure))
    return found


def kernels(family: str, precision: str) -> dict[str, float]:
    """The difference between two depths leaves out what a step pays once."""
    shallow, deep = (_steady(family, precision, depth, "kernels") for depth in (1, 2))
    layers = tiny.real_heads(family, 1)["num_hidden_layers"]
    ours, theirs = ((b - a) / layers for a, b in zip(shallow, deep, strict=True))
    once = shallow[0] - layers * ours, shallow[1] - layers * theirs
    return {"a_layer": ours, "mlx_lm": theirs, "once": once[0], "mlx_lm_once": once[1]}


def copies(family: str, precision: str) -> dict[str, float]:
    ours, theirs = _steady(family, precision, 1, "state_copies")
    return {"state_copies": ours, "mlx_lm": theirs}


def waits(family: str, precision: str) -> dict[str, object]:
    theirs = _steady(family, precision, 1, "waits")[1]
    return {"mlx_lm": theirs} | {kind: waits_in(family, precision, kind) for kind in STEPS}


def waits_in(family: str, precision: str, kind: str) -> list[int | None]:
    """The most in a step without drafts, and in one with. None if there was no such step."""
    model, (sampling, settings) = model_of(family, precision), STEPS[kind]
    layers = tiny.real_heads(family, 1)["num_hidden_layers"]
    drafts = {
        "itself": model,
        "dflash": tiny.dflash_draft(scratch(), num_target_layers=layers)[0],
    }
    found: dict[bool, list[int]] = {False: [], True: []}
    with mac.as_on_a_mac() as device:
        engine, step = _ours(
            model, sampling, **settings | {"draft": drafts.get(settings.get("draft"))}
        )
        for _ in range(10):
            drafted, steps = engine.usage.drafted, engine.usage.steps
            device.reset()
            step()
            if engine.usage.steps > steps:
                found[engine.usage.drafted > drafted].append(device.waits)
    return [max(counts, default=None) for counts in found.values()]


def temporaries(family: str, precision: str, context: int = 32_000) -> dict[str, float]:
    """MiB at the peak of one layer's attention. The weights' precision makes no difference."""
    heads, kv_heads, size = HEADS[family]
    spec, result = AttentionSpec(heads, kv_heads, size, size, mx.bfloat16), {}
    sinks = mx.zeros(heads, spec.dtype) if family == "gpt_oss" else None
    with mac.as_on_a_mac():
        pages, pool, prefix = (
            MetalDevice(0, print, False).make_pages(spec, 0),
            PagePool(None),
            PageTable([], [0]),
        )
        pool.resize(prefix.missing(context) + 64)
        pages.resize(pool.size)
        pool.extend(prefix, start := context - 2048)
        for name, feeds in {
            "512": [512],
            "2048": [2048],
            "8x64": [64] * 8,
            "16x32": [32] * 16,
        }.items():
            spans = [Span(pool.fork(prefix, start), start, start + count) for count in feeds]
            for span in spans:
                pool.extend(span.table, span.end)
            plan, queries = PagePlan(spans, None), mx.zeros((sum(feeds), heads, size), spec.dtype)
            result[name] = mac.peak_bytes(lambda q, p=plan: pages.attend(p, q, 1.0, sinks), queries)
            for span in spans:
                pool.release(span.table.pages)
        kv = mx.zeros((1, kv_heads, context, size), spec.dtype)
        options = {"scale": 1.0, "mask": "causal", "sinks": sinks}
        result["mlx_lm_512"] = mac.peak_bytes(
            lambda q, kv: mx.fast.scaled_dot_product_attention(q, kv, kv, **options),
            mx.zeros((1, heads, 512, size), spec.dtype),
            kv,
        )
    return {name: peak / 2**20 for name, peak in result.items()}


def reads(family: str, precision: str) -> dict[str, float]:
    """Bytes of KV that a step reads, over those of each page once: 64 rows share 2,000 tokens, and
    own 200. A read of a copy counts too. `scores` is what the products move beside that."""
    heads, kv_heads, size = HEADS[family]
    spec, pool, prefix = (
        AttentionSpec(heads, kv_heads, size, size, mx.bfloat16),
        PagePool(None),
        PageTable([], [0]),
    )
    pool.resize(300)
    pool.extend(prefix, 2000)
    spans = [Span(pool.fork(prefix, 2000), 2199, 2200) for _ in range(64)]
    for span in spans:
        pool.extend(span.table, span.end)
    plan, once = PagePlan(spans, None), (2000 + 64 * 200) * token_bytes(spec)
    queries, result = mx.zeros((64, heads, size), spec.dtype), {}
    with mac.as_on_a_mac():
        for name in "kernel", "products":
            work = metal.Attention(spec, name == "products", plan, heads, spec.dtype, 1.0, False)
            cells = sum(work.reads[first:end, 1].sum() for first, end, *_ in work.tasks)
            result[name] = int(cells) * token_bytes(spec)
    keys, values = buffers(spec)
    for buffer in keys, values:
        buffer.resize(pool.size, PAGE)

    def multiply(queries: mx.array, *pools: mx.array) -> mx.array:
        keys.parts, values.parts = ([part] for part in pools)
        ((_, parts),) = work.shared
        return prefix_products.attend(queries, keys, values, list(map(keys.index, parts)), 1.0)

    kv, others = mac.bytes_moved(multiply, queries, keys.parts + values.parts)
    result["products"] += kv
    return {name: count / once for name, count in (result | {"scores": others}).items()}


def products(family: str, precision: str) -> dict[str, list[int]]:
    """A prompt's products with weights: those over all its tokens, and all. Gemma is E2B."""
    e2b = {"num_hidden_layers": 35, "num_kv_shared_layers": 20} if family == "gemma4_text" else {}
    model, result = model_of(family, precision, **e2b), {}

    def marked(call: Any) -> Any:
        """By operations that no model uses, since a product that is built may never be run."""
        return lambda layer, x: (mx.tan if math.prod(x.shape[:-1]) > 2 else mx.sinh)(call(layer, x))

    with mac.as_on_a_mac() as device, ExitStack() as stack:
        for kind in nn.Linear, nn.QuantizedLinear:
            stack.enter_context(patch.object(kind, "__call__", marked(kind.__call__)))

        def count(name: str, step: Callable[[], Any], times: int) -> None:
            device.reset()
            for _ in range(times):
                step()
            result[name] = [device.nodes["Tan"], device.nodes["Tan"] + device.nodes["Sinh"]]

        engine = oracle.start(model, attention="shared", prefill_step=512, speculate="off")
        for name in "alone", "beside a decoding row":
            engine.submit([oracle.ask(model, name, name + oracle.text(80))])
            count(name, engine.step, 1)
        generator = BatchGenerator(load(model.name)[0])
        generator.insert([[1] * 100])
        count("mlx_lm", generator.next, 2)
    return result
