"""Decides how much to draft, from what a step costs and what drafts have gained so far."""

from dataclasses import dataclass

import numpy as np

from pipeline.engine.schedule.costs import StepCosts

_MARGIN = 1.03  # the gain that a draft must promise, since both estimates are noisy
_NEGLIGIBLE = 0.015  # of a step
_ALLOWANCE = 0.015  # the share of the run's time that may be lost on drafts
_OPENING_BALANCE = 2.0  # steps, or one early miss would stop drafts for long
_OUTLIER = 1.5  # times what a step was expected to take
_LONGEST_STREAK = 24  # of steps with drafts; then one without shows what they are gaining


@dataclass
class DraftAccount:
    """The time that drafts gain and lose in one kind of step, against steps without them.

    A cost is what `StepCosts` says, and seconds are what the step took.
    """

    scale: float = 0.0  # seconds over cost, once a step without drafts has shown it
    _balance: float = 0.0
    _streak: int = 0
    _seconds_without_drafts: float = 0.0  # for the work of the last step with drafts
    _was_slow: bool = False
    _unconfirmed_loss: float = 0.0  # counts only if the next such step is slow too

    @property
    def allows(self) -> bool:
        return self._balance >= 0 and self._streak < _LONGEST_STREAK

    def plain(self, cost: float, seconds: float) -> float:
        """Enter a step without drafts. Returns its seconds, less any one-off delay."""
        self._balance += (_ALLOWANCE if self.scale else _OPENING_BALANCE) * seconds
        expected = self.scale * cost
        if expected:
            seconds = min(seconds, _OUTLIER * expected)
            # Steps slow down as contexts grow, so this one is the fairer measure of the last.
            self._balance += self._seconds_without_drafts * (seconds / expected - 1)
        self.scale = (self.scale + seconds / cost) / 2 if self.scale else seconds / cost
        self._streak = 0
        self._seconds_without_drafts = 0.0
        return seconds

    def drafted(self, cost: float, plain_cost: float, seconds: float) -> float:
        """Enter a step that did the work of `plain_cost`. Returns how far `cost` fell short."""
        if not self.scale:
            self._streak = _LONGEST_STREAK
            return 0.0
        # One slow step may have grown a pool or compiled a kernel. Two are the drafts' doing.
        slow = seconds > _OUTLIER * self.scale * cost
        self._balance -= self._unconfirmed_loss if slow else 0
        self._unconfirmed_loss = seconds - self.scale * cost if slow and not self._was_slow else 0.0
        seconds = seconds - self._unconfirmed_loss
        self._was_slow = slow
        self._seconds_without_drafts = self.scale * plain_cost
        self._balance += self._seconds_without_drafts - (1 - _ALLOWANCE) * seconds
        self._streak += 1
        return seconds / self.scale - cost


class AcceptanceRate:
    """How often a kind of guess has been right, lately."""

    def __init__(self, prior: float) -> None:
        self._right = 4 * prior
        self._tried = 4.0

    def record(self, right: bool, expected: float = 1.0) -> None:
        """With `expected` chances, the rate becomes a ratio to them."""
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
        # Steps with prefill are long and vary, and their noise must not stop the others' drafts.
        self._accounts = {prefill: DraftAccount() for prefill in (False, True)}

    def allows(self, prefill: bool) -> bool:
        return self._accounts[prefill].allows

    def dwarfs_overhead(self, fed: int) -> bool:
        """Whether a step is so long that a token which is sure to be needed cannot lose in it."""
        return self._overhead < _NEGLIGIBLE * float(self._costs.seconds(fed))

    def _seconds(self, fed: int, drafted: np.ndarray | int) -> np.ndarray:
        plain = self._costs.seconds(fed)
        return plain + self._overhead + self._price * (self._costs.seconds(fed + drafted) - plain)

    def best_draft_count(self, fed: int, values: np.ndarray) -> int:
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

    def tail_weights(self, fed: int, remaining: np.ndarray) -> np.ndarray:
        """What a token of each row may be worth at a job's end. Their mean is one."""
        fixed = self._fixed_share(fed)
        late = (remaining / remaining.max()) ** 8
        return 1 - fixed + fixed * late / late.mean()

    def tail_gain(self, fed: int, remaining: np.ndarray, accepted: np.ndarray) -> float:
        """What a step's accepted tokens were worth at a job's end."""
        fixed = self._fixed_share(fed)
        steps = remaining.max() - (remaining - accepted).max()
        return float((1 - fixed) * accepted.sum() + fixed * fed * steps)

    def observe(self, fed: int, drafted: int, gained: float, seconds: float, prefill: bool) -> None:
        """A step that would have had `fed` tokens, and `gained` this much in accepted ones."""
        account = self._accounts[prefill]
        cost = float(self._costs.seconds(fed))
        if drafted:
            expected = float(self._seconds(fed, drafted))
            error = account.drafted(expected, cost * (1 + gained / fed), seconds)
            if not prefill:
                self._learn(fed, drafted, error)
            return
        self._overhead *= 0.995  # so that drafts are tried again some time
        weight = 0.5 if account.scale else 1
        seconds = account.plain(cost, seconds)
        if not prefill:  # the costs themselves follow these steps
            self._costs.observe(fed, seconds, weight)
            account.scale = 1.0

    def _learn(self, fed: int, drafted: int, error: float) -> None:
        """Normalised least mean squares: few tokens blame the overhead, and many their price."""
        plain = float(self._costs.seconds(fed))
        fixed = 0.2 * plain
        added = float(self._costs.seconds(fed + drafted)) - plain
        step = 0.25 * error / (fixed**2 + added**2)
        self._overhead = max(self._overhead + step * fixed**2, 0.0)
        self._price = max(self._price + step * added, 0.2)
