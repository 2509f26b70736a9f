"""Where items wait for each other. Answers come in any order; decisions must not depend on it."""

from __future__ import annotations

import heapq
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from pipeline.steps import GroupStep, Item, OrderedStep, Pending, Plan
from pipeline.store import OTHERS, UNDECIDED, Member, Store
from pipeline.system.time_limit import TooSlow
from pipeline.templates import RenderError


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

    def flush(self) -> None:
        """No more items are coming for the moment."""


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


class InBlocks(InOrder):
    """Gathers the items whose turn has come, for a step that is faster with many at once."""

    def __init__(self, step: int, deciding: OrderedStep) -> None:
        super().__init__(step)
        self._deciding, self._due, self._flushed = deciding, list[Item](), 0

    def flush(self) -> None:
        self._due += super().release()
        self._flushed = len(self._due)

    def release(self) -> Iterator[Item]:
        self._due += super().release()
        if self._flushed > 0 or len(self._due) >= self._deciding.block:
            block, self._due = self._due[: self._deciding.block], self._due[self._deciding.block :]
            self._flushed -= len(block)
            self._deciding.look_ahead(block)
            yield from block


class _Grouping(Gate):
    def __init__(self, step: int, deciding: GroupStep) -> None:
        super().__init__(step)
        self._deciding = deciding
        self._ready: deque[Item] = deque()

    def release(self) -> Iterator[Item]:
        while self._ready:
            yield self._ready.popleft()

    def _is_loss(self, item: Item) -> bool:
        """Whether it has ended in a way that the step wants to know of."""
        return self._deciding.counts_losses and item.status not in (None, "pending")


@dataclass(slots=True)
class _Group:
    expected: set[Item] = field(default_factory=set)
    here: list[Item] = field(default_factory=list)
    members: list[Member] = field(default_factory=list)
    is_whole: bool = True


class Siblings(_Grouping):
    """Holds the items that came from one row until the last of them is here."""

    def __init__(self, step: int, deciding: GroupStep) -> None:
        super().__init__(step, deciding)
        self._start = -1 if deciding.reach is None else step - deciding.reach
        self._groups: dict[bytes, _Group] = {}

    def expect(self, item: Item) -> None:
        if item.step > self._start:
            self._groups.setdefault(item.ancestor(self._start), _Group()).expected.add(item)

    def hold(self, item: Item) -> None:
        group = self._groups[item.ancestor(self._start)]
        group.members.append(self._deciding.member(item, self.step))
        group.here.append(item)
        self.forget(item)

    def forget(self, item: Item) -> None:
        group = self._groups.get(key := item.ancestor(self._start)) if self._groups else None
        if group is None or item not in group.expected:
            return
        group.expected.remove(item)
        group.is_whole &= item.status != "pending"
        if self._is_loss(item):
            group.members.append(self._deciding.member(item, self.step))
        if not group.expected:
            del self._groups[key]
            self._decide(group)

    def _decide(self, group: _Group) -> None:
        verdicts = {OTHERS: UNDECIDED}
        if group.is_whole and group.here:
            verdicts = self._deciding.decide(sorted(group.members, key=lambda each: each.place))
        for item in group.here:
            item.verdict = verdicts.get(item.place, verdicts[OTHERS])
        self._ready.extend(group.here)


class Named(_Grouping):
    """For groups under `by`, whose members may be anywhere in the input. They are noted in one
    pass over it and decided in the next, which finds their answers stored."""

    def __init__(self, step: int, deciding: GroupStep, index: Store) -> None:
        super().__init__(step, deciding)
        self._groups = index.groups
        self.is_scored = step <= index.facts.get("scored", 0)

    def hold(self, item: Item) -> None:
        name, member = self._deciding.group(item), self._deciding.member(item, self.step)
        if not self.is_scored:
            self._groups.add(self.step, name, member)
            raise Pending
        item.verdict = self._groups.verdict(self.step, name, item.place, self._deciding.decide)
        self._ready.append(item)

    def forget(self, item: Item) -> None:
        if not self.is_scored and item.step <= self.step and self._is_loss(item):
            with suppress(RenderError, TooSlow):  # without what `by` reads, it is of no group
                member = self._deciding.member(item, self.step)
                self._groups.add(self.step, self._deciding.group(item), member)


def gates_of(plan: Plan, index: Store) -> dict[int, Gate]:
    gates: dict[int, Gate] = {}
    for number, step in enumerate(plan.steps):
        if isinstance(step, GroupStep):
            gates[number] = Named(number, step, index) if step.by else Siblings(number, step)
        elif isinstance(step, OrderedStep):
            gates[number] = InBlocks(number, step) if step.block > 1 else InOrder(number)
    return gates
