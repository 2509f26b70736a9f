"""A GPU's bad moment costs no run, no row and no kernel."""

from contextlib import closing
from types import SimpleNamespace

import pytest

from pipeline.feedback.errors import RunError
from pipeline.job import Cluster
from pipeline.records import Answer
from pipeline.system import gpu_errors as errors
from pipeline.workers import (
    Restart,
    Save,
    Saved,
    Submit,
    precautions,
    start_worker,
    supervisor,
)
from pipeline.workers.backlog import DEATHS_ALONE, Death
from pipeline.workers.precautions import CALM_SECONDS, Precautions
from pipeline.workers.resident import Resident
from tests import gpu_errors as texts
from tests.fakes import answer, gpu_spell, read_log
from tests.workers.helpers import by_key, collect, of, requests, settings, wait_for


@pytest.fixture
def spell(monkeypatch, tmp_path):
    monkeypatch.setenv("FAKE_GPU", str(tmp_path / "gpu.json"))
    return lambda failures: gpu_spell(tmp_path / "gpu.json", failures)


def answers_all(worker, batch):
    """The restarts that it took."""
    worker.send(Submit(batch))
    events = collect(worker, len(batch), seconds=120)
    assert by_key(events) == {request.key: answer(request) for request in batch}
    return [restart.reason for restart in of(Restart, events)]


def loads(log, setting):
    return [load[setting] for load in read_log(log, "load")]


@pytest.mark.parametrize("text", texts.PASSING + texts.LASTING)
def test_each_text_is_read_for_what_it_is(text):
    assert errors.is_gpu_error(text) == (text in texts.GPU)
    assert errors.is_from_watchdog(text) == (text in texts.WATCHDOG)
    assert errors.may_be_from_kernel(text) == (text in texts.KERNEL)
    assert errors.is_out_of_memory(text) == (text in [*texts.ALLOCATOR, texts.NO_MEMORY])


@pytest.mark.parametrize("how", ["raise", "abort"])
@pytest.mark.parametrize("when", ["load", "step"])
def test_a_spell_of_every_error_costs_not_even_a_lone_row(start, spell, monkeypatch, when, how):
    monkeypatch.setattr(supervisor, "ATTEMPTS", 1)  # so one that is taken for a crash ends the run
    spell((when, how, text) for text in texts.GPU)
    assert len(answers_all(start(), requests(1))) == len(texts.GPU)


@pytest.mark.parametrize("when", ["load", "step"])
def test_a_failed_allocation_is_tried_again(start, spell, when):
    spell((when, "raise", text) for text in texts.ALLOCATOR)
    assert len(answers_all(start(), requests(8))) == len(texts.ALLOCATOR)


def test_a_mac_with_no_usable_gpu_is_told_at_once(start, spell, log):
    spell([("load", "raise", texts.LASTING[0])])
    with pytest.raises(RunError, match="No Metal device"):
        collect(start(), 1)
    assert len(read_log(log, "load")) == 1


def test_the_pauses_outlast_a_spell_of_minutes():
    def minutes(attempts):
        tries = (SimpleNamespace(attempt_number=number) for number in range(1, attempts))
        return sum(map(supervisor.GPU_BACKOFF, tries)) / 60

    assert minutes(supervisor.GPU_ATTEMPTS) > 25
    assert minutes(DEATHS_ALONE[Death.SPELL]) > 8


def test_a_gpu_that_never_recovers_ends_the_run_and_fails_no_row(start, spell, monkeypatch):
    monkeypatch.setattr(supervisor, "GPU_ATTEMPTS", 8)
    spell([("step", "raise", texts.UNKNOWN)] * 8)
    worker, events = start(batch_size=1), []
    worker.send(Submit(requests(3)))
    with pytest.raises(RunError, match=r"GPU failed 8 times.*later macOS"):
        for _ in range(600):
            events += worker.poll(0.1)
    assert not by_key(events)


