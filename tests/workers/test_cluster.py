import os
import shutil
import socket
import ssl
import subprocess
import sys
from collections import Counter
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from pipeline.feedback.errors import JobError, RunError
from pipeline.job import Cluster, Tls
from pipeline.records import EngineSettings, Model
from pipeline.system import hub
from pipeline.workers import Notice, Ready, Restart, Submit, Withdraw, start_worker
from pipeline.workers.cluster import connection, coordinator, link, shipping
from tests.fakes import answer, fake_model, read_log
from tests.workers.clusters import ROOT, Dask
from tests.workers.helpers import by_key, collect, of, requests, settings, wait_for


def expected(batch):
    return {request.key: answer(request) for request in batch}


def until_notice(worker, text):
    events = []
    wait_for(lambda: events.extend(worker.poll(0.05)) or text in str(of(Notice, events)))
    return events


def certificates(folder):
    """Made by the commands in the manual."""
    manual = (ROOT / "docs/cluster.md").read_text()
    script = next(block for block in manual.split("```sh") if "openssl req" in block)
    folder.mkdir()
    subprocess.run(
        ["sh", "-ec", script.split("```")[0]], cwd=folder, check=True, capture_output=True
    )
    return Tls(ca=folder / "tls/ca.pem", cert=folder / "tls/cert.pem", key=folder / "tls/key.pem")


def is_greeted(address, ca, *identity):
    """Whether the scheduler sends its handshake to a TLS client."""
    context = ssl.create_default_context(cafile=ca)
    context.check_hostname = False
    if identity:
        context.load_cert_chain(*identity)
    port = int(address.rpartition(":")[2])
    with suppress(OSError), context.wrap_socket(socket.create_connection(("127.0.0.1", port))) as s:
        return bool(s.recv(1))
    return False


def test_local_workers_share_a_job_with_no_port_and_leave_nothing(monkeypatch, log):
    monkeypatch.setenv("FAKE_STEP_SECONDS", "0.01")
    before, batch = set(psutil.Process().children()), requests(400, {7: "[[crash]]"})
    with closing(start_worker(settings(batch_size=8, memory=0.5), Cluster(workers=2))) as worker:
        events = until_notice(worker, "has joined")
        worker.send(Submit(batch))
        answers = by_key(events + collect(worker, 400))
        family = set(psutil.Process().children(recursive=True)) - before
        ports = [each for process in family for each in process.net_connections("inet")]
        files = {each.laddr for process in family for each in process.net_connections("unix")}
        modes = [Path(file).parent.stat().st_mode & 0o777 for file in files if file]
    assert "whenever it ran this row" in answers.pop("k7").error
    assert answers == expected(batch[:7] + batch[8:])
    # A row that an idle worker takes over may be finished by both, and both count their work.
    tokens = {key: each.completion_tokens for key, each in answers.items()}
    sent = sum(tokens.get(each["key"], 0) for each in read_log(log))
    assert sum(tokens.values()) <= worker.usage.completion <= sent
    assert {load["memory"] for load in read_log(log, "load")} == {0.25}
    assert not ports and modes == [0o700] * 3
    assert wait_for(lambda: set(psutil.Process().children()) <= before)


def test_workers_come_and_go_and_a_lost_scheduler_ends_the_run(tmp_path, monkeypatch, log):
    monkeypatch.setenv("FAKE_STEP_SECONDS", "0.01")
    batch = requests(600)
    with Dask(tmp_path) as dask:
        dask.add("first")
        with closing(start_worker(settings(batch_size=4), Cluster(address=dask.address))) as worker:
            worker.send(Submit(batch))
            events = collect(worker, 1)
            (engine,) = dask.engines("first")
            dask.kill("first")
            dask.add("second", FAKE_STEP_SECONDS="0.001")
            events += collect(worker, 600 - len(by_key(events)))
            assert by_key(events) == expected(batch)
            assert len(of(Ready, events)) == 1
            assert "worker first was lost" in of(Restart, events)[0].reason
            assert Counter(entry["pid"] for entry in read_log(log))[engine.pid] < 100
            dask.kill("scheduler")
            with pytest.raises(RunError, match="was lost"):
                collect(worker, 1)


