"""Counts a Mac's work, ours beside mlx-lm's batch generator's, for tiny models of four families.

    python -m benchmarks.counts [kernels] [waits] [temporaries] [products] [copies] [reads] [tiles]

Nothing is timed. `tests/engine/mac.py` says how a CPU comes to build a Mac's graphs.
"""

import argparse
from dataclasses import replace
from itertools import product
from typing import Any
from unittest.mock import patch

from benchmarks import harness
from pipeline.engine import tuning
from pipeline.engine.baseline import MlxLm
from pipeline.engine.engine import Engine
from pipeline.engine.schedule.costs import TILE, StepCosts
from pipeline.records import EngineSettings, Model, Request
from pipeline.text.tokenizer import tokenizer_of
from tests.engine import counts, tiny
from tests.engine.fake_model import STEPPED


def tiles(requests: list[Request], batch_size: int, peer: bool) -> dict[str, float]:
    """Tiles over the least possible. Values are real here, and the clock follows `STEPPED`."""
    model, sizes, costs = requests[0].model, list[int](), StepCosts(STEPPED)
    settings = EngineSettings((model,), batch_size=batch_size, prefill_step=512, attention="shared")

    def ratio(engine: Any) -> float:
        sizes.clear()
        harness.drain(engine, requests)
        prompts = tokenizer_of(model).prompts(requests)
        least = len(harness.distinct_positions(prompts)) + engine.usage.completion - len(requests)
        return sum(-(-size // TILE) for size in sizes) / -(-least // TILE)

    clock = lambda: sum(float(costs.seconds(size)) for size in sizes)  # noqa: E731
    with (
        patch.object(tuning, "decode_curve", lambda *_: STEPPED),
        patch("pipeline.engine.assembly.measure_once", lambda _, measure: measure()),
        patch("pipeline.engine.step_loop.perf_counter", clock),
    ):
        ours = Engine(settings)
        loop = ours.step_loops[model]
        launch, loop.device.is_async = loop.launch, True
        loop.launch = lambda plan, x: sizes.append(sum(e.size for e in plan)) or launch(plan, x)
        result = {"tiles": ratio(ours)}
    if peer:
        kind = type((engine := MlxLm(settings, batched=True))._network(model))
        call = kind.__call__
        with patch.object(
            kind, "__call__", lambda s, x, **o: sizes.append(x.size) or call(s, x, **o)
        ):
            result["mlx_lm"] = ratio(engine)
    return result


def main(options: argparse.Namespace) -> None:
    for part in options.parts:
        if part != "tiles":
            for family, precision in product(tiny.REAL_HEADS, counts.PRECISIONS):
                figures = getattr(counts, part)(family, precision)
                harness.report(count=part, family=family, precision=precision, **figures)
            continue
        for family, name in product([None, *tiny.REAL_HEADS], ["chat", "extract"]):
            requests = harness.requests(options, name)
            if family:
                model = Model(harness.family_model(family, options.model))
                requests = [replace(request, model=model) for request in requests]
            figures = tiles(requests, options.batch_size, peer=bool(family) and options.mlx_lm)
            harness.report(count=part, family=family or options.model, workload=name, **figures)


if __name__ == "__main__":
    parser = harness.parser(__doc__)
    everything = ["kernels", "waits", "temporaries", "products", "copies", "reads", "tiles"]
    parser.add_argument("parts", nargs="*", default=everything)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--mlx-lm", action="store_true", help="count mlx-lm's tiles too (slow)")
    main(parser.parse_args())
