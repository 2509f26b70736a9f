"""A project folder with a fake model, for tests of whole jobs."""

import atexit
import copy
import gc
import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pytest
from click.testing import CliRunner
from huggingface_hub.constants import HF_HOME

import pipeline
from pipeline.cli import main
from tests import fakes

# Tests run side by side, and idle threads that spin would take another's core.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("MKL_NUM_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ["MLX_ENABLE_TF32"] = "0"  # on a GPU, float32 results are compared too closely
# MLX wakes a thread for each operation. Under Linux's batch policy that preempts no other thread.
with suppress(AttributeError, OSError):
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

# Tests and the processes that they start get measurements, verdicts and a queue of their own. A
# fixture would be too late, since importing the engine measures. Models stay where they are, as do
# the CPU kernels, which are kept beside their source.
_FOLDERS = tempfile.mkdtemp(prefix="pipeline-tests-")
atexit.register(shutil.rmtree, _FOLDERS, ignore_errors=True)
os.environ["HF_HOME"] = HF_HOME
os.environ["XDG_CACHE_HOME"] = f"{_FOLDERS}/cache"
os.environ["XDG_STATE_HOME"] = f"{_FOLDERS}/state"

ROOT = Path(__file__).parents[1]


def pytest_collection_finish():
    """The libraries imported so far are millions of objects, which each collection would scan."""
    gc.freeze()


class Project:
    def __init__(self, folder):
        self.folder, self.file = folder, folder / "job.yaml"
        self.log = folder / "engine.log"
        self.run_folder = folder / "out" / "rows.run"
        self.keys = {"model": "./model", "input": "in.jsonl", "output": "out/rows.jsonl"}
        self.processes = []
        fakes.fake_model(folder / "model")

    def write(self, name, text):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_text(text, encoding="utf-8")

    def input(self, rows, name="in.jsonl"):
        """Rows are mappings, or the text of a `prompt`."""
        rows = [{"prompt": row} if isinstance(row, str) else row for row in rows]
        self.write(name, "".join(json.dumps(row) + "\n" for row in rows))

    def job(self, **keys):
        """Change the job file. None takes a key out."""
        self.keys = {key: value for key, value in (self.keys | keys).items() if value is not None}
        self.file.write_text(json.dumps(self.keys, indent=1))

    def run(self, *, fresh=False, retry_failed=False, **keys):
        self.job(**keys)
        return pipeline.run(self.file, fresh=fresh, retry_failed=retry_failed)

    def apart(self, name):
        """Another job file in the same folder, which has none of this one's answers."""
        other = copy.copy(self)
        other.file = self.folder / f"{name}.yaml"
        other.job(output=f"{name}.jsonl")
        return other

    def shipped(self, name):
        """A copy of a job in `jobs/`. The job itself would bring along the user's checkpoint."""
        for folder in "jobs", "data":
            shutil.copytree(ROOT / folder, self.folder / folder, dirs_exist_ok=True)
        return self.folder / "jobs" / f"{name}.yaml"

    def generated(self, **keys):
        return self.run(**keys)["requests"]["generated"]

    def cli(self, command, *arguments, **options):
        arguments = [command, str(self.file), *arguments]
        return CliRunner().invoke(main, arguments, catch_exceptions=False, **options)

    def start(self, *arguments, **options):
        """`pipeline run` as a process of its own."""
        command = [sys.executable, "-m", "pipeline", "run", str(self.file), *arguments]
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        self.processes.append(subprocess.Popen(command, cwd=ROOT, **streams | options))
        return self.processes[-1]

    def status(self):
        return json.loads(self.cli("status", "--json").stdout)

    def wait_for_rows(self, count=1):
        end = time.monotonic() + 60
        while (found := self.status())["state"] != "running" or found["rows"]["kept"] < count:
            assert time.monotonic() < end and self.processes[-1].poll() is None
            time.sleep(0.1)
        return found

    def rows(self, name="out/rows.jsonl"):
        return [json.loads(line) for line in (self.folder / name).read_bytes().splitlines()]

    def column(self, name):
        return [row[name] for row in self.rows()]

    def rejected(self):
        return self.rows("out/rows.run/rejected.jsonl")

    def requests(self):
        return fakes.read_log(self.log)

    def prompts(self):
        return [request["messages"][-1]["content"] for request in self.requests()]


@pytest.fixture
def project(tmp_path, monkeypatch):
    project = Project(tmp_path)
    monkeypatch.setenv("_PIPELINE_ENGINE", fakes.ENGINE)
    monkeypatch.setenv("_PIPELINE_INLINE", "1")
    monkeypatch.setenv("FAKE_LOG", str(project.log))
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield project
    for process in project.processes:
        with process:
            process.kill()


@pytest.fixture
def never_twice(monkeypatch):
    """The fake engine numbers its answers, so one that is generated again shows."""
    answer, numbers = fakes.answer, itertools.count()

    def numbered(request, *budget):
        made = answer(request, *budget)
        return made if made.error else replace(made, text=f"{made.text} no{next(numbers)}")

    monkeypatch.setattr(fakes, "answer", numbered)


@pytest.fixture
def submitted(monkeypatch):
    """Every block of requests that the fake engine is given in this process."""
    blocks, submit = [], fakes.FakeEngine.submit

    def record(engine, requests):
        blocks.append(requests)
        submit(engine, requests)

    monkeypatch.setattr(fakes.FakeEngine, "submit", record)
    return blocks
