"""All the help that MLX needs on a Linux CPU. A GPU, and so every Mac, uses none of it.

`blas` speeds up MLX's own products. The rest replaces its scalar, single-threaded kernels with
numba ones, which PIPELINE_CPU_KERNELS=0 turns off. From the top down:

- `device` puts `layers` and `functions` in place of mlx-lm's, and brings `pages` and `sampler`.
- `weights` packs a layer for `matmul` or `quantized`. The other kernels are `paged_attention`,
  `array_attention`, `elementwise` and `recurrent`.
- Both attention kernels build on `attention`, and `arrays` converts between MLX and NumPy.
- Kernels are written with `simd`, `codes` and `dots`, run on `threads`, and compiled by `jit`.
"""
