"""`when` and `while`. A plan is a flat list, in which a loop's steps stand once for each round, so
both come down to a test that may skip some steps."""

from __future__ import annotations

from typing import cast

from pipeline.job.job import Location
from pipeline.job.steps import LoopSpec
from pipeline.records.values import Value
from pipeline.steps.base import Context, Step
from pipeline.steps.item import COMPANIONS, Item, Round
from pipeline.steps.splits import Splitting
from pipeline.steps.truncation import under


class When(Step):
    def __init__(self, context: Context, location: Location, name: str, test: str) -> None:
        super().__init__(context, location, name)
        self.test = self.condition(test, "when")
        self.guarded: list[Step] = []  # the steps that follow it, and that it may skip
        self.new_columns: list[str] = []  # theirs

    def apply(self, item: Item) -> list[Item] | None:
        if self.test.evaluate(item):
            return None
        copy = _skip(item, len(self.guarded))
        _add_nulls(copy, self.new_columns)
        if isinstance(first := self.guarded[0], Splitting):
            return first.with_whole(item, [copy], item.step + 1)
        return [copy]


class Loop(Step):
    """Stands before the first round."""

    def __init__(self, context: Context, location: Location, name: str, spec: LoopSpec) -> None:
        super().__init__(context, location, name)
        self.test = self.condition(spec.while_, "while")
        self.new_columns: list[str] = []  # its steps', which are null until a round sets them
        if spec.name:
            self.columns[name] = {"type": "array"}

    def apply(self, item: Item) -> None:
        _add_nulls(item, self.new_columns)
        if self.columns:
            self.put(item, [])
        item.rounds += (Round(0, item.sample),)


class _PartOfLoop(Step):
    def __init__(self, loop: Loop) -> None:
        super().__init__(loop.context, loop.location, loop.name)
        self._loop = loop


class RoundStart(_PartOfLoop):
    def __init__(self, loop: Loop, number: int, remaining: int) -> None:
        super().__init__(loop)
        self.number = number
        self._remaining = remaining  # steps, in this round and the later ones

    def apply(self, item: Item) -> list[Item] | None:
        *outer, last = item.rounds
        item.rounds = (*outer, Round(self.number, last.sample))
        if not self._loop.test.evaluate(item):
            return [_skip(item, self._remaining)]
        item.meta["sample"] = last.sample  # or else each round's `n` would multiply it
        return None


class RoundEnd(_PartOfLoop):
    def apply(self, item: Item) -> None:
        if self._loop.columns:
            written = item.rounds[-1].columns_set
            own = [name for name in self._loop.new_columns if name in written]
            names = [*own, *(f"{name}_{each}" for name in own for each in COMPANIONS)]
            columns = item.inherited | item.added
            record: Value = {name: columns[name] for name in names if name in columns}
            records = cast(list[Value], columns[self.name])
            item.added[self.name] = [*records, record]
            cuts = {place: why for place, why in item.cuts.items() if place[0] in names}
            item.mark_truncated(self.name, under((len(records),), cuts))


class LoopEnd(_PartOfLoop):
    def apply(self, item: Item) -> None:
        item.rounds = item.rounds[:-1]


def _skip(item: Item, steps: int) -> Item:
    """The item ends here, so that the funnel can count it, and a copy goes on."""
    copy = item.jump(0, item.step + 1 + steps)
    item.status, item.attempted = "skipped", False
    return copy


def _add_nulls(item: Item, columns: list[str]) -> None:
    item.added |= {name: None for name in columns if not item.has(name)}
