"""The computer: its name, for reports and for the keys of its measurements, and its cores."""

import math
import os
import platform
import subprocess
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

from pipeline.feedback.wording import size

# A container's quota and its period, in cgroup versions 2 and 1.
_QUOTAS = [["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]]


@cache
def description() -> str:
    """The macOS version is part of it, since each brings its own Metal compiler."""
    system = f"macOS {mac}" if (mac := platform.mac_ver()[0]) else platform.system()
    return f"{_chip()}, {os.cpu_count()} cores, {size(psutil.virtual_memory().total)}, {system}"


def _chip() -> str:
    if platform.system() == "Darwin":
        query = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
        return subprocess.run(query, capture_output=True, text=True).stdout.strip()
    with suppress(OSError, StopIteration), Path("/proc/cpuinfo").open() as lines:
        return next(x for x in lines if x.startswith("model name")).partition(":")[2].strip()
    return platform.machine()


def usable_cores(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """How many cores this process may really use."""
    if sys.platform != "linux":
        return os.cpu_count() or 1
    counts = [len(os.sched_getaffinity(0))]
    for names in _QUOTAS:
        with suppress(OSError, ValueError):  # no limit is "max" in one version and -1 in the other
            quota, period = (int(x) for name in names for x in (cgroup / name).read_text().split())
            if quota > 0:
                counts.append(math.ceil(quota / period))
    return min(counts)
