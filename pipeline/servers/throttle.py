"""Sends fewer requests at once while a server cannot hold them all in its context."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import TypeVar

from pipeline.feedback.errors import Tell
from pipeline.servers.failures import Crowded, Refusal

T = TypeVar("T")

_REPLIES_TO_GROW = 50  # a crowded batch fails whole, so trying one more request must be rare


class Throttle:
    """The limit halves when the server is crowded, and then grows by one at a time."""

    def __init__(self, limit: int, warn: Tell) -> None:
        self._limit = limit
        self._warn = warn
        self._open = 0
        self._replies = 0  # since the limit last changed
        self._changed = threading.Condition()

    def run(self, send: Callable[[], T]) -> T:
        """Raises `Refusal` if the request does not fit even when it is alone."""
        while True:
            limit = self._enter()
            try:
                reply = send()
            except Crowded as failure:
                if limit == 1:
                    raise Refusal(f"{failure}, with no other request open") from None
                self._shrink(limit)
            else:
                self._grow()
                return reply
            finally:
                self._leave()

    def _enter(self) -> int:
        with self._changed:
            self._changed.wait_for(lambda: self._open < self._limit)
            self._open += 1
            return self._limit

    def _leave(self) -> None:
        with self._changed:
            self._open -= 1
            self._changed.notify_all()

    def _shrink(self, limit: int) -> None:
        """The requests that were let in under one limit fail together, and lower it once."""
        with self._changed:
            if self._limit >= limit:
                self._limit = max(self._open // 2, 1)
            self._replies = 0
        self._warn("has too little context for so many requests at once, so fewer are sent")

    def _grow(self) -> None:
        with self._changed:
            self._replies += 1
            if self._replies == _REPLIES_TO_GROW:
                self._limit += 1
                self._replies = 0
