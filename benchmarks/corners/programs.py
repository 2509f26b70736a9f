"""What is timed: a Python process, in a new folder that holds its input and its job."""

import json
import math
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from benchmarks.corners import inputs
from tests.fakes import ENGINE
from tests.helpers import scratch

PIPELINE = ["-m", "pipeline"]
FRESH_SECONDS = 30  # a machine's speed drifts within minutes


@dataclass(frozen=True)
class Program:
    label: str = field(repr=False)  # so that two with the same work have the same repr
    arguments: Sequence[str]  # of Python
    source: inputs.Writer = inputs.jsonl
    job: dict[str, Any] = field(default_factory=dict)
    after: Sequence[Sequence[str]] = ()  # the arguments of what runs first, and is not timed
    has_real_engine: bool = False


def command(
    label: str,
    words: str,
    job: dict[str, Any],
    source: inputs.Writer = inputs.jsonl,
    **rest: Any,
) -> Program:
    """`words` follow `pipeline`, and may name the job as job.yaml."""
    return Program(label, [*PIPELINE, *words.split()], source, job, **rest)


def call(function: str, *arguments: str) -> list[str]:
    """The arguments that make Python call a function of `scripts.py`."""
    return ["-c", f"from benchmarks.corners import scripts; scripts.{function}(*{arguments!r})"]


class Round:
    """Many corners have the same peer, so a time is used again while it is fresh."""

    def __init__(self, counts_cpu: bool) -> None:
        self._clock = _cpu_seconds if counts_cpu else time.perf_counter
        self._taken: dict[tuple[str, int], tuple[float, float]] = {}  # when, and the seconds

    def seconds(self, program: Program, size: int) -> float:
        key = repr(program), size
        when, seconds = self._taken.get(key, (-math.inf, 0.0))
        if time.monotonic() - when > FRESH_SECONDS:
            seconds = self._measure(program, size)
            self._taken[key] = time.monotonic(), seconds
        return seconds

    def _measure(self, program: Program, size: int) -> float:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            prepare(program, size, folder)
            started = self._clock()
            _run(program, program.arguments, folder)
            return self._clock() - started


def prepare(program: Program, size: int, folder: Path) -> None:
    files, source = _written(program.source, size)
    shutil.copytree(files, folder, dirs_exist_ok=True)
    shutil.copyfile(Path(__file__).with_name("functions.py"), folder / "functions.py")
    job = {"input": source, "output": "out.jsonl", **program.job}
    (folder / "job.yaml").write_text(json.dumps(job))
    for arguments in program.after:
        _run(program, arguments, folder)


@cache
def _written(source: inputs.Writer, size: int) -> tuple[Path, object]:
    folder = scratch()
    return folder, source(folder, size)


def _run(program: Program, arguments: Sequence[str], folder: Path) -> None:
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    if not program.has_real_engine:
        environment["_PIPELINE_ENGINE"] = ENGINE
    done = subprocess.run(
        [sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(f"{' '.join(arguments)} failed:\n{done.stderr}")


def _cpu_seconds() -> float:
    """Of every process that has ended, with those that it waited for."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
