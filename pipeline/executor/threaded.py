"""The base of the backends whose calls block: pools of threads that take the most urgent first."""

from __future__ import annotations

import itertools
import threading
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from functools import partial
from queue import Empty, PriorityQueue, SimpleQueue
from typing import Generic, NamedTuple, TypeVar

from pipeline.records import Request
from pipeline.records.calls import Call, Result
from pipeline.system.threads import Closed, drain

C = TypeVar("C", bound=Call)
R = TypeVar("R", bound=Result)

POLL_SECONDS = 0.1  # between a waiting thread's looks at whether the run is ending


class _Withdrawn(BaseException):
    """Unwinds one call, past every `except Exception`."""


class _Task(NamedTuple, Generic[C]):
    """One submission of a call. A key that is withdrawn and submitted again has a new one."""

    urgency: tuple[int, int]
    arrival: int  # no two are equal, so sorting never compares the calls
    call: C


@dataclass
class _Pool(Generic[C]):
    queue: PriorityQueue[_Task[C]] = field(default_factory=PriorityQueue)
    threads: list[threading.Thread] = field(default_factory=list)


class ThreadedBackend(ABC, Generic[C, R]):
    """Makes each call on a thread of its pool. A withdrawn call that is still queued is not made.

    A ThreadPoolExecutor has no priorities, and would make the program wait for a hung call at exit.
    """

    def __init__(self) -> None:
        self._pools: defaultdict[Hashable, _Pool[C]] = defaultdict(_Pool)
        self._wanted: dict[str, _Task[C]] = {}
        self._arrivals = itertools.count()
        self._this_thread = threading.local()
        self._ending = threading.Event()
        # What the pools' threads leave for the run's thread to do, and what comes of that.
        self._errands: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._results: list[R] = []
        self._failure: BaseException | None = None

    def submit(self, calls: list[C]) -> None:
        for call in sorted(calls, key=_urgency):
            task = _Task(_urgency(call), next(self._arrivals), call)
            self._wanted[call.key] = task
            name, size = self._pool_for(call)
            pool = self._pools[name]
            pool.queue.put(task)
            if len(pool.threads) < min(size, pool.queue.unfinished_tasks):
                thread = threading.Thread(target=self._serve, args=[pool], daemon=True)
                pool.threads.append(thread)
                thread.start()

    def withdraw(self, keys: list[str]) -> None:
        for key in keys:
            self._wanted.pop(key, None)

    def poll(self, timeout: float) -> list[R]:
        """Raises what a thread raised, after all earlier results."""
        if self._failure:
            raise self._failure
        return self._receive(timeout)

    @abstractmethod
    def _pool_for(self, call: C) -> tuple[Hashable, int]:
        """The name of the call's pool, and the most threads that it may have."""

    @abstractmethod
    def _caller(self) -> AbstractContextManager[Callable[[list[C]], list[R]]]:
        """The function with which one thread makes each batch of calls, for as long as it lives."""

    def _share_of_batch(self, call: C) -> float:
        """A thread takes calls from its queue until their shares add up to 1."""
        return 1

    @abstractmethod
    def _finish(self, call: C, result: R, is_wanted: bool) -> R | None:
        """On the run's thread: the result as `poll` should give it, if at all."""

    def _serve(self, pool: _Pool[C]) -> None:
        try:
            with self._caller() as make_calls:
                while not self._is_ending():
                    self._make_next_calls(pool, make_calls)
        except Closed:
            pass
        except BaseException as error:
            self._ending.set()
            self._errands.put(partial(self._fail, error))

    def _make_next_calls(self, pool: _Pool[C], make_calls: Callable[[list[C]], list[R]]) -> None:
        taken = self._take_batch(pool)
        tasks = list(filter(self._is_wanted, taken))
        self._this_thread.tasks = tasks
        results = []
        if tasks:
            with suppress(_Withdrawn):
                results = make_calls([task.call for task in tasks])
        self._this_thread.tasks = []
        for _ in taken:
            pool.queue.task_done()  # first, or the call that a result leads to would start a thread
        for task, result in zip(tasks, results, strict=False):
            self._errands.put(partial(self._take_result, task, result))

    def _take_batch(self, pool: _Pool[C]) -> list[_Task[C]]:
        """It waits for the first call only."""
        tasks: list[_Task[C]] = []
        filled = 0.0
        with suppress(Empty):
            while filled < 1:
                tasks.append(pool.queue.get(block=not tasks, timeout=POLL_SECONDS))
                filled += self._share_of_batch(tasks[-1].call)
        return tasks

    def _sleep(self, seconds: float) -> None:
        """Within a call, which ends here if it has been withdrawn or the run is ending."""
        if self._ending.wait(seconds):
            raise Closed
        if not any(map(self._is_wanted, self._this_thread.tasks)):
            raise _Withdrawn

    def _is_wanted(self, task: _Task[C]) -> bool:
        return self._wanted.get(task.call.key) is task

    def _is_ending(self) -> bool:
        return self._ending.is_set()

    def _has_threads(self) -> bool:
        return any(thread.is_alive() for pool in self._pools.values() for thread in pool.threads)

    def _receive(self, timeout: float) -> list[R]:
        for errand in drain(self._errands, timeout):
            errand()
        results = self._results
        self._results = []
        return results

    def _take_result(self, task: _Task[C], result: R) -> None:
        is_wanted = self._is_wanted(task)
        if is_wanted:
            del self._wanted[task.call.key]
        finished = self._finish(task.call, result, is_wanted)
        if finished is not None:
            self._results.append(finished)

    def _fail(self, error: BaseException) -> None:
        self._ending.set()
        self._failure = self._failure or error

    def _end(self, seconds: float) -> None:
        """Start no more calls, and wait up to so long for the threads."""
        self._ending.set()
        end = time.monotonic() + seconds
        for pool in self._pools.values():
            for thread in pool.threads:
                thread.join(max(end - time.monotonic(), 0))


def _urgency(call: Call) -> tuple[int, int]:
    """The lowest goes first: a later step's request, and then an earlier block of rows."""
    priority = call.priority if isinstance(call, Request) else 0
    return -priority, call.block
