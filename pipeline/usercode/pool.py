"""Makes one step's calls to the user's code: a queue, and a thread to watch each call."""

from __future__ import annotations

import itertools
import json
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from queue import Empty, PriorityQueue

from pipeline.feedback.wording import duration
from pipeline.records.calls import (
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

DEFAULT_TIMEOUT = 600.0
SLOW_FACTOR = 10  # with no `timeout`, a call also gets this many times the slowest so far
MOST_ATTEMPTS = 3  # at a call whose process is killed from outside
POLL_SECONDS = 0.05


class _Loading(Invocation):
    """Imports the code."""


class Inspection(Invocation):
    """Asks what the code is."""


class ToolInspection(Invocation):
    """Asks how a model would call it."""


_ACTIONS: dict[type[Invocation], Action] = {
    Invocation: "call",
    Embed: "call",
    Validation: "validate",
    ToolInvocation: "call tool",
    _Loading: "load",
    Inspection: "inspect",
    ToolInspection: "inspect tool",
}


class _Stopped(Exception):
    """The run is ending. What a call returns from now on may be the work of the same signal."""


class StepPool:
    """Up to `concurrency` threads, each with an interpreter that it replaces when that is lost.

    A ThreadPoolExecutor has no priorities, and would make the program wait for a hung call at exit.
    """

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
                    *_, call = self._queue.get(timeout=POLL_SECONDS)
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
        for _ in range(MOST_ATTEMPTS):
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
                # Only the inspection before a run has no key. If that loaded it, a later run may.
                return replace(loaded, transient=loaded.transient or bool(call.key))
        began = time.monotonic()
        result = self._exchange(call, timeout)
        if call.key:  # an inspection is not stored, so what it read goes with the first result
            result = replace(result, files=self._interpreter.files)
            self._interpreter.files = {}
        if self._idle:
            self.slowest = max(self.slowest, time.monotonic() - began)
        else:
            self.close()
        return result

    def _exchange(self, call: Invocation, timeout: float) -> Returned:
        interpreter = self._interpreter
        assert interpreter
        action = "call and track" if call.tracks_reads else _ACTIONS[type(call)]
        interpreter.send(action, call.code, call.layers)
        self._idle, end, reference = False, time.monotonic() + timeout, call.code.reference
        result = None
        while result is None:
            try:
                if reply := interpreter.receive(POLL_SECONDS):
                    self._idle = True
                    value = json.loads(reply.json)
                    result = Returned(call.key, value, reply.error, reads=reply.reads)
                elif time.monotonic() > end:
                    error = f"{reference} took more than its timeout of {duration(timeout)}"
                    result = Returned(call.key, error=error, timed_out=timeout)
            except Died as died:
                result = Returned(call.key, error=f"{reference}: {died}", transient=died.was_killed)
            if self._is_ending():
                raise _Stopped
        return result
