"""Picks a model's device."""

import importlib.util
import os
import sys

from pipeline.engine.devices.base import Device
from pipeline.engine.devices.metal.device import MetalDevice
from pipeline.engine.hardware import on_cpu, on_metal
from pipeline.feedback.notices import Tell


def device_for(free_bytes: int, warn: Tell, gpu_fault: bool = False) -> Device:
    if on_metal():
        return MetalDevice(free_bytes, warn, gpu_fault)
    wanted = on_cpu() and os.environ.get("PIPELINE_CPU_KERNELS") != "0"
    if wanted and sys.platform == "linux" and importlib.util.find_spec("numba"):
        from pipeline.engine.devices.cpu.device import CpuDevice  # numba is slow to import

        return CpuDevice(free_bytes)
    return Device(free_bytes)