def test_tls_admits_only_its_own_certificates(tmp_path, monkeypatch):
    monkeypatch.setattr(connection, "CONNECT_SECONDS", 0.5)
    tls, stranger = certificates(tmp_path / "ours"), certificates(tmp_path / "theirs")
    with Dask(tmp_path, tls) as dask:
        dask.add("mini")
        address = dask.address
        for refused in (
            Cluster(address=address.replace("tls", "tcp")),
            Cluster(address=address, tls=Tls(ca=tls.ca, cert=stranger.cert, key=stranger.key)),
        ):
            with (
                closing(start_worker(settings(), refused)) as worker,
                pytest.raises(RunError, match="could not be reached"),
            ):
                collect(worker, 1, Ready)
        with pytest.raises(JobError, match="needs the files"):
            collect(start_worker(settings(), Cluster(address=address)), 1, Ready)
        assert not is_greeted(address, tls.ca)
        assert is_greeted(address, tls.ca, tls.cert, tls.key)
        monkeypatch.setattr(connection, "CONNECT_SECONDS", 10)
        with closing(start_worker(settings(), Cluster(address=address, tls=tls))) as worker:
            worker.send(Submit(requests(20)))
            assert by_key(collect(worker, 20)) == expected(requests(20))


def test_a_cluster_with_no_suitable_worker_says_why(tmp_path, monkeypatch):
    (tmp_path / "old/pipeline").mkdir(parents=True)
    (tmp_path / "old/pipeline/__init__.py").write_text("__version__ = '0.0.1'")
    model = hub.pin(Model(fake_model(tmp_path / "model")))
    fake_model(tmp_path / "model", weights="others")

    def failure(kind):
        cluster = Cluster(address=dask.address)
        with (
            closing(start_worker(EngineSettings((model,)), cluster)) as worker,
            pytest.raises(kind) as caught,
        ):
            collect(worker, 1, Ready)
        return str(caught.value)

    with Dask(tmp_path) as dask:
        with monkeypatch.context() as patch:
            patch.setattr(coordinator, "FIRST_WORKER_SECONDS", 0)
            assert "no workers" in failure(RunError)
        dask.add("old", PYTHONPATH=str(tmp_path / "old"))
        dask.add("odd")
        dask.wait_for_workers()
        message = failure(JobError)
    assert "Worker old is refused. It has pipeline 0.0.1" in message
    assert "Worker odd is refused. The files in" in message


@pytest.mark.parametrize("address", ["http://127.0.0.1:1", "127.0.0.1:abc", "127.0.0.1:99999", ":"])
def test_a_wrong_address_is_refused(address):
    with pytest.raises(JobError, match="expected an address"):
        collect(start_worker(settings(), Cluster(address=address)), 1, Ready)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(JobError, match="`cluster` extra"):
        start_worker(settings(), Cluster(workers=2))


def test_folders_are_copied_once_to_a_worker_that_lacks_them(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(shipping, "CHUNK", 4)
    here, hidden = tmp_path / "here", tmp_path / "hidden"
    (here / "adapter").mkdir(parents=True)
    for name in hub.ADAPTER:
        (here / "adapter" / name).write_bytes(os.urandom(10))
    model = hub.pin(Model(fake_model(here / "model"), adapter_path=str(here / "adapter")))

    def on_worker(function, *arguments):
        here.rename(hidden)
        try:
            return function(*arguments)
        finally:
            hidden.rename(here)

    assert len(list(shipping.ship(model, on_worker))) == 4
    assert not list(shipping.ship(model, on_worker))
    shutil.rmtree(here)
    copy = shipping.localize(model)
    assert Path(copy.name).is_relative_to(tmp_path / "cache")
    assert hub.pin(replace(copy, fingerprint="")) == copy


def test_every_worker_hears_that_an_answered_request_is_withdrawn(monkeypatch):
    """Any of them may hold its KV."""
    sent = []
    send = link.Link.send
    monkeypatch.setattr(link.Link, "send", lambda to, each: (sent.append(each), send(to, each)))
    with closing(start_worker(settings(), Cluster(workers=2))) as worker:
        until_notice(worker, "has joined")
        worker.send(Submit(requests(1)))
        collect(worker, 1)
        worker.send(Withdraw(["k0"]))
        wait_for(lambda: sent.count(Withdraw(["k0"])) == 2)
