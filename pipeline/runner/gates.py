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


class OrderGate(Gate):
    """Lets an item through once every earlier one has gone through or ended."""

    def __init__(self, step: int) -> None:
        super().__init__(step)
        self._heap: list[bytes] = []
        self._expected: dict[bytes, Item | None] = {}  # by sort key; the item once it is here

    def expect(self, item: Item) -> None:
        heapq.heappush(self._heap, item.sort_key)
        self._expected[item.sort_key] = None

    def forget(self, item: Item) -> None:
        self._expected.pop(item.sort_key, None)

    def hold(self, item: Item) -> None:
        self._expected[item.sort_key] = item

    def release(self) -> Iterator[Item]:
        while self._heap and not self._is_awaited(self._heap[0]):
            if item := self._expected.pop(heapq.heappop(self._heap), None):
                yield item

    def _is_awaited(self, sort_key: bytes) -> bool:
        return sort_key in self._expected and self._expected[sort_key] is None


class BatchingGate(OrderGate):
    """Gathers the items whose turn has come, for a step that is faster with many at once."""

    def __init__(self, step: int, decider: OrderedStep) -> None:
        super().__init__(step)
        self._decider, self._due, self._flushed = decider, list[Item](), 0

    def flush(self) -> None:
        self._due += super().release()
        self._flushed = len(self._due)

    def release(self) -> Iterator[Item]:
        self._due += super().release()
        if self._flushed > 0 or len(self._due) >= self._decider.batch_size:
            batch, self._due = (
                self._due[: self._decider.batch_size],
                self._due[self._decider.batch_size :],
            )
            self._flushed -= len(batch)
            self._decider.look_ahead(batch)
            yield from batch


class _Grouping(Gate):
    def __init__(self, step: int, decider: GroupStep) -> None:
        super().__init__(step)
        self._decider = decider
        self._ready: deque[Item] = deque()

    def release(self) -> Iterator[Item]:
        while self._ready:
            yield self._ready.popleft()

    def _is_loss(self, item: Item) -> bool:
        """Whether it has ended in a way that the step wants to know of."""
        return self._decider.counts_losses and item.status not in (None, "pending")


@dataclass(slots=True)
class _Group:
    expected: set[Item] = field(default_factory=set)
    here: list[Item] = field(default_factory=list)
    members: list[Member] = field(default_factory=list)
    is_whole: bool = True


class SiblingGate(_Grouping):
    """Holds the items that came from one row until the last of them is here."""

    def __init__(self, step: int, decider: GroupStep) -> None:
        super().__init__(step, decider)
        self._start = -1 if decider.reach is None else step - decider.reach
        self._groups: dict[bytes, _Group] = {}

    def expect(self, item: Item) -> None:
        if item.step > self._start:
            self._groups.setdefault(item.ancestor(self._start), _Group()).expected.add(item)

    def hold(self, item: Item) -> None:
        group = self._groups[item.ancestor(self._start)]
        group.members.append(self._decider.member(item, self.step))
        group.here.append(item)
        self.forget(item)

    def forget(self, item: Item) -> None:
        group = self._groups.get(key := item.ancestor(self._start)) if self._groups else None
        if group is None or item not in group.expected:
            return
        group.expected.remove(item)
        group.is_whole &= item.status != "pending"
        if self._is_loss(item):
            group.members.append(self._decider.member(item, self.step))
        if not group.expected:
            del self._groups[key]
            self._decide(group)

    def _decide(self, group: _Group) -> None:
        verdicts = {OTHERS: UNDECIDED}
        if group.is_whole and group.here:
            verdicts = self._decider.decide(sorted(group.members, key=lambda each: each.sort_key))
        for item in group.here:
            item.verdict = verdicts.get(item.sort_key, verdicts[OTHERS])
        self._ready.extend(group.here)


class GroupByGate(_Grouping):
    """For groups under `by`, whose members may be anywhere in the input. They are noted in one
    pass over it and decided in the next, which finds their answers stored."""

    def __init__(self, step: int, decider: GroupStep, index: Store) -> None:
        super().__init__(step, decider)
        self._groups = index.groups
        self.has_all_members = step <= index.facts.scored

    def hold(self, item: Item) -> None:
        name, member = self._decider.group(item), self._decider.member(item, self.step)
        if not self.has_all_members:
            self._groups.add(self.step, name, member)
            raise Pending
        item.verdict = self._groups.verdict(self.step, name, item.sort_key, self._decider.decide)
        self._ready.append(item)

    def forget(self, item: Item) -> None:
        if not self.has_all_members and item.step <= self.step and self._is_loss(item):
            with suppress(RenderError, TooSlow):  # without what `by` reads, it is of no group
                member = self._decider.member(item, self.step)
                self._groups.add(self.step, self._decider.group(item), member)


def gates_of(plan: Plan, index: Store) -> dict[int, Gate]:
    gates: dict[int, Gate] = {}
    for number, step in enumerate(plan.steps):
        if isinstance(step, GroupStep):
            gates[number] = (
                GroupByGate(number, step, index) if step.by else SiblingGate(number, step)
            )
        elif isinstance(step, OrderedStep):
            gates[number] = BatchingGate(number, step) if step.batch_size > 1 else OrderGate(number)
    return gates
