"""The backend for models on servers: a queue for each, and a thread for each open request."""

from __future__ import annotations

import itertools
import threading
import time
from collections import Counter
from collections.abc import Iterable
from queue import Empty, PriorityQueue, SimpleQueue
from typing import TYPE_CHECKING

from pipeline.feedback.notices import Tell
from pipeline.feedback.summary import ServerUsage
from pipeline.records import Answer, Model, Request
from pipeline.servers.bodies import inexpressible
from pipeline.servers.keys import check_keys
from pipeline.system.queues import drain
from pipeline.workers.background import Closed

if TYPE_CHECKING:
    from pipeline.servers.model import ServedModel

STOP_SECONDS = 1.0  # to wait at a stop for the replies that are on their way, and are paid for
_POLL_SECONDS = 0.2

_Event = Answer | str | Exception  # text is a notice


class ServerBackend:
    """Nothing is sent or imported before the first request, so a finished job needs no server."""

    def __init__(self, models: Iterable[Model], tell: Tell) -> None:
        self._models, self._tell = list(models), tell
        self._pools: dict[tuple[str | None, ...], _RequestPool] = {}
        self._events: SimpleQueue[_Event] = SimpleQueue()
        self._ending = threading.Event()
        self._failure: Exception | None = None
        self._started: float | None = None
        self._hosts: dict[str, str] = {}  # of each request that is open
        self.usage: dict[str, ServerUsage] = {}  # by host
        self.generated = 0
        served = Counter(name for name, _ in {(model.name, model.url) for model in self._models})
        for name in (name for name, addresses in served.items() if addresses > 1):
            tell(
                f"Several servers have a model named {name}. An answer is stored by that name "
                "alone, so one server's is reused for another. Serve different models under "
                "different names."
            )

    def seconds(self) -> float:
        return time.monotonic() - self._started if self._started else 0.0

    def seconds_each(self, model: Model) -> float | None:
        """What a request has added to the time, with as many at once as the model allows."""
        pool = self._pools.get(_endpoint(model))
        return pool.seconds / pool.answered / pool.concurrency if pool and pool.answered else None

    def submit(self, calls: list[Request]) -> None:
        if self._started is None:
            check_keys(self._models)
            self._started = time.monotonic()
        for call in sorted(calls, key=_urgency):
            if reason := inexpressible(call):
                self._events.put(Answer(call.key, finish_reason="error", error=reason))
            else:
                self._hosts[call.key] = call.model.host
                self._pool(call.model).put(call)

    def poll(self, timeout: float) -> list[Answer]:
        """Raises `RunError` once it cannot go on, after all earlier answers."""
        if self._failure:
            raise self._failure
        return self._receive(timeout)

    def stop(self) -> list[Answer]:
        self._ending.set()
        _join(self._pools.values(), STOP_SECONDS)
        return self._receive(0)

    def close(self) -> None:
        self._ending.set()
        for pool in self._pools.values():
            pool.served.close()

    def _pool(self, model: Model) -> _RequestPool:
        """Steps that ask the same model share its `concurrency`, and the lowest holds."""
        if (endpoint := _endpoint(model)) not in self._pools:
            from pipeline.servers.model import ServedModel  # slow to import

            served = ServedModel(model, self._events.put, self._sleep)
            limit = min(each.concurrency for each in self._models if _endpoint(each) == endpoint)
            self._pools[endpoint] = _RequestPool(served, limit, self._events, self._ending)
        return self._pools[endpoint]

    def _sleep(self, seconds: float) -> None:
        if self._ending.wait(seconds):
            raise Closed

    def _receive(self, timeout: float) -> list[Answer]:
        answers = []
        for event in drain(self._events, timeout):
            if isinstance(event, Answer):
                answers.append(event)
                self._count(event)
            elif isinstance(event, str):
                self._tell(event)
            else:
                self._failure = self._failure or event
        return answers

    def _count(self, answer: Answer) -> None:
        self.generated += 1
        if not (host := self._hosts.pop(answer.key, None)):
            return
        usage = self.usage.setdefault(
            host, {"requests": 0, "prompt_tokens": 0, "completion_tokens": 0, "without_usage": 0}
        )
        usage["requests"] += 1
        usage["prompt_tokens"] += answer.prompt_tokens
        usage["completion_tokens"] += answer.completion_tokens
        usage["without_usage"] += not (answer.prompt_tokens or answer.error)


class _RequestPool:
    """Its threads are daemons, since nothing can interrupt one that waits for a reply."""

    def __init__(
        self,
        served: ServedModel,
        concurrency: int,
        events: SimpleQueue[_Event],
        ending: threading.Event,
    ) -> None:
        self.served, self.concurrency = served, concurrency
        self._events, self._ending = events, ending
        self._queue: PriorityQueue[tuple[tuple[int, int], int, Request]] = PriorityQueue()
        self._arrivals = itertools.count()
        self.threads: list[threading.Thread] = []
        self.answered, self.seconds = 0, 0.0

    def put(self, request: Request) -> None:
        self._queue.put((_urgency(request), next(self._arrivals), request))
        if len(self.threads) < min(self.concurrency, self._queue.unfinished_tasks):
            self.threads.append(threading.Thread(target=self._serve, daemon=True))
            self.threads[-1].start()

    def _serve(self) -> None:
        try:
            while not self._ending.is_set():
                try:
                    *_, request = self._queue.get(timeout=_POLL_SECONDS)
                except Empty:
                    continue
                began = time.monotonic()
                answer = self.served.answer(request)
                self.seconds += time.monotonic() - began
                self.answered += 1
                self._queue.task_done()
                self._events.put(answer)
        except Closed:
            pass
        except Exception as error:
            self._ending.set()
            self._events.put(error)


def _endpoint(model: Model) -> tuple[str | None, ...]:
    return model.url, model.name, model.key_env


def _urgency(request: Request) -> tuple[int, int]:
    return -request.priority, request.block


def _join(pools: Iterable[_RequestPool], seconds: float) -> None:
    end = time.monotonic() + seconds
    for thread in (thread for pool in pools for thread in pool.threads):
        thread.join(max(end - time.monotonic(), 0))
