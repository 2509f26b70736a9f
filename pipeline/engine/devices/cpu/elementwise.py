"""The kernels that treat each token alone, over contiguous float32 arrays."""

import numpy as np

from pipeline.engine.devices.cpu.jit import kernel, loose, pointer, routine
from pipeline.engine.devices.cpu.simd import (
    LANES,
    LOG2_E,
    exp2,
    fma,
    load,
    maximum,
    minimum,
    splat,
    store,
)
from pipeline.engine.devices.cpu.threads import claim_range, parallel

_TASK = 8192  # floats


@kernel
def rms_norm(
    team: np.ndarray, x: np.ndarray, weight: np.ndarray, eps: float, out: np.ndarray
) -> None:
    parallel(team, _rms_norm, (team, x, weight, eps, out))


@loose
def _rms_norm(
    _: int, team: np.ndarray, x: np.ndarray, weight: np.ndarray, eps: float, out: np.ndarray
) -> None:
    rows, width = x.shape
    while True:
        first, last = claim_range(team, rows, _TASK // width + 1)
        if first >= last:
            return
        for row in range(first, last):
            source, target, total = (
                pointer(x, row * width),
                pointer(out, row * width),
                np.float32(0),
            )
            for i in range(width):
                total += source[i] * source[i]
            scale = np.float32(1 / np.sqrt(total / width + eps))
            for i in range(width):
                target[i] = source[i] * scale * weight[i]


@kernel
def gated(
    team: np.ndarray, gate: np.ndarray, x: np.ndarray, curve: tuple[float, ...], out: np.ndarray
) -> None:
    """g * sigmoid(linear * g + cubic * g**3) * (x + shift), over whole vectors.

    `curve` is those three numbers and a limit, which x is held within and the gate below.
    """
    parallel(team, _gated, (team, gate, x, curve, out))


@routine
def _gated(
    _: int, team: np.ndarray, gate: np.ndarray, x: np.ndarray, curve: tuple[float, ...],
    out: np.ndarray,
) -> None:  # fmt: skip
    linear, cubic = splat(-LOG2_E * curve[0]), splat(-LOG2_E * curve[1])
    shift, high, low = splat(curve[2]), splat(curve[3]), splat(-curve[3])
    while True:
        first, last = claim_range(team, len(x), _TASK)
        if first >= last:
            return
        for at in range(first, last, LANES):
            g, value = minimum(high, load(gate, at)), maximum(low, minimum(high, load(x, at)))
            store(out, at, g / (splat(1.0) + exp2(g * fma(g * g, cubic, linear))) * (value + shift))


@kernel
def rope(
    team: np.ndarray, x: np.ndarray, cos: np.ndarray, sin: np.ndarray, out: np.ndarray
) -> None:
    """Rotate the two halves of each head of x, (tokens, heads, width), by its token's angles."""
    parallel(team, _rope, (team, x, cos, sin, out))


@routine
def _rope(
    _: int, team: np.ndarray, x: np.ndarray, cos: np.ndarray, sin: np.ndarray, out: np.ndarray
) -> None:
    (tokens, heads, width), half = x.shape, cos.shape[1]
    while True:
        first, last = claim_range(team, tokens, _TASK // (heads * width) + 1)
        if first >= last:
            return
        for token in range(first, last):
            c, s = pointer(cos, token * half), pointer(sin, token * half)
            for at in range(token * heads * width, (token + 1) * heads * width, width):
                a, b, target = pointer(x, at), pointer(x, at + half), pointer(out, at)
                whole = half // LANES * LANES
                for i in range(0, whole, LANES):
                    store(target, i, load(a, i) * load(c, i) - load(b, i) * load(s, i))
                    store(target, half + i, load(a, i) * load(s, i) + load(b, i) * load(c, i))
                for i in range(whole, half):
                    target[i], target[half + i] = (
                        a[i] * c[i] - b[i] * s[i],
                        a[i] * s[i] + b[i] * c[i],
                    )
                for i in range(2 * half, width):
                    target[i] = a[i]
