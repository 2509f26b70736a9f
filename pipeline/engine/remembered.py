"""Measurements of this machine, kept between runs. Losing one only costs measuring it again."""

import contextlib
import hashlib
import json
import os
import platform
import subprocess
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import TypeVar

import psutil

from pipeline.folders import cache_folder

VERSION = 2  # raise it with any change that could give a measurement another result

T = TypeVar("T")


@cache
def chip() -> str:
    if platform.system() == "Darwin":
        query = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
        return subprocess.run(query, capture_output=True, text=True).stdout.strip()
    with contextlib.suppress(OSError, StopIteration), Path("/proc/cpuinfo").open() as lines:
        return next(x for x in lines if x.startswith("model name")).partition(":")[2].strip()
    return platform.machine()


def folder() -> Path:
    return cache_folder() / "measurements"


def _path(subject: object) -> Path:
    # A new macOS brings a new Metal compiler.
    machine = chip(), os.cpu_count(), psutil.virtual_memory().total, platform.mac_ver()[0]
    name = hashlib.sha256(repr([VERSION, subject, machine]).encode()).hexdigest()[:24]
    return folder() / f"{name}.json"


def remembered(subject: object, measure: Callable[[], T]) -> T:
    """The JSON result of `measure`, taken once for each subject and machine."""
    with contextlib.suppress(OSError, ValueError):
        return json.loads(_path(subject).read_text())
    remember(subject, result := measure())
    return result


def remember(subject: object, result: object) -> None:
    with contextlib.suppress(OSError):
        folder().mkdir(parents=True, exist_ok=True)
        _path(subject).write_text(json.dumps(result))
