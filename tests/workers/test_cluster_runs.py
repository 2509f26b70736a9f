"""A whole job on a cluster, from the command line."""

import json
import shutil
import subprocess
import sys

from click.testing import CliRunner

import pipeline
from pipeline.cli import main
from pipeline.job import load_job
from tests.fakes import fake_model, read_log
from tests.workers.clusters import Dask
from tests.workers.helpers import wait_for

ROWS = 600


def test_a_job_survives_its_coordinator_and_scheduler_and_ends_on_one_machine(tmp_path, log):
    file = tmp_path / "job.yaml"
    job = {"model": fake_model(tmp_path / "model"), "input": {"repeat": ROWS}, "prompt": "Hello"}
    file.write_text(json.dumps({**job, "sampling": {"temperature": 1}, "output": "out.jsonl"}))
    pipeline.run(load_job(file, ["input.limit=50"]))
    command = [sys.executable, "-m", "pipeline"]

    def kept():
        status = CliRunner().invoke(main, ["status", str(file), "--json"])
        return json.loads(status.stdout)["rows"]["kept"]

    def run_until(address, rows):
        options = [f"--set=run.cluster={address}", "--set=run.batch_size=2", "--json", "--quiet"]
        run = subprocess.Popen([*command, "run", file, *options], stdout=subprocess.PIPE)
        wait_for(lambda: kept() > rows)
        return run

    with Dask(tmp_path) as dask:
        for name in ("one", "two"):
            dask.add(name, FAKE_STEP_SECONDS="0.05")
        with run_until(dask.address, 50) as run:
            run.kill()
        with run_until(dask.address, committed := kept()) as run:
            dask.kill("scheduler")
            lost = json.loads(run.stdout.read())
    assert run.returncode == 1 and "scheduler" in lost["error"]
    assert committed < lost["rows"]["kept"] < ROWS

    log.unlink()
    pipeline.run(file)
    assert len(read_log(log)) == ROWS - lost["rows"]["kept"]
    unbroken = load_job(shutil.copy(file, file.with_stem("unbroken")), ["output=unbroken.jsonl"])
    assert pipeline.run(unbroken)["requests"]["generated"] == ROWS
    assert (tmp_path / "out.jsonl").read_text() == (tmp_path / "unbroken.jsonl").read_text()
