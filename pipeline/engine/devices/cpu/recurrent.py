"""The kernels of a linear-attention layer: its short convolution, and the gated delta rule."""

import numpy as np

from pipeline.engine.devices.cpu.jit import kernel, loose, pointer
from pipeline.engine.devices.cpu.threads import claim, parallel

_BAND = 32  # rows of a head's state, which stay in cache while all the tokens pass


@kernel
def convolve(team: np.ndarray, x: np.ndarray, taps: np.ndarray, out: np.ndarray) -> None:
    """Each channel of x, (rows, length, channels), with its own column of `taps`."""
    parallel(team, _convolve, (team, x, taps, out))


@loose
def _convolve(_: int, team: np.ndarray, x: np.ndarray, taps: np.ndarray, out: np.ndarray) -> None:
    rows, length, channels = out.shape
    while True:
        row, token = divmod(claim(team), length)
        if row >= rows:
            return
        target = pointer(out, (row * length + token) * channels)
        for i in range(channels):
            target[i] = 0
        for tap in range(len(taps)):
            source = pointer(x, (row * x.shape[1] + token + tap) * channels)
            for i in range(channels):
                target[i] += source[i] * taps[tap, i]


@kernel
def gated_delta(
    team: np.ndarray, q: np.ndarray, k: np.ndarray, v: np.ndarray, decay: np.ndarray,
    beta: np.ndarray, before: np.ndarray, after: np.ndarray, out: np.ndarray,
) -> None:  # fmt: skip
    """Inputs are (rows, length, heads, ...), and states (rows, heads, value size, key size)."""
    parallel(team, _gated_delta, (team, q, k, v, decay, beta, before, after, out))


@loose
def _gated_delta(
    _: int, team: np.ndarray, q: np.ndarray, k: np.ndarray, v: np.ndarray, decay: np.ndarray,
    beta: np.ndarray, before: np.ndarray, after: np.ndarray, out: np.ndarray,
) -> None:  # fmt: skip
    (rows, length, heads, width), (_, _, key_heads, depth) = v.shape, k.shape
    while True:
        index, band = divmod(claim(team), -(-width // _BAND))
        row, head = divmod(index, heads)
        if row >= rows:
            return
        for token in range(length):
            at = ((row * length + token) * key_heads + head // (heads // key_heads)) * depth
            key, query = pointer(k, at), pointer(q, at)
            kept, rate = decay[row, token, head], beta[row, token, head]
            for line in range(band * _BAND, min(band * _BAND + _BAND, width)):
                new = pointer(after, (index * width + line) * depth)
                if token == 0:
                    old = pointer(before, (index * width + line) * depth)
                    for i in range(depth):
                        new[i] = old[i]
                recalled = answer = np.float32(0)
                for i in range(depth):
                    recalled += new[i] * key[i]
                delta = (v[row, token, head, line] - kept * recalled) * rate
                for i in range(depth):
                    new[i] = cell = new[i] * kept + key[i] * delta
                    answer += cell * query[i]
                out[row, token, head, line] = answer
