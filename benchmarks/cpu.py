"""The CPU kernels: what rounding costs, what weights take, and other families beside mlx-lm.

    python -m benchmarks.cpu rounding QUANTIZED [QUANTIZED ...]    made from --model
    python -m benchmarks.cpu weights MODEL
    python -m benchmarks.cpu families [WORKLOAD ...]
    python -m benchmarks.cpu layouts [WORKLOAD ...]

`throughput` has the comparisons with llama.cpp, with the limit, and beside a busy process.
"""

import argparse
import ctypes
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy.special import log_softmax

from benchmarks import harness
from pipeline.engine import hardware
from pipeline.engine.baseline import MlxLm
from pipeline.engine.engine import Engine
from pipeline.engine.kv.layout import Feed
from pipeline.engine.layout_choice import working_layouts
from pipeline.engine.model import weights
from pipeline.records import EngineSettings, Model
from pipeline.system import hub
from pipeline.text.tokenizer import tokenizer_of

if sys.platform != "linux":
    raise SystemExit("The CPU kernels run only on Linux.")

from pipeline.engine.devices.cpu.device import CpuDevice

_ROOM = 4 << 30
_SIZES = {"hidden_size": 1024, "intermediate_size": 512, "moe_intermediate_size": 512}
_SIZES |= {"shared_expert_intermediate_size": 512, "num_experts": 16, "num_local_experts": 16}
_SIZES |= {"num_experts_per_tok": 4, "top_k_experts": 4, "enable_moe_block": True}


def _logprobs(model: Model, texts: list[list[int]]) -> list[np.ndarray]:
    """At every position, through the layout that a job would use."""
    device, found = CpuDevice(_ROOM), []
    network = device.load(weights.open_lazily(model), model)
    layout = next(working_layouts(network, device, model, _ROOM, print))[1](network, _ROOM)
    for tokens in texts:
        kv = layout.open(None, 0, len(tokens))
        found.append(log_softmax(np.array(layout.forward([Feed(kv, 0, tokens, len(tokens))])), 1))
        layout.close(kv)
    return found


def _apart(reference: list[np.ndarray], other: list[np.ndarray]) -> dict[str, str]:
    pairs = list(zip(reference, other, strict=True))
    same = np.concatenate([p.argmax(1) == q.argmax(1) for p, q in pairs])
    divergence = np.concatenate([(np.exp(p) * (p - q)).sum(1, dtype=float) for p, q in pairs])
    return {"tokens": str(len(same)), "top": f"{same.mean():.2%}", "kl": f"{divergence.mean():.1e}"}


def rounding(options: argparse.Namespace) -> None:
    """On the prompts of `chat` and `extract`. Unpacked is the same model with `dtype: float32`."""
    options.rows = options.rows or 12
    batch = [r for name in ("chat", "extract") for r in harness.requests(options, name)]
    texts = [list(x) for x in tokenizer_of(batch[0].model).prompts(batch)]
    original = _logprobs(replace(batch[0].model, dtype="float32"), texts)
    harness.report(
        model=options.model, of="KV", **_apart(original, _logprobs(batch[0].model, texts))
    )
    for name in options.names:
        model = hub.pin(Model(name))
        unpacked = _logprobs(replace(model, dtype="float32"), texts)
        harness.report(model=name, of="weights", **_apart(original, unpacked))
        harness.report(
            model=name, of="KV and activations", **_apart(unpacked, _logprobs(model, texts))
        )


def weight_memory(options: argparse.Namespace) -> None:
    """The growth of this process, once it has the kernels."""
    (name,) = options.names
    model, device = hub.pin(Model(name)), CpuDevice(_ROOM)
    device.prepare(weights.open_lazily(model).layers[0], model)
    ctypes.CDLL(None).malloc_trim(0)
    module, before = weights.open_lazily(model), hardware.memory_used()
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    device.prepare(module, model)
    files = sum(file.stat().st_size for file in hub.folder(model).glob("*.safetensors"))
    held, peak = ((x - before) / files for x in (hardware.memory_used(), hardware.peak_memory()))
    harness.report(model=name, files_mb=files >> 20, held=held, peak=peak)


def families(options: argparse.Namespace) -> None:
    """Random bfloat16 models with real head sizes and patterns of layers, and with experts."""
    for family in "qwen3_5", "gemma4_text", "gpt_oss":
        model = Model(harness.family_model(family, options.model, **_SIZES))
        settings = EngineSettings((model,), memory=0.4)
        for name in options.names or ["chat"]:
            batch = [replace(request, model=model) for request in harness.requests(options, name)]
            ours = Engine(replace(settings, speculate="off"))  # a random model repeats itself
            theirs = MlxLm(replace(settings, batch_size=64), batched=True)
            seconds, texts = harness.in_turns([ours, theirs], batch)
            ratio, agree = seconds[1] / seconds[0], harness.agreeing(*texts)
            harness.report(
                model=family, workload=name, seconds=seconds[0], ratio=ratio, agree=agree
            )


def layouts(options: argparse.Namespace) -> None:
    for name in options.names or ["chat", "docqa"]:
        batch = harness.requests(options, name)
        settings = EngineSettings((batch[0].model,), memory=0.4)
        engines = [Engine(replace(settings, attention=layout)) for layout in ("shared", "fused")]
        (shared, fused), texts = harness.in_turns(engines, batch)
        agree = harness.agreeing(*texts)
        harness.report(workload=name, shared=shared, fused=fused, ratio=fused / shared, agree=agree)


if __name__ == "__main__":
    parts = {
        "rounding": rounding,
        "weights": weight_memory,
        "families": families,
        "layouts": layouts,
    }
    parser = harness.parser(__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("names", nargs="*")
    arguments = parser.parse_args()
    parts[arguments.part](arguments)
