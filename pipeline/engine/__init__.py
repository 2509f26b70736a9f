"""The batched generator. The only package that imports MLX; `generator.py` is the place to start."""

from pipeline.engine.cpu import blas

blas.load()  # has no effect once MLX is imported, so it comes before any module here
