"""The counts of a simulated night on a Mac, which `benchmarks.night` reports."""

from functools import cache

import pytest

from pipeline.engine import hardware
from tests.engine.night import machine
from tests.engine.night.allocator import Allocator

DENSE, HYBRID, GEMMA, EXPERTS = machine.MODELS
simulate = cache(machine.simulate)


def check_memory(found):
    assert 0.99 < found["wired_over_weights"] <= 1 and found["wirings"] == 0
    assert found["held_over_used"] <= 1.25
    assert found["reported_over_held"] == pytest.approx(1, abs=0.01)
    assert found["new_mb_a_step"] < 50
    assert 1 <= found["resizes"] < 8


@pytest.mark.parametrize(
    ("model", "gigabytes"), [(DENSE, 24), (HYBRID, 64), (GEMMA, 16), (EXPERTS, 64)]
)
def test_a_batch_of_64_holds_little_more_than_it_uses(model, gigabytes):
    check_memory(simulate(model, gigabytes, "chat", 64))


def test_the_simulation_sees_freed_buffers_that_are_kept(monkeypatch):
    monkeypatch.setattr(hardware, "limit_freed_buffers", lambda _: None)
    assert machine.simulate(GEMMA, 64, "short", 64)["held_over_used"] > 1.25


def test_it_sees_buffers_that_come_and_go_in_wired_memory(monkeypatch):
    set_limit = Allocator.set_wired_limit
    monkeypatch.setattr(Allocator, "set_wired_limit", lambda self, size: set_limit(self, 3 * size))
    found = machine.simulate(GEMMA, 16, "short", 64)
    assert found["wired_over_weights"] > 1.1 and found["wirings"] > 100


def test_a_hybrids_state_is_held_once_and_copied_to_join_and_to_leave():
    found = simulate(HYBRID, 64, "many")
    check_memory(found)
    assert found["batch"] == 256
    assert found["states_a_row"] < 1.1 and 1 <= found["copies_a_row"] < 2.5
    assert found["advances_a_token"] < 1.1


@pytest.mark.parametrize(
    ("model", "workload", "tile"),
    [(HYBRID, "long", 32), (HYBRID, "short", 64), (DENSE, "long", 64), (GEMMA, "chat", 32)],
)
def test_16_gb_finds_its_tile_and_fills_it(model, workload, tile):
    found = simulate(model, 16, workload, tile=tile)
    check_memory(found)
    assert found["tile_found"] == tile
    assert found["paid_over_used"] <= found["paid_over_used_whole"] + 0.01 <= 1.06


def test_snapshots_leave_a_hybrid_room_for_its_rows():
    small, large = (simulate(HYBRID, gigabytes, "repeat", 64) for gigabytes in (16, 64))
    assert small["seconds"] <= 1.05 * large["seconds"]


def test_a_full_memory_does_not_pass_to_and_fro_between_pages_and_snapshots():
    found = simulate(HYBRID, 24, "repeat", tile=64)
    assert found["resizes"] < 12 and found["new_mb_steady"] < 50


def test_the_automatic_batch_fills_the_experts_tiles():
    found = simulate(EXPERTS, 64, "many")
    check_memory(found)
    assert found["batch"] == 512 and found["experts_paid_over_used"] <= 1.3
    assert simulate(EXPERTS, 64, "chat", 64)["experts_paid_over_used"] > 2
