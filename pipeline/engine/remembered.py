"""Measurements of this machine, kept between runs. Losing one only costs measuring it again."""

import contextlib
import hashlib
import json
import os
import platform
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import psutil

from pipeline.folders import cache_folder


@cache
def _machine() -> list[Any]:
    processor = platform.processor()
    with contextlib.suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        processor = next((line for line in lines if line.startswith("model name")), processor)
    return [platform.machine(), processor, os.cpu_count(), psutil.virtual_memory().total]


def remembered(subject: Any, measure: Callable[[], Any]) -> Any:
    """The JSON result of `measure`, taken once for each subject and machine."""
    name = hashlib.sha256(repr([subject, _machine()]).encode()).hexdigest()[:24]
    folder = cache_folder() / "measurements"
    path = folder / f"{name}.json"
    with contextlib.suppress(OSError, ValueError):
        return json.loads(path.read_text())
    result = measure()
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(result))
    return result
