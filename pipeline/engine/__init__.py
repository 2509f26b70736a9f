"""The batched generator, and the only package that imports MLX. Start at `generator.py`."""

from pipeline.engine.backends.cpu import blas
from pipeline.engine.model import compatibility

blas.load()  # has no effect once MLX is imported, so it comes before any module here
compatibility.check()
