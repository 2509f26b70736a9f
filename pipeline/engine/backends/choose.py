"""Picks a model's backend."""

import importlib.util
import os
import sys

from pipeline.engine.backends.base import Backend
from pipeline.engine.backends.metal.backend import MetalBackend
from pipeline.engine.device import on_cpu, on_metal
from pipeline.feedback.errors import Tell


def backend_for(free_bytes: int, warn: Tell, gpu_fault: bool = False) -> Backend:
    if on_metal():
        return MetalBackend(free_bytes, warn, gpu_fault)
    wanted = on_cpu() and os.environ.get("PIPELINE_CPU_KERNELS") != "0"
    if wanted and sys.platform == "linux" and importlib.util.find_spec("numba"):
        from pipeline.engine.backends.cpu.backend import CpuBackend  # numba is slow to import

        return CpuBackend(free_bytes)
    return Backend(free_bytes)
