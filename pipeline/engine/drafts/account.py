"""Keeps count of the time that drafts gain and lose, by comparing steps with and without them."""

from dataclasses import dataclass

_ALLOWANCE = 0.015  # the share of the run's time that may be lost on drafts
_OPENING_BALANCE = 2.0  # steps, or one early miss would stop drafts for long
_OUTLIER = 1.5  # times what a step was expected to take
_LONGEST_STREAK = 24  # of steps with drafts; then one without shows what they are gaining


@dataclass
class DraftAccount:
    """For one kind of step. A cost is what `StepCosts` says, and seconds are what it took."""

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
