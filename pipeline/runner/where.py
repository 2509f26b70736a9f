"""`--where`: finds the calls that led to the finished rows for which an expression is true."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

from pipeline.feedback.errors import JobError, Tell
from pipeline.feedback.wording import count
from pipeline.runner.survey import survey
from pipeline.runner.walk import Walk
from pipeline.steps import Item
from pipeline.steps.item import Route
from pipeline.store.redos import AskedCall
from pipeline.templates import Condition, RenderError


class _Made(NamedTuple):
    call: AskedCall
    route: Route
    step: int


def calls_where(
    walk: Walk, source: str, steps: Collection[str], attend: Callable[[], object], tell: Tell
) -> list[AskedCall]:
    """Those of these steps."""
    test = Condition(source, "--where")
    walk.plan.check_reads(test)
    selection = _Selection(test, steps)
    walk.plan.context.on_call = selection.note_call
    walk.recorder.on_end = selection.note_end
    survey(walk, attend)
    tell(f"--where is true for {count(selection.rows, 'finished row')}.")
    return list(dict.fromkeys(selection.calls()))


class _Selection:
    def __init__(self, test: Condition, steps: Collection[str]) -> None:
        self._test = test
        self._steps = steps
        self.rows = 0
        self._made = defaultdict[int, list[_Made]](list)  # by the input row's position
        self._chosen = defaultdict[int, list[Route]](list)
        # A row that has won a vote, or collected others, stands for its whole group.
        self._chosen_groups: set[tuple[int, object]] = set()
        self._members = defaultdict[tuple[int, object], list[tuple[int, Route]]](list)

    def note_call(self, step: str, item: Item, name: str) -> None:
        if step in self._steps:
            call = AskedCall(step, item.row_name, name)
            self._made[item.position].append(_Made(call, item.route, item.step))

    def note_end(self, item: Item) -> None:
        for group in item.decided:
            self._members[group].append((item.position, item.route))
        if item.status in ("kept", "filtered", "failed") and self._is_true(item):
            self.rows += 1
            self._chosen[item.position].append(item.route)
            self._chosen_groups.update(group for group in item.decided if group[0] < item.step)

    def _is_true(self, item: Item) -> bool:
        try:
            return bool(self._test.evaluate(item))
        except RenderError as error:
            if item.status == "kept":
                raise JobError(f"--where cannot be evaluated for row {item.id}: {error}") from None
            return False  # it ended before it had a column

    def calls(self) -> Iterator[AskedCall]:
        for position, routes in self._chosen.items():
            yield from _leading_to(routes, self._made[position])
        members = defaultdict[tuple[int, int], list[Route]](list)
        for group in self._chosen_groups:
            for position, route in self._members[group]:
                members[position, group[0]].append(route)
        for (position, step), routes in members.items():
            earlier = (made for made in self._made[position] if made.step < step)
            yield from _leading_to(routes, earlier)


def _leading_to(routes: list[Route], calls: Iterable[_Made]) -> Iterator[AskedCall]:
    """A call is behind a row unless, at a split that both went through, they took other ways."""
    by_splits = defaultdict[frozenset[int], list[Route]](list)
    for route in routes:
        by_splits[_splits(route)].append(route)
    shortened: dict[tuple[frozenset[int], frozenset[int]], set[Route]] = {}
    for made in calls:
        own = _splits(made.route)
        for theirs, alike in by_splits.items():
            if (own, theirs) not in shortened:
                shortened[own, theirs] = {_within(route, own) for route in alike}
            if _within(made.route, theirs) in shortened[own, theirs]:
                yield made.call


def _splits(route: Route) -> frozenset[int]:
    return frozenset(split for split, _ in route)


def _within(route: Route, splits: frozenset[int]) -> Route:
    return tuple(turn for turn in route if turn[0] in splits)
