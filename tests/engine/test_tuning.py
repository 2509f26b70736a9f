import math
from types import SimpleNamespace

import mlx.core as mx
import pytest

from pipeline.engine import tuning
from pipeline.engine.schedule.costs import StepCosts
from pipeline.system.measurements import measure_once
from tests.engine.oracle import check_exact, drain, hard_requests, start


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("pipeline.system.measurements.cache_folder", lambda: tmp_path)


def test_auto_settings_are_measured_once(tiny_model, monkeypatch):
    model, auto = tiny_model(), {"batch_size": None, "prefill_step": None, "attention": "auto"}
    first, requests = start(model, **auto), hard_requests(model)
    check_exact(requests, drain(first, requests))
    monkeypatch.setattr(tuning, "_seconds", None)
    step_loops = [engine.step_loops[model] for engine in (first, start(model, **auto))]
    assert len({(g.layout.name, g.scheduler.limits.batch_size) for g in step_loops}) == 1


def test_the_batch_grows_with_the_cost_of_a_pass():
    def batch(overhead):
        return tuning.batch_size([(1 << n, overhead + (1 << n)) for n in range(9)])

    assert batch(0.1) < batch(2) < batch(100)


def test_a_damaged_measurement_is_taken_again(tmp_path):
    assert measure_once("x", lambda: 1) == measure_once("x", lambda: 2) == 1
    next(tmp_path.rglob("*.json")).write_text("{")
    assert measure_once("x", lambda: 3) == 3


def test_a_new_version_measures_again(monkeypatch):
    assert measure_once("layout", lambda: "fused") == "fused"
    monkeypatch.setattr("pipeline.system.measurements.VERSION", -1)
    assert measure_once("layout", lambda: "shared") == "shared"


@pytest.mark.parametrize(("slow", "fast"), [("shared", "fused"), ("fused", "shared")])
@pytest.mark.parametrize("family", ["gemma4_text", "qwen3_5"])
def test_auto_takes_the_layout_that_is_faster_at_a_long_context(
    tiny_model, monkeypatch, family, slow, fast
):
    def seconds(layout, feeds):
        mx.eval(layout.forward(feeds))
        return 10.0 if (layout.name == slow) == (feeds[0].start >= 1000) else 3.0

    monkeypatch.setattr(tuning, "_seconds", seconds)
    model = tiny_model(family)
    for _ in "measured", "remembered":
        assert start(model, attention="auto").step_loops[model].layout.name == fast


@pytest.mark.parametrize("room", [3, 64], ids=["few rows fit", "many rows fit"])
@pytest.mark.parametrize(
    ("tile", "tiled", "found"), [(32, True, 32), (64, True, 64), (1, True, 1), (32, False, 1)]
)
def test_a_stepped_cost_is_found_by_measuring(monkeypatch, tile, tiled, found, room):
    def seconds(_, rows, tokens, decodes):
        unit = tile if tokens > 32 else min(tile, 32)
        return (40 + tokens + -tokens % unit) / 1e3 if rows <= room else math.inf

    monkeypatch.setattr(tuning, "_fresh", seconds)
    costs = StepCosts(tuning.decode_curve(SimpleNamespace(max_feed=1000), tiled, 512))
    assert costs.tile == found
    assert (costs.seconds(40) == costs.seconds(64)) == (found > 1)
    assert (costs.seconds(70) == costs.seconds(128)) == (found == 64)
    assert [costs.whole_tiles(n) for n in (20, 50, 100)] == {
        1: [20, 50, 100], 32: [20, 32, 96], 64: [20, 32, 64]
    }[found]  # fmt: skip


@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_5"])
def test_a_model_with_a_short_context_is_raced_within_it(tiny_model, family):
    model = tiny_model(family, config={"max_position_embeddings": 128})
    requests = hard_requests(model)[:1]
    check_exact(requests, drain(start(model, attention="auto"), requests))
