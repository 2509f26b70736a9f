"""Prefills one prompt into a file that both mlx-lm and `run.prefix_cache` continue from."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import CacheList

from pipeline.engine import device
from pipeline.engine.kv import choose, saved
from pipeline.engine.kv.buffer import Quantization, decode, to_cache
from pipeline.engine.kv.layout import Feed
from pipeline.engine.model import weights
from pipeline.engine.text.prompts import tokenizer_of
from pipeline.errors import JobError, RunError
from pipeline.records import Model, Request

_STEP = 256


def write(
    model: Model,
    text: str,
    path: Path,
    metadata: dict[str, str],
    progress: Callable[[int, int], None],
) -> int:
    """Returns the peak memory. Under a chat template the text begins the user's message."""
    request = Request("", model, [{"role": "user", "content": text}], trusted=((0, 0, len(text)),))
    (tokens,) = tokenizer_of(model).prompts([request], unfinished=True)
    if isinstance(tokens, str):
        raise JobError(f"The prompt cannot be cached: {tokens}.")
    budget = device.claim(None)
    network = weights.load(weights.open_lazily(model), model, budget)
    _, build = next(choose.working_layouts(network, model))
    layout = build(network, model, budget - device.used())
    if not (sequence := layout.open(None, 0, len(tokens))):
        raise RunError(f"The prompt's {len(tokens)} tokens do not fit in memory.")
    step = min(_STEP, layout.max_feed)
    for start in range(0, len(tokens), step):
        layout.forward([Feed(sequence, tokens[start : start + step], 0)])
        mx.synchronize()
        progress(sequence.length, len(tokens))
    if not (snapshot := layout.snapshot(sequence)):
        raise RunError(f"The prompt's {len(tokens)} tokens do not fit in memory.")
    caches, owner = layout.export(snapshot), saved.identity(model)
    if model.kv_bits and model.quantized_kv_start:
        pairs = zip(caches, network.example, strict=True)
        caches = [_whole(c) if choose.quantization(example, model) else c for c, example in pairs]
        owner = json.dumps({"for": "mlx-lm alone"})
    try:
        saved.write(path, caches, tokens, owner, **metadata)
    except (OSError, RuntimeError) as error:
        raise RunError(f"{path} could not be written: {error}") from error
    return device.peak()


def _whole(cache: CacheList) -> Any:
    """mlx-lm has no cache that is quantized from some position on, so it gets a plain one."""
    exact, late = cache.caches
    how = Quantization(late.group_size, late.bits)
    keys, values = (
        [mx.concatenate([head, decode(parts, how)[:, :, exact.offset :]], axis=2)]
        for head, parts in [(exact.keys, late.keys), (exact.values, late.values)]
    )
    return to_cache(keys, values, None)
