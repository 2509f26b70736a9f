"""However a run ends, the same command finishes with the dataset of an unbroken one."""

import json
import os
import random
import resource
import signal
import sys
from pathlib import Path

import pytest

import pipeline
from pipeline import RunError
from pipeline.runner.signals import Interrupted

SAMPLED = {"name": "a", "prompt": "{{ prompt }} [[flaky]]", "regex": "[a-f][a-f]", "retries": 1}
JOBS = {
    "target": {
        "steps": [SAMPLED, {"dedup": "{{ a }}"}, {"name": "b", "turns": ["{{ a }}", "more"]}],
        "target": 15,
    },
    "groups": {
        "steps": [SAMPLED, {"best": "_meta.sample"}, {"best": "prompt", "by": "a[0]"}],
    },
}


@pytest.fixture
def slow(project, monkeypatch):
    monkeypatch.setenv("FAKE_STEP_SECONDS", "0.02")
    project.input([f"row {n}" for n in range(600)])
    project.job(sampling={"temperature": 1}, run={"batch_size": 2})
    return project


def finishes(project, monkeypatch):
    """Resumes at another batch size, checks the dataset, and gives the answers reused."""
    monkeypatch.delenv("FAKE_STEP_SECONDS", raising=False)
    reused = project.run(run=None)["requests"]["reused"]
    assert project.apart("unbroken").generated()
    assert project.rows() == project.rows("unbroken.jsonl")
    return reused


@pytest.mark.parametrize("name", JOBS)
def test_a_signal_may_land_on_any_line(project, monkeypatch, name):
    """The store must be consistent between any two statements of the walk and of the store."""
    monkeypatch.setenv("FAKE_STEP_SECONDS", "0.00001")
    project.input([str(n) for n in range(20)])
    keys = JOBS[name] | {"sampling": {"temperature": 1, "n": 2}, "run": {"batch_size": 5}}
    traced = ("walk.py", "spool.py", "outcomes.py", "ledgers.py", "indexing.py", "executor.py")
    lines = limit = 0

    def trace(frame, event, _):
        nonlocal lines
        if event == "line" and not sys.exception():  # a tracer that raises there confuses Python
            lines += 1
            if lines == limit:
                os.kill(os.getpid(), signal.SIGTERM)
        return trace if Path(frame.f_code.co_filename).name in traced else None

    def run(job):
        sys.settrace(trace)
        try:
            return job.run(**keys)
        finally:
            sys.settrace(None)

    unbroken = run(project.apart("unbroken"))
    for limit in random.Random(0).sample(range(1, lines * 9 // 10), 10):
        lines = 0
        broken = project.apart(str(limit))
        with pytest.raises(Interrupted):
            run(broken)
        resumed = broken.run()
        assert (resumed["rows"], resumed["funnel"]) == (unbroken["rows"], unbroken["funnel"])
        assert project.rows(f"{limit}.jsonl") == project.rows("unbroken.jsonl")


@pytest.mark.parametrize(
    "write", ["outcomes.Outcomes.add_parents", "outcomes.Outcomes.add", "spool.Spool.finish"]
)
def test_an_error_between_two_writes_loses_no_row(project, monkeypatch, write):
    project.input([str(n) for n in range(20)])
    project.job(steps=[{"name": "piece", "explode": "[1, 2]"}, {}])

    def fail(_, records):
        if records:
            raise MemoryError

    with monkeypatch.context() as patches, pytest.raises(MemoryError):
        patches.setattr(f"pipeline.store.{write}", fail)
        project.run()
    finishes(project, monkeypatch)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_commits_and_sets_the_exit_code(slow, monkeypatch, number):
    monkeypatch.delenv("_PIPELINE_INLINE")
    process = slow.start("--json")
    slow.wait_for_rows()
    process.send_signal(number)
    stdout, stderr = process.communicate(timeout=20)
    summary = json.loads(stdout)
    assert (process.returncode, summary["state"]) == (128 + number, "stopped")
    assert "Traceback" not in stderr and (slow.run_folder / "report.html").exists()
    monkeypatch.setenv("_PIPELINE_INLINE", "1")
    assert finishes(slow, monkeypatch) >= summary["rows"]["kept"] > 0


def test_a_live_run_can_be_watched_and_exported_but_not_doubled(slow, monkeypatch):
    process = slow.start()
    kept = slow.wait_for_rows()["rows"]["kept"]
    assert slow.cli("export").exit_code == 0 and kept <= len(slow.rows()) < 600
    second = slow.cli("run")
    assert second.exit_code == 1 and "already running" in second.stderr
    process.kill()
    process.wait()
    assert slow.status()["state"] == "stopped" and "killed" in slow.cli("status").stdout
    assert finishes(slow, monkeypatch) >= kept


def test_a_closed_terminal_does_not_end_the_run(slow):
    terminal, its_end = os.openpty()
    slow.job(run={"batch_size": 12})
    process = slow.start(
        "--json", stdout=its_end, stderr=its_end, env=os.environ | {"TERM": "xterm"}
    )
    os.close(its_end)
    shown = b""
    while b"tokens/s" not in shown:  # a Mac's terminal holds little, and then its writer waits
        shown += (more := os.read(terminal, 65536))
        assert more
    os.close(terminal)
    process.send_signal(signal.SIGHUP)
    assert process.wait(30) == 0 and len(slow.rows()) == 600


def test_a_deadline_writes_what_is_done(slow, monkeypatch):
    result = slow.cli("run", "--for", "0.6s", "--json")
    summary = json.loads(result.stdout)
    assert (result.exit_code, summary["state"]) == (3, "stopped")
    assert len(slow.rows()) == summary["rows"]["kept"] == 600 - summary["rows"]["pending"] < 600
    finishes(slow, monkeypatch)


@pytest.mark.parametrize("change", ["write_text('{}')", "unlink()"])
def test_an_input_that_changes_ends_the_run_clearly(project, change):
    path = project.folder / "in.jsonl"
    project.write(
        "m.py", f"import pathlib\ndef f(row):\n    pathlib.Path({str(path)!r}).{change}\n"
    )
    project.input(["a"])
    with pytest.raises(RunError, match=r"in.jsonl (changed|vanished) during the run"):
        project.run(steps=[{}, {"python": "m:f", "name": "f"}])
    project.input(["a"])
    assert project.generated() == 0


@pytest.mark.parametrize("room", [20_000, 250_000, 600_000])
def test_a_full_disk_ends_the_run_clearly(project, monkeypatch, room):
    monkeypatch.delenv("FAKE_LOG")
    project.input([f"row {n}" for n in range(1200)])
    project.job()
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, before[1]))
    try:
        with pytest.raises(RunError, match="Finished rows are safe"):
            pipeline.run(project.file)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    finishes(project, monkeypatch)
