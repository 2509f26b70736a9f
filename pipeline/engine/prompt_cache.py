"""Prefills one prompt into a file that both mlx-lm and `run.prefix_cache` continue from."""

import json
from collections.abc import Callable
from pathlib import Path

import mlx.core as mx
from mlx_lm.models.cache import CacheList, KVCache

from pipeline.engine import hardware
from pipeline.engine.assembly import device_for
from pipeline.engine.kv import saved
from pipeline.engine.kv.buffer import Encoded
from pipeline.engine.kv.layout import Feed
from pipeline.engine.layout_choice import working_layouts
from pipeline.engine.model import weights
from pipeline.engine.model.specs import Quantization, is_quantized
from pipeline.feedback.errors import JobError, RunError, once_each, waiting
from pipeline.records import Model, Request
from pipeline.text.tokenizer import tokenizer_of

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
    if isinstance(tokens, ValueError):
        raise JobError(f"The prompt cannot be cached: {tokens}.")
    budget = hardware.claim_memory(None)
    module = weights.open_lazily(model)
    device = device_for(budget, once_each(waiting.warning))
    network = device.load(module, model)
    _, build = next(
        working_layouts(network, device, model, budget - hardware.memory_used(), waiting.warning)
    )
    layout = build(network, budget - hardware.memory_used())
    too_large = RunError(f"The prompt's {len(tokens)} tokens do not fit in memory.")
    kv = layout.open(None, 0, len(tokens))
    if not kv:
        raise too_large
    step = min(_STEP, layout.max_feed)
    for start in range(0, len(tokens), step):
        feed = Feed(kv, start, tokens[start : start + step])
        if not layout.reserve(kv, start, feed.end):
            raise too_large
        layout.forward([feed])
        mx.synchronize()
        progress(feed.end, len(tokens))
    snapshot = layout.snapshot(kv, len(tokens))
    if not snapshot:
        raise too_large
    caches = layout.export(snapshot, len(tokens))
    owner = saved.identity(model)
    if model.kv_bits and model.quantized_kv_start:
        pairs = zip(caches, network.specs, strict=True)
        caches = [_whole(cache) if is_quantized(spec, model) else cache for cache, spec in pairs]
        owner = json.dumps({"for": "mlx-lm alone"})
    try:
        saved.write(path, caches, tokens, owner, **metadata)
    except (OSError, RuntimeError) as error:
        raise RunError(f"{path} could not be written: {error}") from error
    return hardware.peak_memory()


def _whole(cache: CacheList) -> KVCache:
    """mlx-lm has no cache that is quantized from some position on, so it gets a plain one."""
    exact, late = cache.caches
    how = Quantization(late.group_size, late.bits)
    keys, values = (
        mx.concatenate([head, Encoded(parts, how).decode()[:, :, exact.offset :]], axis=2)
        for head, parts in [(exact.keys, late.keys), (exact.values, late.values)]
    )
    return KVCache.from_state((keys, values, keys.shape[2]))
