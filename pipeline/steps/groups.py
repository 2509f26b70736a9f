"""Steps that choose among the rows of a group."""

from __future__ import annotations

import math
from contextlib import suppress
from typing import cast

from pipeline.job import steps as written
from pipeline.job.job import Location
from pipeline.records import keys, values
from pipeline.steps.base import Context, Failed, Filtered, Step, brief
from pipeline.steps.item import Item
from pipeline.store import Candidate
from pipeline.templates import Expression, Template, expression_or_template


class GroupStep(Step):
    """Sees an item only once its whole group is scored, and `item.extremes` is set."""

    score: Expression
    by: Expression | Template | None

    def rank_by(self, score: str, key: str, by: str | None) -> None:
        self.score = self.expression(score, key)
        self.by = self.compile(expression_or_template, by, "by") if by else None

    def candidate(self, item: Item) -> Candidate:
        value = self.score.evaluate(item)
        with suppress(TypeError, ValueError, OverflowError):
            score = float(cast("float | str", value))  # an answer to `choices` is text
            if math.isfinite(score):
                return Candidate(score, item.place)
        raise Failed(f"the score {self.score.source} is not a number: {brief(value)}")

    def group(self, item: Item) -> str:
        assert self.by
        return keys.digest(values.canonical(self.by.evaluate(item)))


class Best(GroupStep):
    def __init__(
        self, context: Context, location: Location, name: str, spec: written.BestSpec
    ) -> None:
        super().__init__(context, location, name)
        self.rank_by(spec.best, "best", spec.by)

    def apply(self, item: Item) -> None:
        if item.extremes[0].place != item.place:
            raise Filtered("not the best of its group")
