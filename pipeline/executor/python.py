"""The backend for the user's code: a queue for each step, and a thread to watch each call."""

from __future__ import annotations

import itertools
import json
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from queue import Empty, PriorityQueue, SimpleQueue

from pipeline.feedback.wording import duration
from pipeline.records.invocations import (
    Code,
    Embed,
    Invocation,
    Returned,
    ToolInvocation,
    Validation,
)
from pipeline.usercode import interpreters
from pipeline.usercode.calling import Action
from pipeline.usercode.interpreters import Died, Interpreter
from pipeline.workers.background import drain

DEFAULT_TIMEOUT = 600.0
SLOW_FACTOR = 10  # with no `timeout`, a call also gets this many times the slowest so far
KILLS = 3  # a call whose process is killed from outside is made again, this often in all
_LOOK_SECONDS = 0.05


class _Loading(Invocation):
    """Imports the code."""


class _Inspection(Invocation):
    """Asks what the code is."""


class _ToolInspection(Invocation):
    """Asks how a model would call it."""


_ACTIONS: dict[type[Invocation], Action] = {
    Invocation: "call",
    Embed: "call",
    Validation: "validate",
    ToolInvocation: "call tool",
    _Loading: "load",
    _Inspection: "inspect",
    _ToolInspection: "inspect tool",
}


class _Stopped(Exception):
    """The run is ending. What a call returns from now on may be the work of the same signal."""


class PythonBackend:
    def __init__(
        self,
        interrupted: Callable[[], bool] = lambda: False,
        waiting: Callable[[], object] = lambda: None,
    ) -> None:
        """`waiting` is called now and then during a slow import, and may raise."""
        self._interrupted, self._waiting = interrupted, waiting
        self._pools: dict[object, _StepPool] = {}
        self._results: SimpleQueue[Returned | BaseException] = SimpleQueue()
        self._closed = False

    def inspect(self, code: Code) -> Returned:
        """Load the code, before any row. The value is an `Inspected`."""
        self.submit([(_ToolInspection if code.toolset else _Inspection)("", code)])
        while not (results := self.poll(_LOOK_SECONDS)):
            self._waiting()
        return results[0]

    def submit(self, calls: list[Invocation]) -> None:
        for call in calls:
            if (step := call.code.toolset or call.code) not in self._pools:
                self._pools[step] = _StepPool(self._results.put, self._is_ending)
            self._pools[step].put(call)

    def poll(self, timeout: float) -> list[Returned]:
        results = drain(self._results, timeout)
        returned = [each for each in results if isinstance(each, Returned)]
        for error in (each for each in results if not isinstance(each, Returned)):
            if not returned:
                raise error
            self._results.put(error)  # for the next poll, once these are stored
        return returned

    def stop(self) -> list[Returned]:
        self._closed = True
        return [each for each in drain(self._results, 0) if isinstance(each, Returned)]

    def close(self) -> None:
        self._closed = True
        end = time.monotonic() + interpreters.EXIT_SECONDS + 0.5
        for thread in (thread for pool in self._pools.values() for thread in pool.threads):
            thread.join(max(end - time.monotonic(), 0))

    def _is_ending(self) -> bool:
        return self._closed or self._interrupted()


class _StepPool:
    """Up to `concurrency` threads, each with an interpreter that it replaces when that is lost."""

    def __init__(
        self,
        deliver: Callable[[Returned | BaseException], None],
        is_ending: Callable[[], bool],
    ) -> None:
        self._deliver, self._is_ending = deliver, is_ending
        self._queue: PriorityQueue[tuple[int, int, Invocation]] = PriorityQueue()
        self._arrivals = itertools.count()
        self._slowest = 0.0
        self.threads: list[threading.Thread] = []

    def put(self, call: Invocation) -> None:
        self._queue.put((call.block, next(self._arrivals), call))
        if len(self.threads) < min(call.code.concurrency, self._queue.unfinished_tasks):
            self.threads.append(threading.Thread(target=self._serve, daemon=True))
            self.threads[-1].start()

    def _serve(self) -> None:
        # One step may have tools in a module, and tools that exist only in this process.
        slots = {is_live: _Slot(self._is_ending) for is_live in (False, True)}
        try:
            while not self._is_ending():
                try:
                    *_, call = self._queue.get(timeout=_LOOK_SECONDS)
                except Empty:
                    continue
                slot = slots[call.code.live is not None]
                timeout = call.code.timeout or max(DEFAULT_TIMEOUT, SLOW_FACTOR * self._slowest)
                result = slot.call(call, timeout)
                self._slowest = max(self._slowest, slot.slowest)
                self._queue.task_done()
                self._deliver(result)
        except _Stopped:
            pass
        except BaseException as error:
            self._deliver(error)
        finally:
            for slot in slots.values():
                slot.close()


class _Slot:
    """One call at a time, to an interpreter that is started when it is needed."""

    def __init__(self, is_ending: Callable[[], bool]) -> None:
        self._is_ending = is_ending
        self._loaded: set[Code] = set()
        self._interpreter: Interpreter | None = None
        self._idle, self.slowest = True, 0.0

    def call(self, call: Invocation, timeout: float) -> Returned:
        for _ in range(KILLS):
            result = self._attempt(call, timeout)
            if not result.transient:
                break
        return result

    def close(self) -> None:
        if self._interpreter:
            self._interpreter.close(self._idle)
        self._interpreter, self._loaded = None, set()

    def _attempt(self, call: Invocation, timeout: float) -> Returned:
        self._interpreter = self._interpreter or interpreters.start(call.code)
        if call.code not in self._loaded:
            self._loaded.add(call.code)
            # Importing is not part of a call's time.
            loaded = self._exchange(_Loading(call.key, call.code), DEFAULT_TIMEOUT)
            if loaded.error is not None:
                self.close()
                return replace(loaded, transient=loaded.transient or bool(call.key))
        began = time.monotonic()
        result = self._exchange(call, timeout)
        if self._idle:
            self.slowest = max(self.slowest, time.monotonic() - began)
        else:
            self.close()
        return result

    def _exchange(self, call: Invocation, timeout: float) -> Returned:
        interpreter = self._interpreter
        assert interpreter
        interpreter.send(_ACTIONS[type(call)], call.code, call.layers)
        self._idle, end, reference = False, time.monotonic() + timeout, call.code.reference
        result = None
        while result is None:
            try:
                if reply := interpreter.receive(_LOOK_SECONDS):
                    self._idle = True
                    result = Returned(call.key, json.loads(reply.json), reply.error)
                elif time.monotonic() > end:
                    error = f"{reference} took more than its timeout of {duration(timeout)}"
                    result = Returned(call.key, error=error, timed_out=timeout)
            except Died as died:
                result = Returned(call.key, error=f"{reference}: {died}", transient=died.outside)
            if self._is_ending():
                raise _Stopped
        return replace(result, modules=interpreter.modules)
