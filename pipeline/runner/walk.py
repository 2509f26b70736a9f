"""Moves a window of rows through the steps, as far as the stored answers take them."""

from __future__ import annotations

import math
import time
from collections import deque
from dataclasses import dataclass

from pipeline.records import Answer, Request
from pipeline.runner.gates import InOrder, Named, gates_of
from pipeline.steps import Calling, Ended, Item, Pending, Plan, Ranking
from pipeline.store import Entry, Queued, Status
from pipeline.templates import RenderError

# The engine sorts and groups the requests of one block. Rows that are decided in input order
# wait for the slowest of their block, so theirs is smaller.
BLOCK, ORDERED_BLOCK = 1024, 256
WINDOW_BYTES = 128 * 1024**2
SLICE_SECONDS = 0.25  # the longest that the caller waits to commit and to look at the clock


@dataclass(slots=True)
class _OpenRow:
    rank: int
    size: int
    items: int = 0


class Walk:
    """Call `advance` for requests and `answer` with their answers, until it is `done`."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self._index, self._target = plan, plan.context.index, plan.context.job.target
        self._block = ORDERED_BLOCK if plan.in_order else BLOCK
        self._sent = self.reused = 0
        # Of the items that waited for the model in this run and have ended:
        self.generated_items = self.generated_failures = 0
        self._ended: list[Entry] = []
        self._finished: list[int] = []
        self._begin_pass()

    def _begin_pass(self) -> None:
        self._index.outcomes.forget_unfinished()
        tally = self._index.outcomes.tally()
        self.reused = sum(count.requests for count in tally) - self._sent
        self._kept = sum(count.rows for count in tally if count.status == "kept")
        self._queue, self._queued = self._index.spool.queued(), self._index.spool.count_queued()
        self._closed = len(self._index.spool) - self._queued
        self._gates = gates_of(self.plan)
        # With a target, outcomes too are taken in input order, so that the same rows count.
        self._exit = InOrder(len(self.plan.steps)) if self._target else None
        self.items: set[Item] = set()
        self._waiting: dict[str, list[tuple[Item, Calling[None]]]] = {}
        self._rows: dict[int, _OpenRow] = {}
        self._bytes = 0
        self._ready: deque[tuple[Item, Calling[None] | None, Answer | None, bool]] = deque()
        self._outbox: list[Request] = []
        if self._target and self._kept >= self._target:
            self._stop()

    @property
    def done(self) -> bool:
        return not self.items and not self._queued and not self._unscored()

    @property
    def unfinished(self) -> int:
        """Rows with no outcome yet, counting each that `n` is going to make."""
        weights = self.plan.weights
        open_rows = sum(1 if item.status else weights[item.step] for item in self.items)
        return self._queued * weights[0] + open_rows

    def is_busy(self, window: int) -> bool:
        """Whether `advance` has work to do without another answer."""
        return bool(self._ready) or not self.items or self._has_room(window - self._block)

    def advance(self, window: int) -> list[Request]:
        """Work for a moment, with about `window` items open at most."""
        end = time.monotonic() + SLICE_SECONDS
        if not self.items and not self._queued and (gate := self._unscored()):
            self._next_pass(gate)
        self._drain(end)
        if self._has_room(window - self._block):
            full = len(self._outbox) + self._block
            while len(self._outbox) < full and self._has_room(window) and time.monotonic() < end:
                self._admit(next(self._queue))
                self._drain(end)
        self.save()
        requests, self._outbox = self._outbox, []
        self._sent += len(requests)
        return requests

    def answer(self, answer: Answer) -> None:
        for item, asking in self._waiting.pop(answer.key, ()):
            item.generated |= answer.finish_reason != "error"
            self._ready.append((item, asking, answer, False))

    def abandon(self) -> None:
        """Leave all requests unanswered, and go on as if their rows were not in the input."""
        while self._waiting:
            for item, _ in self._waiting.popitem()[1]:
                self._end(item, "pending", None)
        self.save()

    def save(self) -> None:
        """Write outcomes before their rows leave the queue, so that a signal may cut this short."""
        self._index.outcomes.add(self._ended)
        self._index.spool.finish(self._finished)
        self._ended, self._finished = [], []

    def _has_room(self, window: int) -> bool:
        if not self._queued or (self.items and len(self.items) > window):
            return False
        return self._bytes < WINDOW_BYTES and len(self._rows) < self._rows_wanted()

    def _rows_wanted(self) -> float:
        """As many input rows as should reach the target, and few until their yield is known."""
        if not self._target:
            return math.inf
        best = 1 if any(isinstance(s, Ranking) for s in self.plan.steps) else self.plan.weights[0]
        row_yield = (self._kept + best) / (self._closed + 1)
        return min((self._target - self._kept) / row_yield, 64 + 2 * self._closed)

    def _admit(self, queued: Queued) -> None:
        self._queued -= 1
        self._rows[queued.position] = _OpenRow(queued.rank, queued.size)
        self._bytes += queued.size
        self._add(self.plan.first_item(queued))

    def _add(self, item: Item) -> None:
        self.items.add(item)
        self._rows[item.position].items += 1
        for gate in self._gates.values():
            if gate.step >= item.step:
                gate.expect(item)
        if self._exit:
            self._exit.expect(item)
        self._ready.append((item, None, None, False))

    def _drain(self, end: float) -> None:
        while (self._ready or self._release()) and time.monotonic() < end:
            self._move(*self._ready.popleft())

    def _release(self) -> bool:
        """Let through whatever no longer has to wait for another item."""
        for item in self._exit.release() if self._exit else ():
            self._record(item)
        for gate in self._gates.values():
            for item in gate.release():
                self._ready.append((item, None, None, True))
        return bool(self._ready)

    def _move(
        self, item: Item, asking: Calling[None] | None, answer: Answer | None, released: bool
    ) -> None:
        """Take an item through steps until it waits, forks or ends."""
        steps, used = self.plan.steps, item.requests + (answer is not None)
        try:
            while item.step < len(steps):
                if asking is None:
                    if not released and (gate := self._gates.get(item.step)):
                        return gate.hold(item)
                    if isinstance(steps[item.step], Ranking) and not item.extremes:
                        raise Pending
                    result = steps[item.step].apply(item)
                    if isinstance(result, list):
                        return self._fork(item, result)
                    asking = result
                if asking and self._wait(item, asking, answer):
                    return None
                item.step, asking, answer, released = item.step + 1, None, None, False
            self._end(item, "kept", None)
        except Ended as ended:
            self._end(item, ended.status, str(ended))
        except RenderError as error:
            self._end(item, "failed", str(error))
        finally:
            self.reused += item.requests - used

    def _wait(self, item: Item, asking: Calling[None], answer: Answer | None) -> bool:
        try:
            request = asking.send(answer) if answer else next(asking)
        except StopIteration:
            return False
        if request.key not in self._waiting:
            self._outbox.append(request)
        self._waiting.setdefault(request.key, []).append((item, asking))
        size = sum(len(message["content"]) for message in request.messages)
        self._rows[item.position].size += size
        self._bytes += size
        return True

    def _fork(self, item: Item, children: list[Item]) -> None:
        for child in children:
            self._add(child)
        for gate in (*self._gates.values(), *([self._exit] if self._exit else ())):
            gate.forget(item)
        self._remove(item)

    def _end(self, item: Item, status: Status, reason: str | None) -> None:
        item.status, item.reason = status, reason
        for gate in self._gates.values():
            gate.forget(item)
        if self._exit:
            self._exit.hold(item)
        else:
            self._record(item)

    def _record(self, item: Item) -> None:
        if item not in self.items:  # the target was reached before it
            return
        self._ended.append(item.entry())
        self._kept += item.status == "kept"
        self.generated_items += item.generated
        self.generated_failures += item.generated and item.status == "failed"
        self._remove(item)
        if self._kept == self._target:
            self._stop()

    def _remove(self, item: Item) -> None:
        self.items.remove(item)
        row = self._rows[item.position]
        row.items -= 1
        if not row.items:
            self._finished.append(row.rank)
            self._bytes -= self._rows.pop(item.position).size
            self._closed += 1

    def _stop(self) -> None:
        """The target is reached, so no other row is needed."""
        self.save()
        self._index.spool.finish_all()
        self._queued, self._gates = 0, {}
        for unneeded in (self.items, self._waiting, self._ready, self._outbox):
            unneeded.clear()

    def _unscored(self) -> Named | None:
        """The gate that another pass over the input can now open."""
        named = (gate for gate in self._gates.values() if isinstance(gate, Named))
        gate = next((gate for gate in named if not gate.is_scored), None)
        tally = self._index.outcomes.tally() if gate else []
        waiting_at = {count.step for count in tally if count.status == "pending"}
        return gate if gate and waiting_at == {gate.step} else None

    def _next_pass(self, gate: Named) -> None:
        self.plan.context.retry_failed = False  # once is enough
        with self._index.all_or_nothing():
            self._index.facts.set(scored=gate.step)
            self._index.outcomes.clear()
            self._index.spool.enqueue()
        self._begin_pass()
