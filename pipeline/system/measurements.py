"""Measurements of this machine, kept between runs. Losing one only costs measuring it again."""

import contextlib
import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from pipeline.system import machine
from pipeline.system.folders import cache_folder

VERSION = 3  # raise it with any change that could give a measurement another result

T = TypeVar("T")


def folder() -> Path:
    return cache_folder() / "measurements"


def _path(subject: object) -> Path:
    name = hashlib.sha256(repr([VERSION, subject, machine.description()]).encode()).hexdigest()[:24]
    return folder() / f"{name}.json"


def measure_once(subject: object, measure: Callable[[], T]) -> T:
    """The JSON result of `measure`, taken once for each subject and machine."""
    with contextlib.suppress(OSError, ValueError):
        return json.loads(_path(subject).read_text())
    record(subject, result := measure())
    return result


def record(subject: object, result: object) -> None:
    with contextlib.suppress(OSError):
        folder().mkdir(parents=True, exist_ok=True)
        _path(subject).write_text(json.dumps(result))
