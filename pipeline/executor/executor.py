"""Looks each call up, sends what is missing to its backend, and stores what comes back."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Generic, NamedTuple, Protocol, TypeVar, cast

from pipeline.executor.stored_answers import StoredAnswers
from pipeline.executor.stored_returns import StoredReturns
from pipeline.records import Answer, Request
from pipeline.records.calls import Call, Invocation, Result, Returned, Unavailable
from pipeline.records.engine import NO_WIDTH, Width
from pipeline.store import Answers, Store

W = TypeVar("W")  # whoever waits for a result
C = TypeVar("C", bound=Call)

_TURN_SECONDS = 0.01  # spent waiting for one backend while another is busy too


class CallBackend(Protocol[C]):
    """Makes calls elsewhere, so that a slow one holds nothing else up."""

    @property
    def width(self) -> Width:
        """`NO_WIDTH`, if no call should be made only to keep it busy."""

    def submit(self, calls: list[C]) -> None:
        """Queue calls, of the kinds that it was attached for, without waiting."""

    def withdraw(self, keys: list[str]) -> None:
        """Nobody waits for these submitted calls any more. A key may be submitted again."""

    def poll(self, timeout: float) -> Sequence[Result]:
        """The results that are ready, waiting up to `timeout` seconds for one."""

    def stop(self) -> Sequence[Result]:
        """The run is ending: whatever can be saved within a few seconds."""


class Served(Request):
    """The kind to attach a backend for, to be sent every request whose model is on a server."""


class Delivery(NamedTuple, Generic[W]):
    waiter: W
    result: Result
    was_sent: bool  # of the calls that ask the same, only the first is


class Executor(Generic[W]):
    """A call of a kind that has no backend is `Unavailable`, unless its result is stored."""

    def __init__(self, answers: Answers, index: Store, retry_failed: bool = False) -> None:
        self.retry_failed = retry_failed
        self._facts = index.facts
        self.sent = 0
        self._answers = StoredAnswers(answers)
        self._returns = StoredReturns(answers, index.facts)
        self._backends: dict[type, CallBackend[Call]] = {}
        self._outbox: defaultdict[CallBackend[Call], list[Call]] = defaultdict(list)
        self._open: Counter[CallBackend[Call]] = Counter()
        self._calls: dict[str, Call] = {}
        self._waiters: dict[Hashable, tuple[Call, list[W]]] = {}  # with the call that was sent
        self._released: list[str] = []

    def attach(self, backend: CallBackend[C], *kinds: type[C]) -> None:
        self._backends |= dict.fromkeys(kinds, cast(CallBackend[Call], backend))

    @property
    def width(self) -> Width:
        return max([NO_WIDTH, *(backend.width for backend in self._backends.values())])

    @property
    def idle_places(self) -> Width:
        """How many more calls a backend could work on at once. Only one that is busy counts, so
        that a job whose answers are all stored starts none."""
        under_way = self._open + Counter({each: len(calls) for each, calls in self._outbox.items()})
        full = [backend.width.full - calls for backend, calls in under_way.items()]
        efficient = [backend.width.efficient - calls for backend, calls in under_way.items()]
        return Width(max([0, *full]), max([0, *efficient]))

    def look_up(self, request: Request) -> Answer:
        """The stored answer, or else one that `is_missing`."""
        return self._answers.find(request) or Answer(request.key, finish_reason="unfinished")

    def ask(self, call: Call, waiter: W) -> Result | None:
        """The result, or None if `poll` will deliver it."""
        found: Answer | Returned | None
        shared_key = _coalescing_key(call)
        if under_way := self._waiters.get(shared_key):
            under_way[1].append(waiter)
            return None
        if isinstance(call, Invocation):
            found = self._returns.find(call)
        elif (found := self._answers.find(call)) and found.finish_reason == "unfinished":
            call = replace(call, resume=found)
            found = None
        if found and not (found.error is not None and self.retry_failed):
            return found
        if not (backend := self._backends.get(kind_of(call))):
            return Unavailable(call.key)
        self._calls[call.key] = call
        self._waiters[shared_key] = call, [waiter]
        self._outbox[backend].append(call)
        self.sent += 1
        return None

    def withdraw(self, asked: Iterable[tuple[Call, W]]) -> None:
        """These no longer wait. A call that nobody else waits for is dropped by its backend."""
        unwanted = defaultdict[CallBackend[Call], set[str]](set)
        for call, waiter in asked:
            shared_key = _coalescing_key(call)
            sent, waiters = self._waiters.get(shared_key, (call, []))
            if waiter in waiters:
                waiters.remove(waiter)
                if not waiters:
                    del self._waiters[shared_key]
                    del self._calls[sent.key]
                    unwanted[self._backends[kind_of(sent)]].add(sent.key)
        for backend, keys in unwanted.items():
            unsent = self._outbox.pop(backend, [])
            if wanted := [call for call in unsent if call.key not in keys]:
                self._outbox[backend] = wanted
            if submitted := keys - {call.key for call in unsent}:
                backend.withdraw(sorted(submitted))
                self._open[backend] -= len(submitted)

    def release(self, key: str) -> None:
        """The engine need no longer hold the KV of this answered request; see `Reuse`."""
        self._released.append(key)

    def poll(self, timeout: float) -> list[Delivery[W]]:
        """Send the calls gathered so far, and wait up to `timeout` seconds for a result."""
        if self._released:
            self._backends[Request].withdraw(self._released)
            self._released = []
        while self._outbox:
            backend, calls = self._outbox.popitem()
            backend.submit(calls)
            self._open[backend] += len(calls)
        busy = list(+self._open)
        wait = timeout if len(busy) == 1 else min(timeout, _TURN_SECONDS)
        return [
            each
            for backend in busy
            for each in self._store_and_deliver(backend, backend.poll(wait))
        ]

    def stop(self) -> list[Delivery[W]]:
        return [
            each
            for backend in +self._open
            for each in self._store_and_deliver(backend, backend.stop())
        ]

    def _store_and_deliver(
        self, backend: CallBackend[Call], results: Sequence[Result]
    ) -> list[Delivery[W]]:
        pairs = [(self._calls[each.key], each) for each in results if each.key in self._calls]
        self._store(pairs)
        deliveries = []
        for call, result in pairs:
            if isinstance(result, Answer) and result.finish_reason == "unfinished":
                continue
            del self._calls[call.key]
            self._open[backend] -= 1
            _, waiters = self._waiters.pop(_coalescing_key(call))
            for number, waiter in enumerate(waiters):
                deliveries.append(Delivery(waiter, result, not number))
        return deliveries

    def _store(self, pairs: list[tuple[Call, Result]]) -> None:
        answered = []
        for call, result in pairs:
            if not isinstance(result, Unavailable) and result.transient:
                self._facts.retry = True  # it is not stored, so the next run makes the call again
            elif isinstance(call, Request) and isinstance(result, Answer):
                answered.append((call, result))
            elif isinstance(call, Invocation) and isinstance(result, Returned):
                self._returns.save(call, result)
        self._answers.save(answered)


def kind_of(call: Call) -> type[Call]:
    return Served if isinstance(call, Request) and call.model.url else type(call)


def _coalescing_key(call: Call) -> Hashable:
    """Equal for calls that one result serves."""
    if isinstance(call, Request):
        return call.text_key, call.sampling.max_tokens, call.sampling.stop_repetition, call.doom
    return call.key
