"""Builds each of mlx-lm's architectures tiny, and holds the engine against it.

python -m benchmarks.families [FAMILY ...]

It runs the pure-MLX path, unless PIPELINE_CPU_KERNELS=1 or PIPELINE_METAL_KERNELS=1.
"""

import os
import sys
from collections import defaultdict
from pathlib import Path

import pipeline.engine  # noqa: F401
from benchmarks import harness
from pipeline.records import Model
from tests.engine import oracle, tiny

import mlx.core as mx  # isort: skip  (after the engine, which loads the BLAS)
import mlx_lm.models  # isort: skip


def verdict(family: str) -> str:
    try:
        # phi3small writes to fixed token ids, far outside a tiny vocabulary.
        if family == "phi3small" or tiny.parameters(family) > 20_000_000:
            return "not built"
        folder = tiny.checkpoint(harness.scratch(), family)
        model = Model(str(folder))
        requests = oracle.hard_requests(model)
        oracle.greedy_text(requests[0])
    except (Exception, SystemExit) as error:
        print(f"{family}: {error!r:.200}", file=sys.stderr)
        return "not built"
    layouts = []
    for attention in "shared", "fused":
        try:
            engine = oracle.start(model, attention=attention)
            layout = engine.step_loops[model].layout
            if layout.name not in layouts:
                oracle.check_exact(requests, oracle.drain(engine, requests))
                layouts.append(layout.name)
        except Exception as error:
            print(f"{family}: {error!r:.200}", file=sys.stderr)
            return "FAILED"
        if layout.name != "shared":
            break
    form = getattr(layout, "form", "packed")
    return " and ".join(layouts) + ("" if form == "packed" else f", {form}")


if __name__ == "__main__":
    for variable, value in harness.PURE_MLX.items():
        os.environ.setdefault(variable, value)
    os.environ.setdefault("MLX_ENABLE_TF32", "0")  # an M5 would round float32 products
    mx.disable_compile()
    files = sorted(Path(mlx_lm.models.__path__[0]).glob("*.py"))
    table = defaultdict(list)
    for name in sys.argv[1:] or [file.stem for file in files if "class Model(" in file.read_text()]:
        table[verdict(name)].append(name)
    for result, names in sorted(table.items()):
        print(f"| {result} | {len(names)} | {', '.join(names)} |")
