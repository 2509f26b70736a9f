"""What a step costs beyond the model: sampling, grammar masks, and the host's own work.

python -m benchmarks.step_costs [sampling] [masks] [host] [profile]
"""

import argparse
import cProfile
import pstats
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from statistics import median
from typing import Any

import numpy as np

from benchmarks import harness
from pipeline.engine.decode.draws import Draws
from pipeline.engine.devices.base import Device
from pipeline.engine.devices.metal import kernels
from pipeline.engine.engine import Engine
from pipeline.engine.kv.layout import Feed
from pipeline.engine.kv.page_table import PAGE
from pipeline.engine.kv.shared import SharedLayout
from pipeline.engine.model import weights
from pipeline.engine.model.specs import AttentionSpec
from pipeline.records import EngineSettings, Request
from tests.engine import fake_model

import mlx.core as mx  # isort: skip  (after the engine, which loads the BLAS)

EVERYTHING = {
    **{"temperature": 0.8, "top_p": 0.9, "top_k": 50, "min_p": 0.02},
    **{"repetition_penalty": 1.1, "presence_penalty": 0.3, "frequency_penalty": 0.1},
}


def interleaved(cases: dict[str, Callable[[], Any]], rounds: int = 9) -> dict[str, float]:
    """Median milliseconds. Taking turns spreads a noisy machine's slow spells over all cases."""
    times: dict[str, list[float]] = {name: [] for name in cases}
    for _ in range(rounds):
        for name, case in cases.items():
            started = time.perf_counter()
            case()
            times[name].append(1000 * (time.perf_counter() - started))
    return {name: median(values) for name, values in times.items()}


def decoding(batch: list[Request], tokens: int) -> tuple[Any, list[Any]]:
    """A step loop whose rows are all some way into their answers."""
    model = batch[0].model
    settings = EngineSettings((model,), batch_size=len(batch), prefill_step=2048, speculate="off")
    step_loop = Engine(settings).step_loops[model]
    step_loop.device.is_async = False
    step_loop.submit(batch)
    while any(len(row.tokens) - row.prompt_length < tokens for row in step_loop.scheduler.admit()):
        step_loop.step()
    return step_loop, step_loop.scheduler.admit()


def forward(step_loop: Any, rows: list[Any]) -> Any:
    """The rows' next pass, which can be repeated."""
    layout = step_loop.layout
    assert all(layout.reserve(row.kv, row.computed, row.length) for row in rows)
    return layout.forward([Feed(row.kv, row.computed, [row.tokens[-1]], 1, 1) for row in rows])


def sampling(options: argparse.Namespace) -> None:
    """Whole steps. The larger vocabulary repeats the model's own embedding."""
    real = weights.open_lazily

    def widened(model: Any, copies: int) -> Any:
        module = real(model)
        table = module.model.embed_tokens
        table.weight = mx.concatenate([table.weight * (1 - i / 50) for i in range(copies)])
        table.weight = mx.concatenate([table.weight, 0 * table.weight[: 4480 * (copies > 1)]])
        return module

    def step(step_loop: Any, rows: list[Any], **settings: Any) -> None:
        for row in rows:
            row.sampling = replace(row.request.sampling, **settings)
        draws = Draws.of((row, []) for row in rows)
        mx.eval(step_loop.device.sample(forward(step_loop, rows), draws))

    for copies in 1, 3:
        weights.open_lazily = partial(widened, copies=copies)  # type: ignore[assignment]
        step_loop, rows = decoding(harness.requests(options, "chat")[:64], 16)
        run = partial(step, step_loop, rows)
        cases = {"greedy": run, "top_p": partial(run, temperature=1, top_p=0.9)}
        ms = interleaved({**cases, "everything": partial(run, **EVERYTHING)}, 21)
        extra = {f"{name}_extra": ms[name] / ms["greedy"] - 1 for name in ("top_p", "everything")}
        harness.report(
            vocabulary=step_loop._vocab_size, rows=len(rows), greedy_ms=ms["greedy"], **extra
        )
    weights.open_lazily = real


