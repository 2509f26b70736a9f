"""How a job scales over Dask workers, and the rate at which the coordinator becomes the limit.

    python -m benchmarks.cluster scaling
    python -m benchmarks.cluster limit

The scheduler and the workers are real processes on loopback. Their engines are fake ones, which
sleep in place of computing.
"""

from __future__ import annotations

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

from tests import fakes
from tests.workers.clusters import Dask

PROMPT = "You write reading questions for students. " * 10 + "Passage {{ _meta.id }}"


def measure(workers: int, rows: int, step_seconds: float) -> tuple[float, float]:
    """Rows a second from the first loaded model to the last commit, and the coordinator's
    CPU seconds for each row."""
    with tempfile.TemporaryDirectory() as name, Dask(folder := Path(name)) as dask:
        for index in range(workers):
            environment = {"_PIPELINE_ENGINE": fakes.ENGINE, "FAKE_STEP_SECONDS": str(step_seconds)}
            dask.add(f"worker-{index}", **environment)
        dask.wait_for_workers()
        job = {
            "model": fakes.fake_model(folder / "model"),
            "input": {"repeat": rows},
            "prompt": PROMPT,
            "output": "out.jsonl",
            "run": {"cluster": dask.address, "batch_size": 32},
        }
        (folder / "job.yaml").write_text(json.dumps(job))
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        command = [
            sys.executable,
            "-m",
            "pipeline",
            "run",
            folder / "job.yaml",
            "--json",
            "--quiet",
        ]
        summary = json.loads(subprocess.check_output(command))
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
    assert summary["rows"]["kept"] == rows
    cpu = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    return rows / summary["seconds"]["generate"], cpu / rows


def main() -> None:
    parser = argparse.ArgumentParser(description=(__doc__ or "").splitlines()[0])
    parser.add_argument("what", choices=["scaling", "limit"])
    print(f"{os.cpu_count()} cores")
    if parser.parse_args().what == "scaling":
        # A step of 0.25 s on a batch of 32 is 64 rows a second, so each run takes half a minute.
        one, eight = (measure(workers, 2000 * workers, 0.25)[0] for workers in (1, 8))
        print(f"1 worker: {one:.1f} rows/s. 8: {eight:.1f} rows/s, {eight / one / 8:.0%} of linear")
    else:
        rate, cpu = measure(workers=4, rows=100_000, step_seconds=0)
        print(f"{rate:,.0f} rows/s. The coordinator took {cpu * 1e6:.0f} us of CPU a row in all")


if __name__ == "__main__":
    main()
