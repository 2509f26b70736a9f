"""Holds rows back until a `cap`, a `vote` or a target wants them, and drops the ones it never will.

A row goes on once it is sure to be needed: when the earlier rows under way would not be enough
even if all came through. While a backend has idle places, those that are likely to be needed go
too, so that the batch is not starved. A job that fits in one batch is asked all at once.
"""

from __future__ import annotations

import heapq
from bisect import bisect_left, insort
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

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

    @property
    def have_changed(self) -> bool:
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
            if has_finished or reached >= demand.step:
                queue = self._queues[demand]
                self._remove(task, queue)
                for each in queue.own_yield, self.yields[demand.step]:
                    each.tried[offer.most] += 1
                if self.assumed_yields is not None and task.item.status == "pending":
                    assumed = self.assumed_yields.get(demand.step, Yield())
                    queue.assumed += assumed.of_one(offer.most, offer.guess)

    def decide(self) -> Iterator[tuple[Task, bool]]:
        """The tasks that are now sure to be needed, and those that have been given an `ending`.

        Each comes with whether it was waiting.
        """
        while self._changed:
            queue = next(iter(self._changed))
            self._measure(queue)
            while queue.started and self._is_unwanted(queue, task := queue.started[-1][1]):
                self._remove(task, queue)
                yield task, False
            while queue.waiting and self._has_turn(queue, task := queue.waiting[0][1]):
                yield task, True
            del self._changed[queue]
            if not (queue.waiting or queue.started or queue.assumed):
                del self._queues[queue.demand]

    def speculate(self, places: int, at_once: bool) -> Iterator[Task]:
        """At most so many tasks that are likely to be needed, the earliest first.

        With `at_once`, also those that only may be, if a step is meant to drop some rows.
        """
        queues = [queue for queue in self._queues.values() if queue.waiting]
        for queue in sorted(queues, key=lambda each: each.waiting[0][0]):
            short = queue.demand.missing(queue.waiting[0][1].item.sort_key)
            short_after = short - sum(self._expected(queue, task) for _, task in queue.started)
            while queue.waiting and places:
                _, task = queue.waiting[0]
                offer = task.offers[queue.demand]
                expected = self._expected(queue, task)
                if short_after <= expected / 2 and not (at_once and offer.guess < offer.most):
                    break
                short_after -= expected
                places -= 1
                yield self._start(queue)
            if not places:
                return

    def _has_turn(self, queue: _Queue, task: Task) -> bool:
        """Take the first task out of the heap, if it is sure to be needed, or sure not to be."""
        if self._is_unwanted(queue, task):
            heapq.heappop(queue.waiting)
            self._forget(task, queue)
            return True
        earlier = bisect_left(queue.started, (task.key,))
        if earlier and earlier * task.offers[queue.demand].most >= self._missing(queue, task):
            return False
        self._start(queue)
        return True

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
