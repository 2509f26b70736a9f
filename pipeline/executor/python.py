"""The backend for the user's code, with a pool for each step."""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable
from queue import SimpleQueue

from pipeline.records.invocations import (
    Code,
    Invocation,
    Returned,
)
from pipeline.system.threads import drain
from pipeline.usercode import interpreters
from pipeline.usercode.pool import POLL_SECONDS, Inspection, StepPool, ToolInspection


class PythonBackend:
    def __init__(
        self,
        interrupted: Callable[[], bool] = lambda: False,
        waiting: Callable[[], object] = lambda: None,
    ) -> None:
        """`waiting` is called now and then during a slow import, and may raise."""
        self._interrupted, self._waiting = interrupted, waiting
        self._pools: dict[Hashable, StepPool] = {}
        self._results: SimpleQueue[Returned | BaseException] = SimpleQueue()
        self._inspected: dict[Hashable, Returned] = {}
        self._closed = False

    def inspect(self, code: Code) -> Returned:
        """Load the code, before any row. The value is an `Inspected`."""
        kind = ToolInspection if code.toolset else Inspection
        subject = (kind, code.reference, code.version, id(code.live))
        if subject not in self._inspected:
            self.submit([kind("", code)])
            while not (results := self.poll(POLL_SECONDS)):
                self._waiting()
            self._inspected[subject] = results[0]
        return self._inspected[subject]

    def submit(self, calls: list[Invocation]) -> None:
        for call in calls:
            if (step := call.code.step) not in self._pools:
                self._pools[step] = StepPool(self._results.put, self._is_ending)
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
