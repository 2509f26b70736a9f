import os
import signal
import subprocess
import sys
from contextlib import closing
from dataclasses import fields
from pathlib import Path

import psutil
import pytest

from pipeline.feedback.errors import JobError, RunError
from pipeline.job import Cluster
from pipeline.records import Answer, Usage
from pipeline.records.engine import Width
from pipeline.workers import (
    Ready,
    Restart,
    Save,
    Saved,
    Submit,
    Withdraw,
    process,
    start_worker,
    supervisor,
)
from pipeline.workers.base import total
from tests.fakes import BUDGET, answer, read_log
from tests.workers.helpers import by_key, collect, of, requests, settings, wait_for


@pytest.fixture
def impatient(monkeypatch):
    def set_patience():
        monkeypatch.setattr(process, "PATIENCE", 0.4)
        monkeypatch.setattr(process, "BUSY_FACTOR", 4)

    for module in process, supervisor:
        monkeypatch.setattr(module, "TICK", 0.05)
    return set_patience


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_no_figure_of_an_engine_is_lost_in_the_totals():
    figures = {field.name: number for number, field in enumerate(fields(Usage), 1)}
    usage = Usage(**figures | {"rounds": {2: 3}, "width": Width(8, 4)})
    assert total([Usage(), usage]) == usage


@pytest.mark.parametrize("inline", ["", "1"])
def test_answers_each_request_once_but_for_withdrawn_ones(start, monkeypatch, inline):
    monkeypatch.setenv("_PIPELINE_INLINE", inline)
    worker, batch = start(), requests(300)
    worker.send(Submit(batch))
    worker.send(Withdraw(["k299"]))
    events = collect(worker, 299) + worker.poll(0.05)
    assert events[0] == Ready()
    assert by_key(events) == {request.key: answer(request) for request in batch[:-1]}
    assert worker.usage.completion == sum(a.completion_tokens for a in by_key(events).values())


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGSEGV])
def test_a_killed_child_is_replaced_and_usage_adds_up(start, monkeypatch, log, number):
    monkeypatch.setenv("FAKE_STEP_SECONDS", "0.01")
    worker, batch = start(batch_size=4), requests(60)
    worker.send(Submit(batch))
    events = collect(worker, 5)
    os.kill(read_log(log, "load")[0]["pid"], number)
    events += collect(worker, 60 - len(by_key(events)))
    assert by_key(events) == {request.key: answer(request) for request in batch}
    assert len(of(Restart, events)) == len(of(Ready, events)) == 1
    assert worker.usage.completion == sum(a.completion_tokens for a in by_key(events).values())


@pytest.mark.parametrize(
    ("cue", "reason"),
    [("crash", "Abort"), ("raise", "IndexError"), ("oom", "out of memory")],
)
def test_a_killer_row_is_rejected_alone(start, log, cue, reason):
    worker, batch = start(batch_size=4), requests(20, {5: f"[[{cue}]]"})
    worker.send(Submit(batch))
    answers = by_key(collect(worker, 20))
    assert reason in answers.pop("k5").error
    assert answers == {request.key: answer(request) for request in batch if request.key != "k5"}
    assert wait_for(lambda: read_log(log, "load")[-1]["memory"] is None)


def test_the_budget_shrinks_until_memory_suffices(start, log):
    worker = start()
    worker.send(Submit(requests(8, {3: f"[[oom {BUDGET / 2}]]"})))
    events = collect(worker, 8)
    first, second, third = (load["memory"] for load in read_log(log, "load"))
    assert first is None and BUDGET > second > BUDGET / 2 > third
    assert not any(each.error for each in by_key(events).values())
    assert "budget is now" in of(Restart, events)[0].reason


