"""The unanswered requests, and the search among them for one that kills the engine."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace
from enum import Enum, auto

from pipeline.records import Answer, Request


class Death(Enum):
    CRASH = auto()
    KILL = auto()  # which may have come from anyone
    GPU = auto()  # an error of a GPU that has just answered other requests
    SPELL = auto()  # an error of a GPU that may be failing at everything


# How often a request must be alone with an engine that dies in one way, before it is blamed.
DEATHS_ALONE = {Death.CRASH: 3, Death.KILL: 6, Death.GPU: 6, Death.SPELL: 25}


class Backlog:
    """Finds a request that crashes the engine, by bisection.

    Most crashes are no request's fault, so after one the engine gets everything again. Requests
    that see a second are split in halves, and each half runs with all the others held back.
    """

    def __init__(self) -> None:
        self._requests: dict[str, Request] = {}
        self._unsent: dict[str, Request] = {}
        self._groups: list[list[str]] = []  # a stack: the last one is on trial
        self._deaths: Counter[str] = Counter()
        self._alone: dict[str, Counter[Death]] = defaultdict(Counter)

    def __contains__(self, key: str) -> bool:
        return key in self._requests

    @property
    def is_bisecting(self) -> bool:
        return bool(self._groups)

    @property
    def in_engine(self) -> int:
        return len(self._requests) - len(self._unsent)

    def add(self, requests: Iterable[Request]) -> None:
        for request in requests:
            if request.key not in self._requests:
                self._requests[request.key] = self._unsent[request.key] = request

    def remove(self, keys: Iterable[str]) -> None:
        for key in keys:
            for table in (self._requests, self._unsent, self._deaths, self._alone):
                table.pop(key, None)

    def mark_answered(self, answers: Iterable[Answer]) -> bool:
        """Whether any was final. After a death, an unfinished one goes on from where it was."""
        before = len(self._requests)
        for answer in answers:
            if answer.finish_reason == "unfinished":
                self._requests[answer.key] = replace(self._requests[answer.key], resume=answer)
            else:
                self.remove([answer.key])
        return len(self._requests) < before

    def take(self) -> list[Request]:
        """What the engine should be given now."""
        while self._groups and not any(key in self._requests for key in self._groups[-1]):
            self._groups.pop()
        keys = self._groups[-1] if self._groups else list(self._unsent)
        return [self._unsent.pop(key) for key in keys if key in self._unsent]

    def take_back(self) -> None:
        """Take everything back from an engine whose end was no request's fault."""
        self._unsent = dict(self._requests)

    def blame(self, running: list[str], death: Death) -> str | None:
        """Take everything back from a dead engine. Returns the culprit, once it is certain."""
        sent = [key for key in self._requests if key not in self._unsent]
        self.take_back()
        if not sent:
            return None
        if self._groups:
            self._groups.pop()
        if len(sent) == 1:
            (key,) = sent
            self._alone[key][death] += 1
            if self._alone[key][death] >= DEATHS_ALONE[death]:
                self.remove([key])
                return key
        present = [key for key in running if key in self._requests] or sent
        self._deaths.update(present)
        suspects = [key for key in present if self._deaths[key] > 1]
        half = len(suspects) // 2
        self._groups += filter(None, [suspects[half:], suspects[:half]])
        if self._groups:
            self._try_a_bystander()
        return None

    def _try_a_bystander(self) -> None:
        """An engine that dies of anything is broken, and no request should be blamed for it."""
        for key in reversed(self._requests):
            if key not in self._deaths:
                self._groups.append([key])
                return
