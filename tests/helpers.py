"""A folder for work that outlasts one test, and a way to run a benchmark without importing it."""

import atexit
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]


def scratch() -> Path:
    folder = tempfile.mkdtemp(prefix="pipeline-scratch-")
    atexit.register(shutil.rmtree, folder)
    return Path(folder)


def run_benchmark(name: str, *arguments: str) -> str:
    """What it prints. It must succeed."""
    command = [sys.executable, "-m", f"benchmarks.{name}", *arguments]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout
