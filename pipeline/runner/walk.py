"""Moves a window of rows through the steps, as far as the executor's results take them."""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from pipeline.executor import Delivery, Executor, Served, kind_of
from pipeline.records import Answer, Request
from pipeline.records.calls import Result, Unavailable
from pipeline.runner import passes
from pipeline.runner.gates import gates_of
from pipeline.runner.recorder import Recorder
from pipeline.runner.target import Target
from pipeline.runner.window import Window
from pipeline.steps import Coroutine, Ended, Item, Pending, Plan
from pipeline.store import Answers, Status, Store
from pipeline.system.time_limit import TooSlow, time_limits
from pipeline.templates import RenderError
from pipeline.workers.base import ENGINE_CAPACITY

SUBMIT_BATCH = 1024  # calls that are sent together, for the engine to sort and group
# A row that is decided in input order waits for the slowest of its block. So that few rows are
# waiting whenever the run stops, such a block is a small share of the calls so far.
ORDERED_BLOCK, ORDERED_SHARE = 256, 1 / 16
SLICE_SECONDS = 0.25  # the longest that the caller waits to commit and to look at the clock


class _Ready(NamedTuple):
    """An item that can go on: into its next step, or back into one with the result of a call."""

    item: Item
    coroutine: Coroutine[None] | None = None
    result: Result | None = None
    released: bool = False  # by the gate before its step


Waiter = tuple[Item, Coroutine[None]]


class Walk:
    """Attach backends to `executor`, and call `tick` until it is `done`.

    `answers` is given apart from `index`, because `preview` and `compare` walk a scratch index over
    the job's real answers.
    """

    def __init__(self, plan: Plan, answers: Answers, index: Store) -> None:
        self.plan, self.index, self.recorder = plan, index, Recorder(index)
        self.answers = answers
        self.executor = Executor[Waiter](answers, index, plan.context.retry_failed)
        self._in_order, self._block, self._block_end = plan.in_order, 0, 0.0
        self._begin_pass()

    def _begin_pass(self) -> None:
        kept, wanted = self.recorder.begin_pass(), self.plan.context.job.target
        self.window = Window(self.plan, self.index.spool)
        self._gates = gates_of(self.plan, self.index)
        self._last_step_of_pass = passes.first_incomplete_step(self._gates.values()) or len(
            self.plan.steps
        )
        self._target = Target(self.plan, wanted, kept) if wanted else None
        self._ready: deque[_Ready] = deque()
        self._stop_at_target()

    @property
    def done(self) -> bool:
        return self.window.is_empty and self._step_for_next_pass() is None

    def tick(
        self, attend: Callable[[], object] = lambda: None, capacity: int = ENGINE_CAPACITY
    ) -> None:
        """Work or wait for a fraction of a second, with about `capacity` items open at most.

        Only a slow template can make it longer. `attend` is then called often, and may raise.
        """
        attend()

        def meanwhile() -> None:
            self._receive(self.executor.poll(0))
            attend()

        with time_limits(meanwhile):
            self._advance(capacity, time.monotonic() + SLICE_SECONDS)
        self.recorder.save()
        if not self.done:
            is_busy = (
                self._ready or not self.window.items or self._has_room(capacity - SUBMIT_BATCH)
            )
            self._receive(self.executor.poll(0 if is_busy else SLICE_SECONDS))

    def stop(self) -> None:
        """Save what is under way, and finish the rows that need nothing more."""
        self._receive(self.executor.stop())
        end = time.monotonic() + SLICE_SECONDS

        def hurry() -> None:
            raise TimeoutError

        with suppress(TimeoutError), time_limits(hurry):
            self._drain(end)
            self._flush(end)

    def _advance(self, capacity: int, end: float) -> None:
        if self.window.is_empty and (step := self._step_for_next_pass()) is not None:
            self.plan.context.retry_failed = self.executor.retry_failed = False  # once is enough
            passes.queue_again(self.index, step)
            self._begin_pass()
        self._drain(end)
        if self._has_room(capacity - SUBMIT_BATCH):
            full = self.executor.sent + SUBMIT_BATCH
            while self.executor.sent < full and self._has_room(capacity) and time.monotonic() < end:
                self._add(self.window.admit())
                self._drain(end)
        self._flush(end)

    def _flush(self, end: float) -> None:
        for gate in self._gates.values():
            gate.flush()
        if self._ready or self._release():
            self._drain(end)

    def _step_for_next_pass(self) -> int | None:
        return passes.step_for_next_pass(self._gates.values(), len(self.plan.steps) - 1, self.index)

    def _has_room(self, capacity: int) -> bool:
        rows = self._target.rows_wanted(self.window.closed) if self._target else math.inf
        return self.window.has_room(capacity, rows)

    def _receive(self, deliveries: list[Delivery[Waiter]]) -> None:
        for (item, coroutine), call, result, was_sent in deliveries:
            if isinstance(result, Answer):
                # A server that refuses everything should not be sent half the job to show it.
                was_refused = result.transient and kind_of(call) is Served
                item.attempted |= result.finish_reason != "error" or was_refused
                self.recorder.answers_generated += was_sent
            elif not isinstance(result, Unavailable):
                item.attempted |= result.transient or result.timed_out is not None
            self._ready.append(_Ready(item, coroutine, result))

    def _add(self, item: Item) -> None:
        self.window.add(item)
        for gate in self._gates.values():
            if gate.step >= item.step:
                gate.expect(item)
        if self._target:
            self._target.expect(item)
        self._ready.append(_Ready(item))

    def _drain(self, end: float) -> None:
        while (self._ready or self._release()) and time.monotonic() < end:
            self._move(*self._ready.popleft())

    def _release(self) -> bool:
        """Let through whatever no longer has to wait for another item."""
        for item in self._target.release() if self._target else ():
            self._record(item)
        for gate in self._gates.values():
            for item in gate.release():
                self._ready.append(_Ready(item, released=True))
        return bool(self._ready)

    def _move(
        self, item: Item, coroutine: Coroutine[None] | None, result: Result | None, released: bool
    ) -> None:
        """Take an item through steps until it waits, forks or ends."""
        steps, used = self.plan.steps, item.requests
        if item.block is None and self._in_order:
            item.block = self._current_block()
        try:
            while item.step < len(steps):
                if coroutine is None:
                    # A `when` took it past a `by` step that is still gathering its members. It
                    # waits for the next pass, as the other rows do.
                    if item.step > self._last_step_of_pass:
                        raise Pending
                    if not released and (gate := self._gates.get(item.step)):
                        self.plan.screen(item)
                        return gate.hold(item)
                    applied = steps[item.step].apply(item)
                    if isinstance(applied, list):
                        return self._fork(item, applied)
                    coroutine = applied
                if coroutine and not self._resume(item, coroutine, result):
                    return None
                item.step, coroutine, result, released = item.step + 1, None, None, False
            self._end(item, "kept", None)
        except Ended as ended:
            self._end(item, ended.status, str(ended))
        except (RenderError, TooSlow) as error:
            item.attempted |= isinstance(error, TooSlow)
            self._end(item, "failed", str(error))
        finally:
            self.recorder.answers_used += item.requests - used

    def _current_block(self) -> int:
        if (sent := self.executor.sent) > self._block_end:
            self._block += 1
            self._block_end = sent + min(sent * ORDERED_SHARE, ORDERED_BLOCK)
        return self._block

    def _resume(self, item: Item, coroutine: Coroutine[None], result: Result | None) -> bool:
        """Run a step until it ends (True), or makes a call whose result is not stored."""
        try:
            while not isinstance(result, Unavailable):
                call = coroutine.send(result) if result else next(coroutine)
                if (result := self.executor.ask(call, (item, coroutine))) is None:
                    if isinstance(call, Request):
                        self.window.charge(item, sum(len(m["content"]) for m in call.messages))
                    return False
        except StopIteration:
            return True
        raise Pending

    def _fork(self, item: Item, children: list[Item]) -> None:
        if children[0].parents is not item.parents:
            self.recorder.split(children[0].parents[-1])
        for child in children:
            self._add(child)
        if item.status:
            return self._end(item, item.status, None)
        for gate in (*self._gates.values(), *([self._target] if self._target else ())):
            gate.forget(item)
        return self._remove(item)

    def _end(self, item: Item, status: Status, reason: str | None) -> None:
        item.status, item.reason = status, reason
        if status == "failed":
            self.plan.mark_failure(item)
        for gate in self._gates.values():
            gate.forget(item)
        if self._target and not self._target.has_room_for(self.window.open_rows):
            self._target.hold(item)
        else:
            self._record(item)

    def _record(self, item: Item) -> None:
        if item not in self.window.items:  # the target was reached before it
            return
        self.recorder.ended(item)
        self._remove(item)
        if self._target:
            self._target.forget(item)
            self._target.kept += item.status == "kept"
            self._stop_at_target()

    def _remove(self, item: Item) -> None:
        if (rank := self.window.remove(item)) is not None:
            self.recorder.closed(rank)

    def _stop_at_target(self) -> None:
        if self._target and self._target.is_reached:
            self.recorder.save()
            self.index.spool.finish_all()
            self._gates = {}
            self.window.clear()
            self._ready.clear()
