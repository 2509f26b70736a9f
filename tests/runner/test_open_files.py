"""A Mac starts a program with room for 256 open files. Here there is less, and fewer workers."""

import os
import resource
import subprocess
import sys
import threading
from contextlib import closing

import pytest

from pipeline.system import open_files
from tests.conftest import ROOT
from tests.servers.mock import MockServer, echo

LIMIT = 24
LIMITED = f"""
import resource, sys, pipeline.cli
hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
resource.setrlimit(resource.RLIMIT_NOFILE, ({LIMIT}, hard))
"""
WAIT_FOR_ALL = """
import os, time
def step(row):
    open(f"begun/{row['prompt']}", "w").close()
    while len(os.listdir("begun")) < 8:
        time.sleep(0.05)
"""


def run_limited(project, statement):
    command = [sys.executable, "-c", LIMITED + statement]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    subprocess.run(command, cwd=project.folder, env=environment, check=True, timeout=90)


def test_a_call_from_python_has_room_for_all_its_workers(project):
    project.write("tools.py", WAIT_FOR_ALL)
    (project.folder / "begun").mkdir()
    project.input(map(str, range(8)))
    project.job(steps=[{"name": "result", "python": "tools:step", "concurrency": 8}])
    run_limited(project, "pipeline.run('job.yaml')")
    assert len(project.rows()) == 8


def test_a_command_has_room_for_all_its_connections(project):
    together = threading.Barrier(LIMIT, timeout=30)

    def reply(body):
        together.wait()
        return echo(body)

    with closing(MockServer()) as server:
        server.reply = reply
        project.input(map(str, range(LIMIT)))
        project.job(model=server.model | {"concurrency": LIMIT})
        run_limited(project, f"pipeline.cli.main(['preview', 'job.yaml', '--rows={LIMIT}'])")
    assert len(server.bodies) == LIMIT and not together.broken


@pytest.mark.parametrize(
    ("soft", "hard", "raised"),
    [
        (256, resource.RLIM_INFINITY, [10_240]),
        (256, 4096, [4096]),
        (50_000, 90_000, []),
        (resource.RLIM_INFINITY, resource.RLIM_INFINITY, []),
    ],
)
def test_the_limit_rises_as_far_as_it_may_and_never_falls(monkeypatch, soft, hard, raised):
    limits = []
    monkeypatch.setattr(resource, "getrlimit", lambda _: (soft, hard))
    monkeypatch.setattr(resource, "setrlimit", lambda _, pair: limits.append(pair))
    open_files.raise_limit()
    assert limits == [(each, hard) for each in raised]
