"""The inference engine, and the only package that imports MLX. Start at `step_loop.py`."""

from pipeline.engine.devices.cpu import blas
from pipeline.engine.model import compatibility

blas.load()  # has no effect once MLX is imported, so it comes before any module here
compatibility.check()
