"""What a step costs on this device, by its number of tokens."""

import numpy as np

Curve = list[tuple[int, float]]  # seconds by tokens in a pass, at a short context

# Metal multiplies this many tokens at a time, and a part of a tile costs a whole one. Beyond the
# first, an M5's tiles are twice as large.
TILE = 32
TILE_SIZES = (TILE, 2 * TILE)


class StepCosts:
    """A curve measured at load, corrected by the run's own steps."""

    def __init__(self, curve: Curve, few_sizes: bool = False) -> None:
        """`few_sizes` is for a device that allocates anew for each size of step."""
        self._few_sizes = few_sizes
        times = dict(curve)
        self.tile = 1
        for size in TILE_SIZES:
            # Where cost comes in steps, the first token of a tile pays for most of it.
            over = times.pop(size + 1, 0.0)
            full, twice = times.get(size, 0.0), times.get(2 * size, 0.0)
            share = 0.5 if size == TILE else 0.75  # a smaller tile would be half of a larger one
            if twice > 1.1 * full and over - full > share * (twice - full):
                self.tile = size
        self._sizes = np.array(sorted(times))
        self._times = np.maximum.accumulate([times[size] for size in sorted(times)])
        self._scale = 1.0
        self._extra = 0.0  # for each token, beyond the curve: attention, masks and sampling

    def _measured(self, tokens: np.ndarray | int) -> np.ndarray:
        paid = np.where(tokens > TILE, tokens + -tokens % self.tile, tokens)
        return np.interp(paid, self._sizes, self._times) * np.maximum(paid / self._sizes[-1], 1)

    def whole_tiles(self, tokens: int) -> int:
        """The most tokens, up to this many, that leave no tile partly empty."""
        if tokens < TILE:
            return tokens
        unit = self.tile
        if self._few_sizes:  # four between each power of two and the next
            unit = max(unit, 1 << (tokens.bit_length() - 3))
        return max(tokens - tokens % unit, TILE)

    def seconds(self, tokens: np.ndarray | int) -> np.ndarray:
        return self._scale * self._measured(tokens) + self._extra * tokens

    def rate(self, tokens: int) -> float:
        return tokens / float(self.seconds(tokens))

    def observe(self, tokens: int, seconds: float, weight: float) -> None:
        expected = float(self._measured(tokens))
        self._scale += weight * (min(seconds / expected, 1) - self._scale)
        self._extra += weight * (max(seconds - expected, 0) / tokens - self._extra)
