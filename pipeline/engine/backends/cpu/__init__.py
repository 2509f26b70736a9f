"""All the help that MLX needs on a Linux CPU. A GPU, and so every Mac, uses none of it.

`blas` speeds up MLX's own products. The rest replaces its scalar, single-threaded kernels with
numba ones, which PIPELINE_CPU_KERNELS=0 turns off.
"""
