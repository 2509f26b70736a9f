"""What a step costs on this device, by its number of tokens."""

import numpy as np

Curve = list[tuple[int, float]]  # seconds by tokens in a pass, at a short context

TILE = 32  # Metal multiplies this many tokens at a time, and a part of a tile costs a whole one


class StepCosts:
    """A curve measured at load, corrected by the run's own steps."""

    def __init__(self, curve: Curve) -> None:
        times = dict(curve)
        # Where cost comes in steps, the first token of a tile pays for most of it.
        full, over, twice = (times.get(size, 0.0) for size in (TILE, TILE + 1, 2 * TILE))
        self.tile = TILE if twice > 1.1 * full and over - full > (twice - full) / 2 else 1
        times.pop(TILE + 1, None)
        self._sizes = np.array(sorted(times))
        self._times = np.maximum.accumulate([times[size] for size in self._sizes])
        self._scale = 1.0
        self._extra = 0.0  # for each token, beyond the curve: attention, masks and sampling

    def _measured(self, tokens: np.ndarray | int) -> np.ndarray:
        paid = np.where(tokens > self.tile, tokens + -tokens % self.tile, tokens)
        return np.interp(paid, self._sizes, self._times) * np.maximum(paid / self._sizes[-1], 1)

    def seconds(self, tokens: np.ndarray | int) -> np.ndarray:
        return self._scale * self._measured(tokens) + self._extra * tokens

    def rate(self, tokens: int) -> float:
        return tokens / float(self.seconds(tokens))

    def observe(self, tokens: int, seconds: float, weight: float) -> None:
        expected = float(self._measured(tokens))
        self._scale += weight * (min(seconds / expected, 1) - self._scale)
        self._extra += weight * (max(seconds - expected, 0) / tokens - self._extra)