def masks(options: argparse.Namespace) -> None:
    import xgrammar

    step_loop, everyone = decoding(harness.requests(options, "extract")[:64], 12)
    words, together = -(-step_loop._vocab_size // 32), xgrammar.BatchGrammarMatcher()
    buffer = np.empty((64, words), np.int32)

    def per_request(rows: list[Any]) -> None:
        own = [np.empty((1, words), np.int32) for _ in rows]
        for row, mask in zip(rows, own, strict=True):
            row.matcher._matcher.fill_next_token_bitmask(mask)
        np.concatenate(own)

    def one_buffer(rows: list[Any]) -> None:
        for index, row in enumerate(rows):
            row.matcher._matcher.fill_next_token_bitmask(buffer, index)

    def batch_matcher(rows: list[Any]) -> None:
        together.batch_fill_next_token_bitmask([row.matcher._matcher for row in rows], buffer)

    def step(fill: Callable[[list[Any]], Any], rows: list[Any], overlap: bool) -> None:
        logits = forward(step_loop, rows)
        mx.eval([] if overlap else logits)
        fill(rows)
        mx.eval(logits)

    ways = {way.__name__: way for way in (per_request, one_buffer, batch_matcher)}
    for size in 1, 8, 64:
        rows = everyone[:size]
        cases: dict[str, Callable[[], Any]] = {"step": partial(step, len, rows, True)}
        for name, way in ways.items():
            cases[f"{name}_fill"] = partial(way, rows)
            cases[f"{name}_serial"] = partial(step, way, rows, False)
            cases[f"{name}_overlapped"] = partial(step, way, rows, True)
        harness.report(rows=len(rows), **interleaved(cases, 5))


def host(options: argparse.Namespace) -> None:
    """The real scheduler, step loop and page planning, around a model that does nothing."""
    spec, rng = AttentionSpec(1, 1, 1, 1, mx.float32), np.random.default_rng(0)

    def nothing(tokens: Any, caches: list[Any], picks: list[int], narrows: bool) -> Any:
        plan = caches[0]._feeds.plan(caches[0]._layer.pool)
        plan.places.index(1, PAGE), plan.once(kernels._divide, 16)
        return np.empty((len(picks), 0)) if picks else None

    for name, drafts in ("chat", False), ("chat", "auto"), ("fewshot", "auto"):
        batch = harness.requests(options, name)[:64]
        layout = SharedLayout(nothing, [spec], 1 << 22, Device(0).make_pages, narrows=False)
        engine = fake_model.step_loop(
            batch[0].model, batch=64, step=1 << 20, drafts=drafts, layout=layout
        )
        engine.device.sample = lambda logits, _: rng.integers(20, 9000, len(logits))
        engine.device.peaks = lambda logits: np.zeros(len(logits))
        engine.submit(batch)
        times = []
        while engine.pending:
            started = time.perf_counter()
            engine.step()
            times.append(1e6 * (time.perf_counter() - started))
        harness.report(workload=name, speculate=drafts, rows=len(batch), host_us=median(times))


def profile(options: argparse.Namespace) -> None:
    """Where the engine's time goes, by the CPU kernels' names."""
    parts = {
        "products": ["multiply"],
        "attention": ["_attend", "_write"],
        "elementwise": ["rms_norm", "swiglu", "rope"],
        "sampling": ["_sample"],
    }
    for name in harness.FOUR:
        batch = harness.requests(options, name)
        constraints = ((batch[0].model, batch[0].constraint),) if batch[0].constraint else ()
        ours = Engine(EngineSettings((batch[0].model,), constraints))
        with cProfile.Profile() as profiler:
            seconds, _ = harness.drain(ours, batch)
        calls = pstats.Stats(profiler).stats.items()  # type: ignore[attr-defined]
        shares = {
            part: sum(t[2] for (file, _, f), t in calls if f in names and "/cpu/" in file) / seconds
            for part, names in parts.items()
        }
        passes = sum(t[3] for (_, _, f), t in calls if f == "forward") / seconds
        fills = sum(t[3] for (_, _, f), t in calls if f == "grammar_masks") / seconds
        harness.report(workload=name, **shares, masks=fills, outside_passes=1 - passes)


if __name__ == "__main__":
    parser = harness.parser(__doc__)
    parser.add_argument("parts", nargs="*", default=["sampling", "masks", "host", "profile"])
    arguments = parser.parse_args()
    for part in arguments.parts:
        globals()[part](arguments)
