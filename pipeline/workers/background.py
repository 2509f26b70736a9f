"""A worker whose state belongs to one thread of its own, reached through two queues."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from queue import SimpleQueue

from pipeline.records import Request, Usage
from pipeline.system.queues import drain
from pipeline.workers.base import ENGINE_CAPACITY
from pipeline.workers.messages import Cancel, Event, Save, Submit

CLOSING_SECONDS = 1.0


class Closed(BaseException):
    """Unwinds the worker's thread, past every `except Exception`."""


class BackgroundWorker(ABC):
    """Keeps its engines fed and alive while the run is busy with a commit or a slow step."""

    def __init__(self) -> None:
        self.usage = Usage()
        self.capacity = ENGINE_CAPACITY
        self._inbox: SimpleQueue[object] = SimpleQueue()
        self._events: SimpleQueue[list[Event]] = SimpleQueue()
        self._failure: Exception | None = None
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._main, daemon=True)
        self._thread.start()

    def submit(self, requests: list[Request]) -> None:
        self._inbox.put(Submit(list(requests)))

    def cancel(self, keys: list[str]) -> None:
        self._inbox.put(Cancel(list(keys)))

    def save(self) -> None:
        self._inbox.put(Save())

    def poll(self, timeout: float) -> list[Event]:
        if self._failure and self._events.empty():
            raise self._failure
        return [event for events in drain(self._events, max(timeout, 0)) for event in events]

    def close(self) -> None:
        self._closed.set()
        self._inbox.put(None)
        self._thread.join(CLOSING_SECONDS)

    @abstractmethod
    def _work(self) -> None:
        """Serve the inbox until `Closed` is raised. Any other exception reaches `poll`."""

    def _main(self) -> None:
        try:
            self._work()
        except Closed:
            pass
        except Exception as error:
            self._failure = error
            self._events.put([])

    def _emit(self, *events: Event) -> None:
        if events:
            self._events.put(list(events))

    def _receive(self, timeout: float) -> list[object]:
        messages = drain(self._inbox, timeout)
        if self._closed.is_set():
            raise Closed
        return messages

    def _sleep(self, seconds: float) -> None:
        if self._closed.wait(seconds):
            raise Closed
