"""`gold`: notes the right value before a step, and the step's own after it."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress

from pipeline.inputs import without_nulls
from pipeline.metrics.matching import is_empty, is_missing
from pipeline.records import values
from pipeline.records.rows import Mark
from pipeline.records.values import Value
from pipeline.steps.base import Step
from pipeline.steps.flow import When
from pipeline.steps.groups import GroupStep
from pipeline.steps.item import Item
from pipeline.system.time_limit import TooSlow
from pipeline.templates import Expression, RenderError, expression_or_template


class Gold(Step):
    """Comes first, since the step may replace a column that `gold` reads, or fail the row."""

    def __init__(self, graded: Step, gold: str, when: When | None) -> None:
        super().__init__(graded.context, graded.location, graded.name)
        self._graded, self._gold = graded, self.compile(expression_or_template, gold, "gold")
        self._when = when
        self.open_splits: Collection[int] = ()  # the steps that made them, after the graded step

    def apply(self, item: Item) -> None:
        self._mark(item, item.step, 1, is_proxy=isinstance(self._graded, GroupStep))

    def mark_failure(self, item: Item, at: int, samples: int) -> None:
        """The item has failed on its way to this step, whose number is `at`."""
        with suppress(RenderError, TooSlow):  # it may well lack what the test reads
            if self._when and not self._when.test.evaluate(item):
                return
        with suppress(TooSlow):
            self._mark(item, at, samples, is_proxy=True)

    def _gold_of(self, item: Item) -> Value:
        """A null field is a gold too, so the nulls that say nothing of the answer are taken out."""
        gold = values.plain(self._gold.evaluate(item))
        if isinstance(self._gold, Expression) and self._gold.builds_object:
            return None if is_empty(gold) else gold  # from the columns of a row with no labels
        return without_nulls(gold) if self.context.is_padded(item, self._gold.reads) else gold

    def _mark(self, item: Item, at: int, weight: int, is_proxy: bool) -> None:
        unit = item.lineage(self.open_splits)
        try:
            gold = self._gold_of(item)
            if isinstance(self._graded, GroupStep) and self._graded.by:
                unit = self._graded.group(item).encode()
        except RenderError:  # the row has no gold
            return
        if not is_missing(gold):
            mark = Mark(
                step=self.label,
                unit=unit,
                at=at,
                weight=weight,
                gold=gold,
                is_proxy=is_proxy,
                value=None,
                confidence=None,
            )
            item.marks += (mark,)


class Grade(Step):
    def __init__(self, graded: Step) -> None:
        super().__init__(graded.context, graded.location, graded.name)
        self._graded = graded

    def apply(self, item: Item) -> None:
        if item.marks and (mark := item.marks[-1])["at"] == item.step - 2:
            value, mark["confidence"] = self._graded.prediction(item)
            mark["is_proxy"], mark["value"] = False, values.plain(value)
