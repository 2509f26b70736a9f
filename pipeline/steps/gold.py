"""`gold`: notes the right value before a step, and the step's own after it."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from contextlib import suppress

from pipeline.inputs import without_nulls
from pipeline.metrics.matching import is_empty, is_missing
from pipeline.records import values
from pipeline.records.rows import Mark
from pipeline.records.values import Value
from pipeline.steps.base import Step
from pipeline.steps.item import Item
from pipeline.system.time_limit import TooSlow
from pipeline.templates import Condition, Expression, RenderError, expression_or_template


class Gold:
    def __init__(self, step: Step, source: str, when: Condition | None) -> None:
        self.step = step
        self._gold = step.compile(expression_or_template, source, "gold")
        self._when = when
        # The splits that are open after the step, by number, each with how many samples it makes.
        self.open_splits: Mapping[int, int] = {}
        self.is_for_group = False
        self.group_of: Callable[[Item], str] | None = None  # under `by`

    def note(self, item: Item) -> None:
        """This comes first, since the step may replace a column that `gold` reads, or fail."""
        self._mark(item, item.round_numbers, 1, is_proxy=self.is_for_group)

    def grade(self, item: Item) -> None:
        marks = item.account.marks
        if marks and (marks[-1]["at"], marks[-1]["rounds"]) == (item.step, item.round_numbers):
            value, confidence = self.step.prediction(item)
            marks[-1] |= {"value": values.plain(value), "confidence": confidence, "is_proxy": False}

    def note_failure(self, item: Item) -> None:
        """A row that fails on its way to the step is wrong, as are the samples that it lacks."""
        with suppress(RenderError, TooSlow):  # it may well lack what the test reads
            if self._when and not self._when.evaluate(item):
                return
        made = {branch.split for branch in item.route}
        ahead = (n for at, n in self.open_splits.items() if at >= item.step and at not in made)
        with suppress(TooSlow):
            self._mark(item, [], math.prod(ahead), is_proxy=True)

    def _gold_of(self, item: Item) -> Value:
        """A null field is a gold too, so the nulls that say nothing of the answer are taken out."""
        gold = values.plain(self._gold.evaluate(item))
        if isinstance(self._gold, Expression) and self._gold.builds_object:
            return None if is_empty(gold) else gold  # from the columns of a row with no labels
        return without_nulls(gold) if self.step.context.is_padded(item, self._gold.reads) else gold

    def _mark(self, item: Item, rounds: list[int], weight: int, is_proxy: bool) -> None:
        try:
            gold = self._gold_of(item)
            unit = self.group_of(item).encode() if self.group_of else item.lineage(self.open_splits)
        except RenderError:  # the row has no gold
            return
        if is_missing(gold):
            return
        mark = Mark(
            step=self.step.label,
            unit=unit,
            at=self.step.number,
            rounds=rounds,
            weight=weight,
            gold=gold,
            is_proxy=is_proxy,
            value=None,
            confidence=None,
        )
        item.account.marks.append(mark)
