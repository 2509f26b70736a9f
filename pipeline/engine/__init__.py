"""The batched generator, and the only package that imports MLX. Start at `generator.py`."""

from pipeline.engine import compatibility
from pipeline.engine.cpu import blas

blas.load()  # has no effect once MLX is imported, so it comes before any module here
compatibility.check()
