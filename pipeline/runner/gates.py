"""Where items wait for each other. Answers come in any order; decisions must not depend on it."""

from __future__ import annotations

import heapq
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from pipeline.steps import GroupStep, Item, OrderedStep, Pending, Plan
from pipeline.store import Candidate, Store


class Gate:
    """Stands before one step. It hears of every item that is yet to reach it."""

    def __init__(self, step: int) -> None:
        self.step = step

    def expect(self, item: Item) -> None:
        """The item has been made."""

    def forget(self, item: Item) -> None:
        """The item will not arrive: it has ended, or forked."""

    def hold(self, item: Item) -> None:
        """The item has arrived. Raises what a step may."""
        raise NotImplementedError

    def release(self) -> Iterator[Item]:
        """The items that the step may now see, in the order that it must."""
        raise NotImplementedError


class InOrder(Gate):
    """Lets an item through once every earlier one has gone through or ended."""

    def __init__(self, step: int) -> None:
        super().__init__(step)
        self._line: list[bytes] = []
        self._expected: dict[bytes, Item | None] = {}  # by place; the item once it is here

    def expect(self, item: Item) -> None:
        heapq.heappush(self._line, item.place)
        self._expected[item.place] = None

    def forget(self, item: Item) -> None:
        self._expected.pop(item.place, None)

    def hold(self, item: Item) -> None:
        self._expected[item.place] = item

    def release(self) -> Iterator[Item]:
        while self._line and self._expected.get(self._line[0], "gone") is not None:
            if item := self._expected.pop(heapq.heappop(self._line), None):
                yield item


@dataclass(slots=True)
class _Group:
    expected: set[Item] = field(default_factory=set)
    here: dict[Item, Candidate] = field(default_factory=dict)
    is_whole: bool = True


class Siblings(Gate):
    """Holds the items that came from one fork until the last of them is here."""

    def __init__(self, step: int, ranking: GroupStep, prefix: int) -> None:
        super().__init__(step)
        self._ranking, self._prefix = ranking, prefix  # the bytes of `place` that a group shares
        self._groups: dict[bytes, _Group] = {}
        self._ready: deque[Item] = deque()

    def expect(self, item: Item) -> None:
        if len(item.place) >= self._prefix:
            self._groups.setdefault(item.place[: self._prefix], _Group()).expected.add(item)

    def hold(self, item: Item) -> None:
        self._groups[item.place[: self._prefix]].here[item] = self._ranking.candidate(item)
        self.forget(item)

    def forget(self, item: Item) -> None:
        group = self._groups.get(item.place[: self._prefix])
        if group is None or item not in group.expected:
            return
        group.expected.remove(item)
        group.is_whole &= item.status != "pending"
        if not group.expected:
            del self._groups[item.place[: self._prefix]]
            candidates = sorted(group.here.values(), key=lambda each: each.place)
            ends = [end(candidates, key=_score) for end in (max, min) if candidates]
            for member in group.here:
                member.extremes = ends if group.is_whole else []
            self._ready.extend(group.here)

    def release(self) -> Iterator[Item]:
        while self._ready:
            yield self._ready.popleft()


class Named(Gate):
    """For groups under `by`, whose members may be anywhere in the input. They are scored in one
    pass over it and decided in the next, which finds their answers stored."""

    def __init__(self, step: int, ranking: GroupStep, index: Store) -> None:
        super().__init__(step)
        self._ranking, self._index = ranking, index
        self.is_scored = step <= index.facts.get("scored", 0)
        self._ready: deque[Item] = deque()

    def hold(self, item: Item) -> None:
        group, candidate = self._ranking.group(item), self._ranking.candidate(item)
        self._index.extremes.add(self.step, group, candidate)
        if not self.is_scored:
            raise Pending
        item.extremes = self._index.extremes.get(self.step, group)
        self._ready.append(item)

    def release(self) -> Iterator[Item]:
        while self._ready:
            yield self._ready.popleft()


def gates_of(plan: Plan, index: Store) -> dict[int, Gate]:
    gates: dict[int, Gate] = {}
    place = prefix = 8  # the bytes of an item's place: here, and before the latest `n`
    for number, step in enumerate(plan.steps):
        if isinstance(step, GroupStep) and step.by:
            gates[number] = Named(number, step, index)
        elif isinstance(step, GroupStep):
            gates[number] = Siblings(number, step, prefix)
        elif isinstance(step, OrderedStep):
            gates[number] = InOrder(number)
        prefix = place if step.fan_out > 1 else prefix
        place += 4 * step.forks
    return gates


def _score(candidate: Candidate) -> float:
    return candidate.score
