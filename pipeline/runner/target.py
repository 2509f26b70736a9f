"""A job's `target`: how many rows to start, and when there are enough."""

from __future__ import annotations

import math

from pipeline.runner.gates import OrderGate
from pipeline.steps import GroupStep, Plan


class Target(OrderGate):
    """Stands after the last step, and takes outcomes in input order so that the same rows count."""

    def __init__(self, plan: Plan, wanted: int, kept: int) -> None:
        super().__init__(len(plan.steps))
        self._wanted, self.kept = wanted, kept
        chooses = any(isinstance(step, GroupStep) for step in plan.steps)
        self._best_yield = 1 if chooses else plan.weights[0]
        self._most_kept = plan.weights[0] if plan.final_weights else math.inf  # of an input row

    def has_room_for(self, rows: int) -> bool:
        """Whether so many input rows fit even if all are kept, so that their order is moot."""
        return self.kept + rows * self._most_kept <= self._wanted

    @property
    def is_reached(self) -> bool:
        return self.kept >= self._wanted

    def rows_wanted(self, closed: int) -> float:
        """As many input rows as should reach it, and few until their yield is known."""
        row_yield = (self.kept + self._best_yield) / (closed + 1)
        return min((self._wanted - self.kept) / row_yield, 64 + 2 * closed)