def test_a_row_that_always_fails_on_the_gpu_is_left_for_the_next_run(start, monkeypatch):
    monkeypatch.setitem(DEATHS_ALONE, Death.SPELL, 4)
    worker, batch = start(batch_size=2, prefill_step=32), requests(6, {1: "[[watchdog 0]]"})
    worker.send(Submit(batch))
    answers = by_key(collect(worker, 6))
    failed = answers.pop("k1")
    assert failed.transient and "Interactivity" in failed.error
    assert answers == {request.key: answer(request) for request in batch if request.key != "k1"}


@pytest.mark.parametrize(("own", "steps"), [(None, [256, 128, 64]), (200, [100, 50])])
def test_the_step_shrinks_until_the_watchdog_is_content(start, log, own, steps):
    reasons = answers_all(start(prefill_step=own), requests(5, {2: "[[watchdog 64]]"}))
    assert loads(log, "prefill_step") == [own, *steps]
    assert reasons[-1].endswith(f"prefill_step is now {steps[-1]}")
    assert not any(loads(log, "gpu_fault"))


def test_the_step_grows_back_at_a_save_which_loses_no_token(start, spell, log, monkeypatch):
    monkeypatch.setenv("FAKE_STEP_SECONDS", "0.05")
    spell([("load", "raise", texts.INTERACTIVITY)])
    worker = start()
    worker.send(Submit(requests(1, {0: "[[slow]]"})))
    wait_for(lambda: worker.usage.steps)
    monkeypatch.setattr(precautions, "CALM_SECONDS", 0)
    worker.send(Save())
    (saved,) = of(Answer, collect(worker, 1, Saved))
    wait_for(lambda: len(read_log(log)) == 2)
    assert read_log(log)[1]["resumed"] == len(saved.tokens)
    assert loads(log, "prefill_step") == [None, 256, None]


def test_only_a_repeated_fault_turns_the_kernels_off(start, log):
    reasons = answers_all(start(), requests(5, {2: "[[fault]]"}))
    assert loads(log, "gpu_fault") == [False, False, True]
    assert "without our Metal kernels" in reasons[1]


class Night:
    def __init__(self, *errors):
        self.now = 0.0
        self.precautions = Precautions(None, lambda: self.now)
        for error in errors:
            self.precautions.tighten(error)

    def after(self, seconds):
        self.now += seconds
        self.precautions.relax()
        return self.precautions.applied(settings())


@pytest.mark.parametrize("text", texts.GPU)
def test_no_other_error_costs_a_kernel_however_often_it_comes(text):
    assert Night(*[text] * 9).after(0).gpu_fault == (text in texts.KERNEL)


def test_the_step_doubles_after_each_calm_and_an_error_starts_the_wait_again():
    night = Night(*[texts.VICTIM] * 9)
    assert night.after(CALM_SECONDS - 1).prefill_step == 32
    night.precautions.tighten(texts.UNKNOWN)
    assert night.after(CALM_SECONDS - 1).prefill_step == 32
    assert [night.after(1).prefill_step for _ in range(2)] == [64, 64]
    assert [night.after(CALM_SECONDS).prefill_step for _ in range(4)] == [128, 256, None, None]


@pytest.mark.parametrize(("faults", "stay_off"), [(2, True), (3, False)])
def test_the_kernels_come_back_only_if_the_faults_went_on_without_them(faults, stay_off):
    assert Night(*[texts.PAGE_FAULT] * faults).after(CALM_SECONDS).gpu_fault == stay_off


def test_a_clusters_worker_comes_through_errors_too(spell):
    spell([("load", "raise", texts.INTERACTIVITY), ("step", "abort", texts.VICTIM)])
    with closing(start_worker(settings(), Cluster(workers=1))) as worker:
        assert len(answers_all(worker, requests(3))) == 2


def test_so_does_a_resident_engine_which_then_serves_the_next_run(spell, log):
    spell([("load", "raise", texts.INTERACTIVITY)])
    resident = Resident()
    try:
        for _ in range(2):
            with closing(resident.lease(settings())) as worker:
                answers_all(worker, requests(3))
    finally:
        resident.unload()
    assert loads(log, "prefill_step") == [None, 256]
