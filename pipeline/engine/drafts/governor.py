"""Decides how much to draft, from what a step costs and what drafts have gained so far."""

import numpy as np

from pipeline.engine.schedule.costs import StepCosts

_MARGIN = 1.03  # the gain that a draft must promise, since both estimates are noisy
_ALLOWANCE = 0.015  # the share of the run's time that may be lost on drafts
_CALIBRATION = 32  # one step in this many has no drafts, which shows what they add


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
    def __init__(self, costs: StepCosts) -> None:
        self._costs = costs
        # What a step with drafts costs beyond its tokens: the device waits while they are verified.
        self._overhead = 0.0
        self._balance = 0.0  # seconds gained by drafts, and the allowance
        self._age = _CALIBRATION  # steps with drafts since one without was timed

    @property
    def allows(self) -> bool:
        return self._balance >= 0 and (self._age + 1) % _CALIBRATION > 0

    def worth_feeding(self, fed: int, values: np.ndarray) -> int:
        """How many draft tokens to add to a step of `fed`, given their values, highest first."""
        seconds = self._costs.seconds(fed + np.arange(1, len(values) + 1)) + self._overhead
        rates = (fed + values.cumsum()) / seconds
        best = int(rates.argmax())
        return best + 1 if rates[best] > _MARGIN * self._costs.rate(fed) else 0

    def weights(self, fed: int, remaining: np.ndarray) -> np.ndarray:
        """What a token of each row is worth when no other rows are waiting. Their mean is one.

        Any token saves its own cost. Only one of the rows that finish last saves a whole step.
        """
        fixed = min(float(self._costs.seconds(1) / self._costs.seconds(fed)), 1.0)
        late = (remaining / remaining.max()) ** 8
        return 1 - fixed + fixed * late / late.mean()

    def observe(self, fed: int, drafted: int, accepted: int, seconds: float, prefill: bool) -> None:
        """A step that would have had `fed` tokens. Those with prefill follow another curve."""
        costs = self._costs
        self._balance += _ALLOWANCE * seconds
        if not drafted:
            self._age += self._age % _CALIBRATION == _CALIBRATION - 1
            if not prefill:
                costs.observe(fed, seconds)
                self._age, self._overhead = 0, 0.99 * self._overhead
            return
        expected = float(costs.seconds(fed + drafted))
        if not prefill and self._age < 4:
            self._overhead = max(self._overhead + (seconds - expected - self._overhead) / 4, 0.0)
        elif not prefill:
            costs.observe(fed + drafted, max(seconds - self._overhead, seconds / 2))
        self._age += 1
        speed = (fed + accepted) / (expected + self._overhead) / costs.rate(fed)
        self._balance += (speed - 1) * seconds
