"""How many cores this process may really use."""

import math
import os
import sys
from contextlib import suppress
from pathlib import Path

# A container's quota and its period, in cgroup versions 2 and 1.
_QUOTAS = [["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]]


def usable(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    if sys.platform != "linux":
        return os.cpu_count() or 1
    counts = [len(os.sched_getaffinity(0))]
    for names in _QUOTAS:
        with suppress(OSError, ValueError):  # no limit is "max" in one version and -1 in the other
            quota, period = (int(x) for name in names for x in (cgroup / name).read_text().split())
            counts += [math.ceil(quota / period)] * (quota > 0)
    return min(counts)
