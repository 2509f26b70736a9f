"""Memory: the peak against `run.memory`, flatness over many steps, and what `kv_bits` costs.

python -m benchmarks.memory budget --budget 2GB
python -m benchmarks.memory steady [FAMILY ...]
python -m benchmarks.memory quantized
"""

import argparse
import gc
import io
import json
import os
from dataclasses import replace
from random import Random
from statistics import median

import psutil

from benchmarks import harness, workloads
from pipeline.engine.engine import Engine
from pipeline.records import EngineSettings, Model
from tests.engine import oracle, tiny

import mlx.core as mx  # isort: skip  (after the engine, which loads the BLAS)


def budget(options: argparse.Namespace) -> None:
    """Prompts from about 50 to about 7,000 tokens, more than fit at once."""
    rng, options.workloads = Random(0), workloads.generate(harness.scratch())
    with (options.workloads / "chat.jsonl").open("w") as file:
        for sentences in (1, 310, 4, 120, 20, 1, 60, 150, 8, 2, 40, 90):
            print(json.dumps({"prompt": workloads.passage(rng, sentences)}), file=file)
    settings = f"run.memory={options.budget}", "sampling.max_tokens=16"
    summary, _ = harness.run_job(options, "chat", *settings)
    peak = summary["peak_memory_bytes"] / 1024**3
    harness.report(budget=options.budget, peak_gb=peak, **summary["rows"], **summary["tokens"])


def steady(options: argparse.Namespace) -> None:
    """Tiny models on the pure-MLX path, with rows joining and leaving all the while."""
    os.environ |= harness.PURE_MLX
    mx.disable_compile()
    for family in options.families or tiny.FAMILIES:
        model = Model(str(tiny.checkpoint(harness.scratch(), family, num_hidden_layers=2)))
        attention = "shared" if family in tiny.SHARED else "fused"
        engine, marks, rows = oracle.start(model, batch_size=2, attention=attention), {}, 0
        for mark in 2000, 20_000:
            while engine.usage.steps < mark:
                if engine.pending < 2:
                    rows += 1
                    engine.submit(
                        [oracle.ask(model, rows, f"{rows:05}", max_tokens=200, logprobs=None)]
                    )
                engine.step()
            gc.collect()
            mx.synchronize()
            layout, graph = engine.step_loops[model].layout, io.StringIO()
            arrays = [x for x in gc.get_referents(*gc.get_objects()) if type(x) is mx.array]
            mx.export_to_dot(graph, *arrays)
            marks[mark] = {
                "mlx_kb": mx.get_active_memory() // 1000,
                "process_mb": psutil.Process().memory_info().rss // 10**6,
                "arrays": len(arrays),
                "graph_edges": graph.getvalue().count("->"),
            }
            del arrays
        harness.report(family=family, layout=layout.name, rows=rows, after_steps=marks)


def quantized(options: argparse.Namespace) -> None:
    batch = harness.requests(options, "chat", max_tokens=32)[: options.rows or 16]
    exact: list[str] = []
    for bits in None, 8, 4:
        model = replace(batch[0].model, kv_bits=bits)
        engine = Engine(
            EngineSettings((model,), batch_size=16, prefill_step=256, attention="fused")
        )
        _, texts = harness.drain(engine, [replace(request, model=model) for request in batch])
        exact = exact or texts
        same = [len(os.path.commonprefix(pair)) for pair in zip(exact, texts, strict=True)]  # noqa: RUF071
        harness.report(
            kv_bits=bits,
            agree=harness.agreeing(exact, texts),
            characters_before_a_difference=median(same),
            samples=texts[:3],
        )


if __name__ == "__main__":
    parser = harness.parser(__doc__)
    parser.add_argument("part", choices=["budget", "steady", "quantized"])
    parser.add_argument("families", nargs="*")
    parser.add_argument("--budget", default="2GB")
    arguments = parser.parse_args()
    globals()[arguments.part](arguments)
