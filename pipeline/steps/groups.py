"""Steps that make one decision for a group of rows: `best`, `vote` and `collect`."""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import groupby
from typing import ClassVar, cast

from pipeline.job.job import Location
from pipeline.job.steps import BestSpec, CollectSpec, VoteSpec
from pipeline.records import keys, values
from pipeline.records.values import Value
from pipeline.steps.base import (
    Context,
    Ended,
    Failed,
    Filtered,
    Merged,
    Pending,
    Step,
    brief,
    storable,
)
from pipeline.steps.item import Cuts, Item, Place
from pipeline.steps.truncation import trace
from pipeline.store import OTHERS, Member, Verdict, Verdicts
from pipeline.templates import Expression, Template, as_number, expression_or_template, sizes

_ENDINGS: dict[str, type[Ended]] = {
    ending.status: ending for ending in (Filtered, Failed, Merged, Pending)
}


class GroupStep(Step):
    """A gate takes each member's `value`, has the step `decide`, and sets `item.verdict`."""

    counts_losses: ClassVar[bool] = False  # whether members that ended earlier matter to it
    by: Expression | Template | None = None
    reach: int | None = None  # how many steps back its group was one row; None: the input row
    open_splits: Collection[int] = ()  # the indices of the splitting steps that are open here

    def group_by(self, by: str | None) -> None:
        self.by = self.compile(expression_or_template, by, "by") if by else None

    def group(self, item: Item) -> str:
        assert self.by
        return value_key(self.by.evaluate(item))

    def value(self, item: Item) -> Value:
        raise NotImplementedError

    def decide(self, members: Iterable[Member]) -> Verdicts:
        """Members come in input order, and can be read only once."""
        raise NotImplementedError

    def apply(self, item: Item) -> None:
        if self.counts_losses and self.context.on_call:  # one row will stand for the whole group
            start = -1 if self.reach is None else item.step - self.reach
            group = self.group(item) if self.by else item.ancestor(start)
            item.decided += ((item.step, group),)
        if item.verdict.status:
            raise _ENDINGS[item.verdict.status](item.verdict.value)

    def member(self, item: Item, at: int) -> Member:
        """Of an item that has ended, or has reached this step, whose number is `at`."""
        if item.is_collecting and item.step == at:
            return Member(item.sort_key, item.sort_key, at, None, None)
        value = item.reason if item.status else self.value(item)
        return Member(item.sort_key, item.lineage(self.open_splits), item.step, item.status, value)


class Ranking(GroupStep):
    def rank_by(self, score: str, key: str) -> None:
        self._score = self.expression(score, key)
        self.uses[self._score] = "score"

    def score(self, item: Item) -> float:
        value = self._score.evaluate(item)
        if (score := as_number(value)) is not None:  # an answer to `choices` is text
            with suppress(OverflowError):
                return float(score)
        raise Failed(f"the score {self._score.source} is not a number: {brief(value)}")


class Best(Ranking):
    def __init__(self, context: Context, location: Location, name: str, spec: BestSpec) -> None:
        super().__init__(context, location, name)
        self.rank_by(spec.best, "best")
        self.group_by(spec.by)
        self._top = spec.top or 1

    def value(self, item: Item) -> float:
        return self.score(item)

    def decide(self, members: Iterable[Member]) -> Verdicts:
        best = heapq.nlargest(self._top, members, key=lambda each: cast(float, each.value))
        rank = f"among the best {self._top:,}" if self._top > 1 else "the best"
        others = {OTHERS: Verdict("filtered", f"not {rank} of its group")}
        return others | {member.sort_key: Verdict(None) for member in best}


class Vote(GroupStep):
    counts_losses = True

    def __init__(self, context: Context, location: Location, name: str, spec: VoteSpec) -> None:
        super().__init__(context, location, name)
        self._vote = self.expression(spec.vote, "vote")
        self.group_by(spec.by)
        if spec.name:
            self.columns[name] = {"type": "number"}

    def value(self, item: Item) -> Value:
        return storable(self._vote.evaluate(item))

    def decide(self, members: Iterable[Member]) -> Verdicts:
        size = 0
        votes = Counter[str]()
        firsts: dict[str, Member] = {}
        for member in _fates(members):
            size += 1
            if not member.status and member.value is not None:
                key = value_key(member.value)
                votes[key] += 1
                firsts.setdefault(key, member)
        if not votes:
            return {OTHERS: Verdict("filtered", "its group has no votes")}
        key, count = votes.most_common(1)[0]  # of equals, the first that was counted
        return {
            firsts[key].sort_key: Verdict(None, [firsts[key].value, count / size]),
            OTHERS: Verdict("filtered", "not the first with its group's commonest value"),
        }

    def apply(self, item: Item) -> None:
        super().apply(item)
        if self.columns:
            self.put(item, self.prediction(item)[1])

    def prediction(self, item: Item) -> tuple[Value, float]:
        winner, share = cast(tuple[Value, float], item.verdict.value)
        return winner, share


class Collect(GroupStep):
    """The row that goes on is the one that was split, or under `by` the group's first."""

    counts_losses, fan_out = True, None

    def __init__(self, context: Context, location: Location, name: str, spec: CollectSpec) -> None:
        super().__init__(context, location, name)
        self._value = self.expression(spec.collect, "collect")
        self.group_by(spec.by)
        self.columns[name] = {"type": "array"}

    def value(self, item: Item) -> Value:
        value = self._value.evaluate(item)
        return [storable(value), list(trace(item, value, self._value.evaluate).items())]

    def decide(self, members: Iterable[Member]) -> Verdicts:
        fates, others = list(_fates(members)), {OTHERS: Verdict("merged")}
        if not (here := [member for member in fates if not member.status]):
            return others
        row = here[0] if self.by else here.pop()
        if failures := [member.value for member in fates if member.status == "failed"]:
            reason = f"part of it failed: {failures[0]}"
            return others | {row.sort_key: Verdict("failed", reason)}
        collected = [member.value for member in here]
        if excess := sizes.excess_of([value for value, _ in cast(list[list[Value]], collected)]):
            return others | {row.sort_key: Verdict("failed", excess)}
        return others | {row.sort_key: Verdict(None, collected)}

    def apply(self, item: Item) -> None:
        item.is_collecting = False
        super().apply(item)
        collected = cast(list[tuple[Value, list[tuple[Place, str]]]], item.verdict.value)
        cuts: Cuts = {
            (number, *place): reason
            for number, (_, places) in enumerate(collected)
            for place, reason in places
        }
        self.put(item, [value for value, _ in collected], cuts)


def value_key(value: Value) -> str:
    """Equal for values that are, such as 18 and 18.0."""
    return keys.digest(values.canonical(values.comparable(value)))


def _fates(members: Iterable[Member]) -> Iterator[Member]:
    """What became of each sample or piece: its items that are here, or else the one that got
    furthest. One that skipped the step, or that an earlier `collect` took in, is no member."""
    for _, same in groupby(members, lambda member: member.lineage):
        items = list(same)
        if here := [item for item in items if not item.status]:
            yield from here
            continue
        # A row that fails at its `collect` ends at the same step as its pieces.
        last = max(items, key=lambda item: (item.step, item.status != "merged"))
        if last.status not in ("skipped", "merged"):
            yield last
