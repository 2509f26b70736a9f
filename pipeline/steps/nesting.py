"""Which splits are open at each step, and so which rows a group step sees together."""

from __future__ import annotations

from dataclasses import dataclass, replace

from pipeline.steps.base import Step
from pipeline.steps.samples import Samples
from pipeline.steps.splits import Splitting


@dataclass(frozen=True)
class Level:
    split: Splitting
    at: int  # its number among the steps
    start: int  # that of its `when`, if it has one
    makers: list[Step]  # of the columns that the row had before it
    is_open: bool = True


class Nesting:
    """Of the job's own steps, or of one round of a loop."""

    def __init__(self) -> None:
        self._levels: list[Level] = []

    @property
    def open(self) -> list[Level]:
        return [level for level in self._levels if level.is_open]

    def add(self, level: Level) -> None:
        self._levels.append(level)

    def close_latest(self) -> Level:
        latest = self.open[-1]
        del self._levels[self._levels.index(latest) :]
        return latest

    def ranked(self) -> list[Level]:
        """Those that `best` and `preference` span: from the latest `n`, or else all.

        An `n` that a `best` has closed still bounds the pieces that were made of its winner.
        """
        levels = self._levels[: self._levels.index(self.open[-1]) + 1] if self.open else []
        starts = [index for index, level in enumerate(levels) if isinstance(level.split, Samples)]
        return levels[max(starts, default=0) :]

    def sampled(self, by: bool) -> list[Step]:
        """The steps whose samples a `preference` compares. Under `by`, a `best`'s winners too."""
        splits = (level.split for level in (self._levels if by else self.open))
        return [split.step for split in splits if isinstance(split, Samples)]

    def close_ranked(self) -> None:
        if spanned := self.ranked():
            del self._levels[self._levels.index(spanned[0]) :]
            if isinstance(spanned[0].split, Samples):
                self._levels.append(replace(spanned[0], is_open=False))
