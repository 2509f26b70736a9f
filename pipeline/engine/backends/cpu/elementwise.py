"""RMS norm, SwiGLU and RoPE over contiguous float32 arrays."""

import numpy as np
from numba import prange

from pipeline.engine.backends.cpu.simd import LANES, exp, kernel, load, splat, store


@kernel(parallel=True, fastmath=True)
def rms_norm(x: np.ndarray, weight: np.ndarray, eps: float, out: np.ndarray) -> None:
    rows, width = x.shape
    for row in prange(rows):
        total = np.float32(0)
        for i in range(width):
            total += x[row, i] * x[row, i]
        scale = np.float32(1 / np.sqrt(total / width + eps))
        for i in range(width):
            out[row, i] = x[row, i] * scale * weight[i]


@kernel(parallel=True)
def swiglu(gate: np.ndarray, x: np.ndarray, out: np.ndarray) -> None:
    whole = len(x) // LANES
    for index in prange(whole):
        at = np.int64(index) * LANES
        g = load(gate, at)
        store(out, at, g / (splat(1) + exp(splat(0) - g)) * load(x, at))
    for i in range(whole * LANES, len(x)):
        out[i] = gate[i] / (1 + np.exp(-gate[i])) * x[i]


@kernel(parallel=True, fastmath=True)
def rope(x: np.ndarray, cos: np.ndarray, sin: np.ndarray, out: np.ndarray) -> None:
    """Rotate the two halves of each head of x, (tokens, heads, width), by its token's angles."""
    tokens, heads, width = x.shape
    half = cos.shape[1]
    for token in prange(tokens):
        for head in range(heads):
            for i in range(half):
                a, b = x[token, head, i], x[token, head, half + i]
                out[token, head, i] = a * cos[token, i] - b * sin[token, i]
                out[token, head, half + i] = a * sin[token, i] + b * cos[token, i]
            for i in range(2 * half, width):
                out[token, head, i] = x[token, head, i]