@pytest.mark.parametrize("cue", ["hang", "spin"])
def test_a_hung_child_is_replaced_and_a_slow_one_is_not(start, impatient, log, cue):
    worker = start()
    collect(worker, 1, Ready)
    impatient()
    worker.send(Submit(requests(1, {0: f"[[{cue}]]"})))
    assert "hung" in of(Restart, collect(worker, 1, Restart))[0].reason
    assert is_gone(read_log(log, "load")[0]["pid"])
    worker.send(Withdraw(["k0"]))
    worker.send(Submit(requests(2, {1: "[[work 0.8]]"})[1:]))
    assert not of(Restart, collect(worker, 1))


def test_an_engine_that_waits_for_a_busy_child_is_not_hung(start, impatient, monkeypatch):
    worker = start()
    collect(worker, 1, Ready)
    impatient()
    monkeypatch.setattr(process, "BUSY_FACTOR", 100)
    worker.send(Submit(requests(1, {0: "[[child 1]]"})))
    assert not of(Restart, collect(worker, 1))


def test_an_engine_that_dies_of_everything_fails_the_run_and_no_row(start, monkeypatch):
    monkeypatch.setattr(supervisor, "ATTEMPTS", 6)
    worker, events = start(batch_size=1), []
    worker.send(Submit(requests(40, dict.fromkeys(range(40), "[[raise]]"))))
    with pytest.raises(RunError, match=r"answered nothing.*IndexError"):
        for _ in range(600):
            events += worker.poll(0.1)
    assert not by_key(events)


def test_a_model_that_cannot_load_is_not_tried_again(start, monkeypatch, log):
    monkeypatch.setenv("FAKE_LOAD_ERROR", "too large")
    with pytest.raises(JobError, match="too large"):
        collect(start(), 1)
    assert len(read_log(log, "load")) == 1
    monkeypatch.setenv("_PIPELINE_ENGINE", "missing:Engine")
    with pytest.raises(RunError, match="No module named 'missing'"):
        collect(start(), 1)


def test_close_ends_a_busy_child(start, log):
    before = set(psutil.Process().children())
    worker = start()
    worker.send(Submit(requests(1, {0: "[[spin]]"})))
    wait_for(lambda: read_log(log))
    worker.send(Submit(requests(20_000)))  # more than the pipe holds
    worker.close()
    assert wait_for(lambda: set(psutil.Process().children()) <= before)


def test_a_script_needs_no_main_guard_and_leaves_no_orphan(tmp_path, log):
    script = tmp_path / "script.py"
    script.write_text(
        "from pipeline.workers import Submit, start_worker\n"
        "from tests.workers.helpers import *\n"
        "print('started', flush=True)\n"
        "worker = start_worker(settings())\n"
        "worker.send(Submit(requests(1, {0: '[[spin]]'})))\n"
        "collect(worker, 1)\n"
    )
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])}
    with subprocess.Popen([sys.executable, script], env=environment, stdout=subprocess.PIPE) as run:
        try:
            child = psutil.Process(wait_for(lambda: read_log(log))[0]["pid"])
            used = child.cpu_times().user
            wait_for(lambda: child.cpu_times().user > used + 0.05)
            family = psutil.Process(run.pid).children(recursive=True)
        finally:
            run.kill()
        assert run.stdout.read() == b"started\n"
    assert child in family
    wait_for(lambda: all(is_gone(member.pid) for member in family))


@pytest.mark.parametrize("cluster", [None, Cluster(workers=1)])
def test_unfinished_answers_are_saved_on_request_and_outlive_the_engine(monkeypatch, log, cluster):
    monkeypatch.setenv("FAKE_STEP_SECONDS", "0.05")
    with closing(start_worker(settings(), cluster)) as worker:
        worker.send(Submit(requests(1, {0: "[[slow]]"})))
        wait_for(lambda: worker.usage.steps)
        worker.send(Save())
        (saved,) = of(Answer, collect(worker, 1, Saved))
        assert saved.finish_reason == "unfinished" and saved.tokens
        os.kill(read_log(log)[0]["pid"], signal.SIGKILL)
        wait_for(lambda: len(read_log(log)) == 2)
    assert read_log(log)[1]["resumed"] == len(saved.tokens)
