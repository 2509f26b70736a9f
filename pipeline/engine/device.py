"""How much memory the engine may use, and how much it does."""

import contextlib
import resource
import sys
from pathlib import Path

import mlx.core as mx
import psutil

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def on_cpu() -> bool:
    return mx.default_device() == mx.cpu


def on_metal() -> bool:
    return not on_cpu() and mx.metal.is_available()


def capacity() -> int:
    """What the GPU recommends using, or the memory of the machine or its container."""
    if not on_cpu():
        info = mx.device_info()
        if size := info.get("max_recommended_working_set_size") or info.get("total_memory"):
            return int(size)
    sizes = [psutil.virtual_memory().total]
    for path in _CGROUP_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            sizes.append(int(Path(path).read_text()))
    return min(sizes)


def claim(memory: int | float | None) -> int:
    """Turn `run.memory` into bytes, and tell MLX."""
    if memory is None:
        memory = 0.6 if on_cpu() else 0.9  # a GPU's figure already leaves room for the system
    budget = int(memory * capacity()) if isinstance(memory, float) else memory
    if on_cpu():
        mx.set_cache_limit(budget // 25)
        return budget
    # MLX then frees cached buffers, and stops running layers ahead, before it exceeds this.
    mx.set_memory_limit(budget)
    if on_metal():
        # Unwired weights get paged out between steps, but wiring nearly all RAM can panic a Mac.
        mx.set_wired_limit(min(budget, int(capacity() * 0.9)))
    return budget


def used() -> int:
    return psutil.Process().memory_info().rss if on_cpu() else mx.get_active_memory()


def peak() -> int:
    if not on_cpu():
        return mx.get_peak_memory()
    # Linux carries a parent's getrusage figure across exec, so ask for this process's own.
    with contextlib.suppress(OSError, IndexError):
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    most = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return most if sys.platform == "darwin" else most * 1024
