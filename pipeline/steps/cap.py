"""The `cap` step."""

from __future__ import annotations

from functools import cached_property
from typing import ClassVar

from pipeline.job.fields import Count, Name, Text
from pipeline.job.job import Location
from pipeline.job.steps import Conditional, StepSpec
from pipeline.steps.base import Context, Filtered, Routine, Step, Turn, brief
from pipeline.steps.groups import value_key
from pipeline.steps.item import Item
from pipeline.store.quotas import Quota, Share
from pipeline.templates import expression_or_template


class CapSpec(Conditional, StepSpec):
    """Keeps the first rows of each value, in input order."""

    kind: ClassVar[str] = "cap"
    compares_rows: ClassVar[bool] = True
    cap: Count
    by: Text
    """An expression for the value."""
    name: Name | None = None


class Cap(Step):
    Spec = CapSpec
    is_ordered = True
    sees_each_row = True

    def __init__(self, context: Context, location: Location, name: str, spec: CapSpec) -> None:
        super().__init__(context, location, name)
        self.most = spec.cap
        self.by = self.compile(expression_or_template, spec.by, "by")

    @cached_property
    def _quota(self) -> Quota:
        reason = f"over the cap of {self.most:,}"
        return Quota(self.context.index.quotas, self.number, self.most, reason)

    def share_of(self, item: Item) -> Share:
        value = self.by.evaluate(item)
        return self._quota.share(value_key(value), brief(value))

    def apply(self, item: Item) -> Routine[None]:
        share = self.share_of(item)
        if item.share:  # `target.by` may yet hide it, so no later row can count on it
            yield Turn()
        else:
            share.arrive(item.sort_key)
            yield Turn()
            share.leave(item.sort_key)
        if not share.claim(item.sort_key):
            raise Filtered(share.reason)
