"""What MLX runs on, how much of its memory the engine may use, and how much it does."""

import contextlib
import resource
import sys
from pathlib import Path

import mlx.core as mx
import psutil

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_HELD_OVER_USED = 1.2  # freed buffers are kept for reuse until they add this much to the peak
_WIRED_LAST = 32 << 20  # bytes; more than Metal adds to the weights by rounding their sizes up

_most_held = 0  # on a GPU, by MLX's buffers in use and freed ones together
_ballast: list[mx.array] = []


def on_cpu() -> bool:
    return mx.default_device() == mx.cpu


def on_metal() -> bool:
    return not on_cpu() and mx.metal.is_available()


def capacity() -> int:
    """What the GPU recommends using, or the memory of the machine or its container."""
    if not on_cpu():
        info = mx.device_info()
        size = info.get("max_recommended_working_set_size") or info.get("total_memory")
        if size:
            return int(size)
    sizes = [psutil.virtual_memory().total]
    for path in _CGROUP_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            sizes.append(int(Path(path).read_text()))
    return min(sizes)


def claim_memory(memory: int | float | None) -> int:
    """Turn `run.memory` into bytes, and tell MLX."""
    if memory is None:
        memory = 0.6 if on_cpu() else 0.9  # a GPU's figure already leaves room for the system
    budget = int(memory * capacity()) if isinstance(memory, float) else memory
    if on_cpu():
        mx.set_cache_limit(budget // 25)
        return budget
    # MLX then frees cached buffers, and stops running layers ahead, before it exceeds this.
    mx.set_memory_limit(budget)
    return budget


def wire(weights: list[mx.array]) -> None:
    """Read these into memory that macOS cannot page out, if nothing else is loaded.

    Wired buffers that come and go can panic a Mac's kernel, and MLX wires whatever fits under its
    limit. So the limit is the weights' size. The smallest of them come last, and may not all fit.
    What room is left then goes to buffers that are never used or freed.
    """
    if not on_metal() or mx.get_active_memory() > _WIRED_LAST:
        return
    unread = sorted(weights, key=lambda array: array.nbytes)
    total = left = sum(array.nbytes for array in unread)
    while left - unread[-1].nbytes >= _WIRED_LAST:
        left -= unread[-1].nbytes
        mx.eval(unread.pop())
    mx.synchronize()
    mx.clear_cache()
    mx.set_wired_limit(total)
    largest = min(unread[-1].nbytes, _WIRED_LAST)
    _ballast[:] = [mx.zeros(1 << n, mx.uint8) for n in reversed(range(largest.bit_length()))]
    for array in (*reversed(unread), *_ballast):
        mx.eval(array)


def unwire() -> None:
    if on_metal():
        mx.synchronize()
        mx.set_wired_limit(0)
        _ballast.clear()


def begin_steps() -> None:
    """Forget what loading held, so that `limit_freed_buffers` goes by the steps alone."""
    peak_memory()
    mx.clear_cache()
    mx.reset_peak_memory()


def limit_freed_buffers(budget: int) -> None:
    """MLX reuses a freed buffer only for one of the same size, and would keep the rest for ever.

    A limit on the cache alone could be less than a step needs, and then every step would allocate.
    """
    if not on_cpu():
        peak_memory()
        most_used = max(mx.get_peak_memory(), mx.get_active_memory())
        mx.set_memory_limit(min(int(_HELD_OVER_USED * most_used), budget))


def memory_used() -> int:
    return psutil.Process().memory_info().rss if on_cpu() else mx.get_active_memory()


def peak_memory() -> int:
    """The most that the engine has held. On a GPU, that includes freed buffers kept for reuse."""
    global _most_held
    if not on_cpu():
        held = mx.get_active_memory() + mx.get_cache_memory()
        _most_held = max(_most_held, held, mx.get_peak_memory())
        return _most_held
    # Linux carries a parent's getrusage figure across exec, so ask for this process's own.
    with contextlib.suppress(OSError, IndexError):
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    most = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return most if sys.platform == "darwin" else most * 1024
