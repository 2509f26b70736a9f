import pytest

from pipeline.engine import tuning
from pipeline.engine.remembered import remembered
from tests.engine.oracle import check_exact, drain, hard_requests, start


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("pipeline.engine.remembered.cache_folder", lambda: tmp_path)


def test_auto_settings_are_measured_once(tiny_model, monkeypatch):
    model, auto = tiny_model(), {"batch_size": None, "prefill_step": None, "attention": "auto"}
    first, requests = start(model, **auto), hard_requests(model)
    check_exact(requests, drain(first, requests))
    monkeypatch.setattr(tuning, "_seconds", None)
    generators = [pool.generators[model] for pool in (first, start(model, **auto))]
    assert len({(g.runner.layout.name, g.scheduler.limits.batch_size) for g in generators}) == 1


def test_the_batch_grows_with_the_cost_of_a_pass():
    def batch(overhead):
        return tuning.batch_size([(1 << n, overhead + (1 << n)) for n in range(9)])

    assert batch(0.1) < batch(2) < batch(100)


def test_a_damaged_measurement_is_taken_again(tmp_path):
    assert remembered("x", lambda: 1) == remembered("x", lambda: 2) == 1
    next(tmp_path.rglob("*.json")).write_text("{")
    assert remembered("x", lambda: 3) == 3
