"""Ends a row whose answer begins in a way that a later filter is sure to refuse.

An engine is told the same conditions, and stops writing there. The step checks them all the same,
so a server's answer, a stored one and a run with `optimize: false` end the row alike.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from pipeline.records import Answer, Constraint
from pipeline.records.values import Columns
from pipeline.steps.base import Unwanted
from pipeline.steps.columns import refusal
from pipeline.steps.flow import Stage
from pipeline.steps.item import Item
from pipeline.system.time_limit import TooSlow
from pipeline.templates import RenderError
from pipeline.templates.stop_conditions import AnyOf, whole_fields
from pipeline.templates.stop_rules import StopRule


class StepRule(NamedTuple):
    rule: StopRule
    keep: Stage


class RowDoom(NamedTuple):
    """The rules for one row, with the row's own values in them."""

    conditions: AnyOf
    sources: list[StepRule]  # of each condition
    column: str
    is_json: bool

    def check(self, answer: Answer, item: Item) -> None:
        """Raises `Unwanted`."""
        texts = [answer.text] if answer.beginning is None else [answer.beginning, answer.text]
        for condition, (rule, keep) in zip(self.conditions.each, self.sources, strict=True):
            for text in texts:
                if AnyOf((condition,)).is_met(text, answer.completion_tokens):
                    item.export["answer"] = text or answer.reasoning
                    item.abandoned = self._columns(text, answer, item)
                    raise Unwanted(refusal(rule.clause), keep.step.number)

    def _columns(self, text: str, answer: Answer, item: Item) -> Columns:
        usage: Columns = {"completion_tokens": answer.completion_tokens}
        value = whole_fields(text) if self.is_json else text
        return {self.column: value, "_meta": item.meta | {self.column: usage}}


def doom_of(
    rules: Sequence[StepRule], column: str, item: Item, constraint: Constraint | None
) -> RowDoom | None:
    is_json = bool(constraint and constraint.kind == "schema")
    conditions = []
    sources = []
    for each in rules:
        with suppress(RenderError, TooSlow):  # the filter will say so, if the row gets there
            if each.rule.fits(is_json) and each.keep.applies_to(item):
                for condition in each.rule.conditions(item):
                    conditions.append(condition)
                    sources.append(each)
    return RowDoom(AnyOf(tuple(conditions)), sources, column, is_json) if conditions else None
