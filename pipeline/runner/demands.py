"""Holds rows back until a `cap`, a `vote` or a target wants them, and drops the ones it never will.

A row goes on once it is sure to be needed: when the earlier rows under way would not be enough
even if all came through. While a backend has idle places, those that are likely to be needed go
too, so that the batch is not starved. A job that fits in one small batch is asked all at once.
"""

from __future__ import annotations

import heapq
from bisect import bisect_left, insort
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from pipeline.records.engine import Width
from pipeline.runner.window import Task
from pipeline.steps.base import Demand, Offer, Unwanted

_AFTER_ALL_ROWS = b"\xff" * 8
_WEIGHT_OF_GUESS = 2  # in rows


@dataclass(slots=True)
class Yield:
    """How much of a demand each row has met so far."""

    gained: int = 0
    # Rows that are split again wait again, so each level is counted apart, by its `Offer.most`.
    tried: Counter[float] = field(default_factory=Counter)

    def of_one(self, most: float, guess: float) -> float:
        gained = max(self.gained, 0) + _WEIGHT_OF_GUESS * guess
        return min(gained / (self.tried[most] + _WEIGHT_OF_GUESS), most)


@dataclass(slots=True, eq=False)
class _Queue:
    """The tasks that one demand may want, in input order."""

    demand: Demand
    missing: int  # when it was last looked at
    waiting: list[tuple[bytes, Task]] = field(default_factory=list)  # a heap
    started: list[tuple[bytes, Task]] = field(default_factory=list)  # sorted
    own_yield: Yield = field(default_factory=Yield)
    assumed: float = 0  # what its pending rows would have met


class Demands:
    def __init__(self) -> None:
        self.yields = defaultdict[int, Yield](Yield)  # by step
        # For an estimate: by step, what a row is taken to yield if its answer is missing.
        self.assumed_yields: Mapping[int, Yield] | None = None
        self._queues: dict[Demand, _Queue] = {}
        self._changed: dict[_Queue, None] = {}
        self._put_off: list[tuple[bytes, int, _Queue]] = []  # a heap, by the key of the first task

    def are_due(self, first_parked: bytes | None) -> bool:
        """Whether there is anything to `decide`."""
        while self._put_off and not (first_parked and first_parked < self._put_off[0][0]):
            _, _, queue = heapq.heappop(self._put_off)
            if queue.waiting:
                self._changed[queue] = None
        return bool(self._changed)

    def offer(self, task: Task, offer: Offer) -> bool:
        """Whether the task must wait. It need not if it was let go at an earlier step."""
        demand = offer.demand
        if demand in task.offers:
            return False
        if demand not in self._queues:
            self._queues[demand] = _Queue(demand, demand.missing(_AFTER_ALL_ROWS))
        queue = self._queues[demand]
        task.offers = task.offers | {demand: offer}
        heapq.heappush(queue.waiting, (task.key, task))
        self._changed[queue] = None
        return True

    def note_progress(self, task: Task, has_finished: bool = False) -> None:
        """A task is no longer under way once it or its children have got to a demand's step."""
        reached = task.children.fork.until if task.children else task.item.step
        for demand, offer in task.offers.items():
            if has_finished or reached >= offer.until:
                queue = self._queues[demand]
                self._remove(task, queue)
                for each in queue.own_yield, self.yields[demand.step]:
                    each.tried[offer.most] += 1
                if self.assumed_yields is not None and task.item.status == "pending":
                    assumed = self.assumed_yields.get(demand.step, Yield())
                    queue.assumed += assumed.of_one(offer.most, offer.guess)

    def decide(self, first_parked: bytes | None) -> Iterator[tuple[Task, bool]]:
        """The tasks that are now sure to be needed, and those that have been given an `ending`.

        Each comes with whether it was waiting. None is sure to be needed while an earlier task
        waits for room, since that one may be all that is lacking.
        """
        while self._changed:
            queue = next(iter(self._changed))
            self._measure(queue)
            while queue.started and self._is_unwanted(queue, task := queue.started[-1][1]):
                self._remove(task, queue)
                yield task, False
            while queue.waiting:
                key, task = queue.waiting[0]
                if self._is_unwanted(queue, task):
                    heapq.heappop(queue.waiting)
                    self._forget(task, queue)
                elif not self._is_needed(queue, task):
                    break
                elif first_parked and first_parked < key:
                    heapq.heappush(self._put_off, (key, id(queue), queue))
                    break
                else:
                    self._start(queue)
                yield task, True
            del self._changed[queue]
            if not (queue.waiting or queue.started or queue.assumed):
                del self._queues[queue.demand]

    def speculate(self, idle: Width, at_once: bool) -> Iterator[Task]:
        """Tasks for the idle places, the earliest first.

        A place is worth a task that is nearly sure to be needed. One that costs next to nothing
        is worth a task that is likely to be. With `at_once`, any goes that a step might need.
        """
        started = 0
        queues = [queue for queue in self._queues.values() if queue.waiting] if idle.full else []
        for queue in sorted(queues, key=lambda each: each.waiting[0][0]):
            missing = self._missing(queue, queue.waiting[0][1])
            coming = sum(self._expected(queue, task) for _, task in queue.started)
            while queue.waiting and started < idle.full:
                _, task = queue.waiting[0]
                offer = task.offers[queue.demand]
                expected = self._expected(queue, task)
                is_nearly_sure = coming + expected <= (missing - 1) / 2
                is_likely = coming + expected / 2 < missing and started < idle.efficient
                if not (is_nearly_sure or is_likely or (at_once and offer.guess < offer.most)):
                    break
                coming += expected
                started += 1
                yield self._start(queue)
            if started == idle.full:
                return

    def _is_needed(self, queue: _Queue, task: Task) -> bool:
        earlier = bisect_left(queue.started, (task.key,))
        return not earlier or earlier * task.offers[queue.demand].most < self._missing(queue, task)

    def _start(self, queue: _Queue) -> Task:
        key, task = heapq.heappop(queue.waiting)
        insort(queue.started, (key, task))
        if queue.own_yield.tried:  # it makes up for an earlier row, so it goes before new ones
            task.item.block -= 1
        return task

    def _is_unwanted(self, queue: _Queue, task: Task) -> bool:
        if self._missing(queue, task) > 0:
            return False
        task.ending = Unwanted(queue.demand.reason, queue.demand.step)
        return True

    def _missing(self, queue: _Queue, task: Task) -> int:
        return queue.demand.missing(task.item.sort_key) - round(queue.assumed)

    def _expected(self, queue: _Queue, task: Task) -> float:
        """One that waits at a gate has most likely done all that could lose it."""
        if task.turn:
            return 1
        offer = task.offers[queue.demand]
        of_step = self.yields[queue.demand.step].of_one(offer.most, offer.guess)
        return queue.own_yield.of_one(offer.most, guess=of_step)

    def _measure(self, queue: _Queue) -> None:
        missing = queue.demand.missing(_AFTER_ALL_ROWS)
        for each in queue.own_yield, self.yields[queue.demand.step]:
            each.gained += queue.missing - missing
        queue.missing = missing

    def _remove(self, task: Task, queue: _Queue) -> None:
        del queue.started[bisect_left(queue.started, (task.key,))]
        self._forget(task, queue)

    def _forget(self, task: Task, queue: _Queue) -> None:
        task.offers = {each: offer for each, offer in task.offers.items() if each != queue.demand}
        self._changed[queue] = None
