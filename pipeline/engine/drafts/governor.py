"""Decides how much to draft, from what a step costs and how often drafts have been right."""

import numpy as np

_MARGIN = 1.03  # the gain that a draft must promise, since both estimates are noisy


class Odds:
    """How often a kind of guess has been right, lately."""

    def __init__(self, prior: float) -> None:
        self._right, self._tried = 4 * prior, 4.0

    def record(self, right: bool) -> None:
        self._right = 0.995 * self._right + right
        self._tried = 0.995 * self._tried + 1

    def __float__(self) -> float:
        return self._right / self._tried


class Governor:
    def __init__(self, curve: dict[int, float], forced: bool, most_drafted: int) -> None:
        """`curve` gives the seconds of a pass by its number of tokens, at a short context."""
        self.forced, self.most_drafted = forced, most_drafted
        self._sizes = np.array(sorted(curve))
        self._times = np.maximum.accumulate([curve[size] for size in self._sizes])
        self._extra = 0.0  # for each token, beyond the curve: attention, masks and sampling

    def timed(self, tokens: int, seconds: float) -> None:
        extra = self._extra + (seconds - float(self.seconds(tokens))) / tokens / 8
        self._extra = max(extra, 0.0)

    def seconds(self, tokens: np.ndarray | int) -> np.ndarray:
        beyond = np.maximum(tokens / self._sizes[-1], 1)
        return np.interp(tokens, self._sizes, self._times) * beyond + self._extra * tokens

    def worth_feeding(self, fed: int, chances: np.ndarray) -> int:
        """How many draft tokens to add to a step of `fed`, given their chances, likeliest first."""
        rates = (fed + chances.cumsum()) / self.seconds(fed + np.arange(1, len(chances) + 1))
        best = int(rates.argmax())
        return best + 1 if rates[best] > _MARGIN * fed / self.seconds(fed) else 0
