"""A withdrawn call costs no more work, gives no result, and may be submitted again."""

import threading
from contextlib import closing

import pytest
import tenacity

from pipeline.executor.engine import EngineBackend
from pipeline.executor.python import PythonBackend
from pipeline.executor.server import ServerBackend
from pipeline.job import Cluster
from pipeline.records import Model, Sampling
from pipeline.records.calls import Code, Invocation
from pipeline.workers import start_worker
from pipeline.workers.resident import Resident
from tests.fakes import ENGINE, answer, read_log
from tests.servers.mock import MockServer, echo, error
from tests.workers.helpers import requests, settings, wait_for

HELD_UNTIL_GO = """
import functools, os, time
from pathlib import Path

HERE = Path(__file__).parent

@functools.cache
def table():
    return (HERE / ("table" + os.extsep + "txt")).read_text()

def step(row):
    table()
    with (HERE / "calls").open("a") as calls:
        calls.write(row["name"])
    while not os.access(HERE / "go", os.F_OK):
        time.sleep(0.01)
    return row["name"]
"""


def results(backend, count):
    found = []
    wait_for(lambda: found.extend(backend.poll(0.05)) or len(found) >= count, seconds=90)
    return found


def keys(calls):
    return [call.key for call in calls]


@pytest.fixture
def log(monkeypatch, tmp_path):
    monkeypatch.setenv("_PIPELINE_ENGINE", ENGINE)
    monkeypatch.delenv("_PIPELINE_INLINE", raising=False)
    monkeypatch.setenv("FAKE_LOG", str(tmp_path / "engine.log"))
    monkeypatch.setenv("FAKE_STEP_SECONDS", "0.02")
    return tmp_path / "engine.log"


def endless(count):
    batch = requests(count, dict.fromkeys(range(count), "[[slow]]"))
    for request in batch:
        request.sampling = Sampling(max_tokens=10**6)
    return batch


@pytest.mark.parametrize("place", ["inline", "child", "cluster"])
def test_an_engine_drops_running_and_queued_requests(log, monkeypatch, place):
    if place == "inline":
        monkeypatch.setenv("_PIPELINE_INLINE", "1")
    cluster = Cluster(workers=1) if place == "cluster" else None
    backend = EngineBackend(lambda: start_worker(settings(batch_size=2), cluster), print)
    with closing(backend):
        backend.submit(endless(20))  # which would never leave room for another
        wait_for(lambda: backend.poll(0.05) or backend.usage.steps, seconds=90)
        backend.withdraw(keys(endless(20)))
        again = requests(3)
        backend.submit(again)
        answers = results(backend, 3)
        assert sorted(answers, key=lambda each: each.key) == list(map(answer, again))
        assert backend.stop() == []  # nothing is left that has begun
        assert backend.usage.completion == sum(each.completion_tokens for each in answers)
        assert backend.generated == 3
    if cluster:  # whose worker held only two batches
        assert len(read_log(log)) == 4 + 3


def test_an_answer_that_is_on_its_way_is_dropped_or_serves_the_same_key_once(log):
    batch = requests(3)
    with closing(EngineBackend(lambda: start_worker(settings()), print)) as backend:
        backend.submit(batch[:2])
        written = sum(answer(request).completion_tokens for request in batch[:2])
        wait_for(lambda: backend.usage.completion == written)
        backend.withdraw(["k0", "k1"])
        backend.submit(batch[1:])
        answers = results(backend, 2)
        wait_for(lambda: backend.usage.completion > written)
        assert sorted(keys(answers + backend.stop())) == ["k1", "k2"]


def test_a_run_that_ends_takes_its_requests_out_of_a_resident_engine(log):
    resident = Resident()

    def backend():
        return closing(EngineBackend(lambda: resident.lease(settings(batch_size=2)), print))

    try:
        with backend() as first:
            first.submit(endless(5)[2:])
            wait_for(lambda: first.usage.steps)
        with backend() as second:
            second.submit(requests(2))
            assert sorted(keys(results(second, 2))) == ["k0", "k1"]
    finally:
        resident.unload()
    assert len(read_log(log, "load")) == 1


@pytest.mark.parametrize("first_reply", [echo, lambda body: error(500)])
def test_a_server_is_not_sent_what_was_queued_nor_again_what_failed(monkeypatch, first_reply):
    monkeypatch.setattr("pipeline.servers.model.BACKOFF", tenacity.wait_none())
    go = threading.Event()

    def reply(body):
        go.wait()
        return echo(body) if server.bodies[1:] else first_reply(body)

    with closing(MockServer()) as server:
        server.reply = reply
        model = Model(**server.model, concurrency=1)
        batch = requests(20, model=model)
        with closing(ServerBackend([model], print)) as backend:
            backend.submit(batch)
            wait_for(lambda: server.bodies)
            backend.withdraw(keys(batch[:19]))
            backend.submit([batch[0], batch[5]])
            go.set()
            assert keys(results(backend, 3) + backend.stop()) == ["k19", "k0", "k5"]
    assert server.prompts() == ["row 0 ", "row 19 ", "row 0 ", "row 5 "]
    assert backend.generated == 3
    assert backend.usage[server.host]["requests"] == 3 + (first_reply is echo)


def test_the_users_code_is_not_called_and_no_file_that_it_read_is_forgotten(tmp_path):
    (tmp_path / "mine.py").write_text(HELD_UNTIL_GO)
    (tmp_path / "table.txt").write_text("read once")
    code = Code("mine:step", tmp_path, "", HELD_UNTIL_GO.encode())
    a, b, c, d = (Invocation(name, code, [{"name": name}]) for name in "abcd")
    with closing(PythonBackend()) as backend:
        backend.submit([a, b, c, d])
        wait_for((tmp_path / "calls").exists)
        backend.withdraw(["a", "b", "c"])
        backend.submit([a, c])
        (tmp_path / "go").touch()
        returned = results(backend, 3) + backend.stop()
    assert [each.value for each in returned] == ["d", "a", "c"]
    assert (tmp_path / "calls").read_text() == "adac"
    assert returned[0].files["table.txt"]
