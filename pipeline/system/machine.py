"""Names the computer, for reports and for the keys of its measurements."""

import contextlib
import os
import platform
import subprocess
from functools import cache
from pathlib import Path

import psutil

from pipeline.feedback.wording import size


@cache
def description() -> str:
    """The macOS version is part of it, since each brings its own Metal compiler."""
    system = f"macOS {mac}" if (mac := platform.mac_ver()[0]) else platform.system()
    return f"{_chip()}, {os.cpu_count()} cores, {size(psutil.virtual_memory().total)}, {system}"


def _chip() -> str:
    if platform.system() == "Darwin":
        query = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
        return subprocess.run(query, capture_output=True, text=True).stdout.strip()
    with contextlib.suppress(OSError, StopIteration), Path("/proc/cpuinfo").open() as lines:
        return next(x for x in lines if x.startswith("model name")).partition(":")[2].strip()
    return platform.machine()
