"""Tells the user when a draft model that they named is slower than none."""

from time import perf_counter

import mlx.core as mx

from pipeline.engine.kv.layout import Feed, Layout
from pipeline.engine.schedule.costs import StepCosts
from pipeline.engine.schedule.sequence import Sequence
from pipeline.feedback.errors import Tell

_LOSING = 0.95


class DraftAudit:
    """Every step has drafts, so now and then it times a pass without, and throws that away."""

    def __init__(self, name: str, layout: Layout, costs: StepCosts, warn: Tell) -> None:
        self._name = name
        self._layout = layout
        self._costs = costs
        self._warn = warn
        self._steps: list[tuple[int, int, int, float]] = []
        self._sequences: list[Sequence] = []
        self._interval = 8
        self._losses = 0

    def observe(self, sequences: list[Sequence], fed: int, accepted: int, seconds: float) -> None:
        if self._losses < 2:
            self._sequences = sequences
            self._steps.append((len(sequences), fed, accepted, seconds))

    def run(self) -> bool:
        """True if it was due, and so took the place of a step."""
        if len(self._steps) < self._interval:
            return False
        feeds = [
            Feed(s.kv, s.computed, [s.tokens[s.computed]], logits=1, undoable=1)
            for s in self._sequences
            if s.kv and self._layout.reserve(s.kv, s.computed, s.computed + 1)
        ]
        if not feeds:
            return False
        started = perf_counter()
        mx.eval(self._layout.forward(feeds))
        self._costs.observe(len(feeds), perf_counter() - started, weight=1)

        costs = self._costs
        steps = self._steps
        self._steps = []
        plain = sum(
            costs.seconds(fed) + gained / costs.rate(rows) for rows, fed, gained, _ in steps
        )
        speed = float(plain) / sum(seconds for *_, seconds in steps)
        # One timing can be unlucky, so it takes two in a row.
        self._losses = self._losses + 1 if speed < _LOSING else 0
        self._interval = self._interval if self._losses else min(4 * self._interval, 512)
        if self._losses == 2:
            self._warn(
                f"The draft {self._name} is slowing this job: with {len(feeds)} rows at a time it "
                f"runs at about {speed:.2f}x the speed of no draft. Try run.speculate: auto."
            )
        return True
