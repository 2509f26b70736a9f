"""Decides how much to draft, from what a step costs and what drafts have gained so far."""

import numpy as np

from pipeline.engine.schedule.costs import StepCosts

_MARGIN = 1.03  # the gain that a draft must promise, since both estimates are noisy
_ALLOWANCE = 0.015  # the share of the run's time that may be lost on drafts
_OUTLIER = 1.5  # times what a step was expected to take
_LONGEST_STREAK = 24  # of steps with drafts; then one without shows what they are gaining


class Odds:
    """How often a kind of guess has been right, lately."""

    def __init__(self, prior: float) -> None:
        self._right, self._tried = 4 * prior, 4.0

    def record(self, right: bool, expected: float = 1.0) -> None:
        """With `expected` chances, the odds become a ratio to them."""
        self._right = 0.995 * self._right + right
        self._tried = 0.995 * self._tried + expected

    def __float__(self) -> float:
        return self._right / self._tried


class Governor:
    """Steps without drafts keep the costs true. Steps with them show what drafts add."""

    def __init__(self, costs: StepCosts) -> None:
        self._costs = costs
        # The device waits while drafts are verified, and recurrent state is copied and replayed.
        self._overhead = 0.1 * float(costs.seconds(1))
        self._price = 1.0  # of a draft token against a row's own, whose KV it reads for free
        self._balance = 0.0  # seconds gained by drafts, and the allowance
        self._was_slow, self._doubt = False, 0.0  # seconds that count only if the next is slow too
        self._streak = 0  # steps with drafts since one without
        # A step's time over its cost, by whether it has prefill, whose tokens need no logits.
        self._scales: dict[bool, float] = {}
        self._credits: dict[bool, float] = {}  # what the last step with drafts was taken to save

    @property
    def allows(self) -> bool:
        return self._balance >= 0 and self._streak < _LONGEST_STREAK

    def _seconds(self, fed: int, drafted: np.ndarray | int) -> np.ndarray:
        plain = self._costs.seconds(fed)
        return plain + self._overhead + self._price * (self._costs.seconds(fed + drafted) - plain)

    def worth_feeding(self, fed: int, values: np.ndarray) -> int:
        """How many draft tokens to add to a step of `fed`, given their values, highest first."""
        rates = (fed + values.cumsum()) / self._seconds(fed, np.arange(1, len(values) + 1))
        best = int(rates.argmax())
        return best + 1 if rates[best] > _MARGIN * self._costs.rate(fed) else 0

    def _fixed_share(self, fed: int) -> float:
        """Of a step's cost: what no token adds to. At a job's end only fewer steps save that."""
        growth = float(self._costs.seconds(4 * fed) / self._costs.seconds(fed))
        return max((4 - growth) / 3, 0.0)

    def least_chance(self, fed: int) -> float:
        """Below this a forced token does not pay: its own cost, over a row's share of the step."""
        return float(np.clip(1 - self._fixed_share(fed), 0.3, 0.8))

    def weights(self, fed: int, remaining: np.ndarray) -> np.ndarray:
        """What a token of each row may be worth at a job's end. Their mean is one."""
        fixed, late = self._fixed_share(fed), (remaining / remaining.max()) ** 8
        return 1 - fixed + fixed * late / late.mean()

    def worth(self, fed: int, remaining: np.ndarray, accepted: np.ndarray) -> float:
        """What a step's accepted tokens were worth at a job's end."""
        fixed, steps = self._fixed_share(fed), remaining.max() - (remaining - accepted).max()
        return float((1 - fixed) * accepted.sum() + fixed * fed * steps)

    def observe(self, fed: int, drafted: int, gained: float, seconds: float, prefill: bool) -> None:
        """A step that would have had `fed` tokens, and `gained` this much in accepted ones."""
        self._balance += _ALLOWANCE * seconds
        if not drafted:
            self._calibrate(fed, seconds, prefill)
            self._streak = 0
            self._overhead *= 0.995  # so that drafts are tried again some time
        elif scale := self._scales.get(prefill):
            expected = float(self._seconds(fed, drafted))
            # One slow step may have grown a pool or compiled a kernel. Two are the drafts' doing.
            slow = seconds > _OUTLIER * scale * expected
            self._balance -= self._doubt if slow else 0
            self._doubt = seconds - scale * expected if slow and not self._was_slow else 0.0
            seconds -= self._doubt
            self._was_slow = slow
            self._learn(fed, drafted, seconds / scale - expected)
            self._credits[prefill] = scale * (fed + gained) / self._costs.rate(fed)
            self._balance += self._credits[prefill] - seconds
            self._streak += 1
        else:  # there is no step without drafts to compare it with yet
            self._streak = _LONGEST_STREAK

    def _calibrate(self, fed: int, seconds: float, prefill: bool) -> None:
        weight = 1.0
        if scale := self._scales.get(prefill):
            expected = scale * float(self._costs.seconds(fed))
            weight, seconds = 0.5, min(seconds, _OUTLIER * expected)
            # Steps slow down as contexts grow, so this one is the fairer measure of the last.
            self._balance += self._credits.pop(prefill, 0) * (seconds / expected - 1)
        if not prefill:
            self._costs.observe(fed, seconds, weight)
        old, new = scale or 0, seconds / float(self._costs.seconds(fed))
        self._scales[prefill] = old + weight * (new - old) if prefill else 1.0

    def _learn(self, fed: int, drafted: int, error: float) -> None:
        """Normalised least mean squares: few tokens blame the overhead, and many their price."""
        plain = float(self._costs.seconds(fed))
        fixed, added = 0.2 * plain, float(self._costs.seconds(fed + drafted)) - plain
        step = 0.25 * error / (fixed**2 + added**2)
        self._overhead = max(self._overhead + step * fixed**2, 0.0)
        self._price = max(self._price + step * added, 0.2)
