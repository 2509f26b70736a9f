"""All the help that MLX needs on a Linux CPU. A GPU, and so every Mac, uses none of it.

`blas` speeds up MLX's own products. The rest replaces its scalar, single-threaded kernels with
numba ones, which PIPELINE_CPU_KERNELS=0 turns off.
"""

import importlib.util
import os
import sys


def kernels_enabled() -> bool:
    import mlx.core as mx

    return (
        sys.platform == "linux"
        and mx.default_device() == mx.cpu
        and os.environ.get("PIPELINE_CPU_KERNELS") != "0"
        and importlib.util.find_spec("numba") is not None
    )
