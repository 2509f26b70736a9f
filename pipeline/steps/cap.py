"""The `cap` step."""

from __future__ import annotations

from typing import ClassVar

from pipeline.job.fields import Count, Name, Text
from pipeline.job.job import Location
from pipeline.job.steps import (
    Conditional,
    StepSpec,
)
from pipeline.steps.base import Context, Filtered, Routine, Step, Turn, brief
from pipeline.steps.groups import value_key
from pipeline.steps.item import Item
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

    def __init__(self, context: Context, location: Location, name: str, spec: CapSpec) -> None:
        super().__init__(context, location, name)
        self._most = spec.cap
        self._by = self.compile(expression_or_template, spec.by, "by")

    def apply(self, item: Item) -> Routine[None]:
        value = self._by.evaluate(item)
        yield Turn()
        name = f"{item.step} {value_key(value)}"
        if not self.context.index.quotas.claim(name, item.sort_key, self._most):
            raise Filtered(f"over the cap of {self._most:,}: {brief(value)}")
