"""The split that `n` makes."""

from __future__ import annotations

from pipeline.records.values import find_column
from pipeline.steps.base import Failed
from pipeline.steps.item import Item
from pipeline.steps.model_step import ModelStep, row_sampling
from pipeline.steps.splits import Splitting


class Samples(Splitting):
    """Makes the `n` copies of a row that a generating step then answers one by one."""

    def __init__(self, step: ModelStep) -> None:
        super().__init__(step.context, step.location, step.name)
        self.step, self.n = step, step.spec.sampling.n
        self.fan_out = self.n

    def children(self, item: Item) -> list[Item]:
        n = self.step.spec.sampling.n
        if self.step.prompter.from_row and find_column(item.inherited, "body"):
            own = row_sampling(self.step.spec, self.step.prompter.conversation(item))
            if (n := own.n) > 1 and not own.temperature:
                raise Failed("n above 1 at temperature 0 would give the same answer n times")
        children = [item.fork(number) for number in range(n)]
        for number, child in enumerate(children):
            child.meta["sample"] = item.sample * n + number
            child.samples += ((self.step.lasting_name, number),) if number else ()
        return children
