"""The backend for models on servers: a queue for each, and a thread for each open request."""

from __future__ import annotations

import itertools
import threading
import time
from collections.abc import Iterable
from functools import partial
from queue import Empty, PriorityQueue, SimpleQueue
from typing import TYPE_CHECKING, NamedTuple

from pipeline.feedback.errors import RunError
from pipeline.feedback.notices import Tell
from pipeline.feedback.summary import ServerUsage
from pipeline.records import Answer, Model, Request
from pipeline.servers.bodies import inexpressible
from pipeline.servers.keys import check_keys
from pipeline.servers.names import ServedNames
from pipeline.system.threads import Closed, drain

if TYPE_CHECKING:
    from pipeline.servers.model import ServedModel

STOP_SECONDS = 1.0  # to wait at a stop for the replies that are on their way, and are paid for
_POLL_SECONDS = 0.2


class _Spent(NamedTuple):
    """The tokens of one reply. An answer may take several."""

    host: str
    prompt_tokens: int
    completion_tokens: int


# Text is a notice. A `threading.Event` is set when it is received.
_Event = Answer | _Spent | str | threading.Event | Exception


class ServerBackend:
    """Nothing is sent or imported before the first request, so a finished job needs no server."""

    def __init__(self, models: Iterable[Model], tell: Tell) -> None:
        self._models, self._tell = list(models), tell
        self._pools: dict[tuple[str | None, ...], _RequestPool] = {}
        self._events: SimpleQueue[_Event] = SimpleQueue()
        self._ending = threading.Event()
        self._catching_up = threading.Lock()
        self._failure: Exception | None = None
        self._started: float | None = None
        self._asked: dict[str, Model] = {}  # by the key of each request that is open
        self.usage: dict[str, ServerUsage] = {}  # by host
        self.generated = 0
        self.names: ServedNames | None = None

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
            self._asked[call.key] = call.model
            if reason := inexpressible(call):
                self._events.put(Answer(call.key, finish_reason="error", error=reason))
            else:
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

            count = partial(self._report_tokens, model.host)
            served = ServedModel(model, self._events.put, self._sleep, count, self._catch_up)
            limit = min(each.concurrency for each in self._models if _endpoint(each) == endpoint)
            self._pools[endpoint] = _RequestPool(served, limit, self._events, self._ending)
        return self._pools[endpoint]

    def _sleep(self, seconds: float) -> None:
        if self._ending.wait(seconds):
            raise Closed

    def _catch_up(self) -> None:
        """Lets one large reply in for each poll, so that answers do not pile up in the run."""
        with self._catching_up:
            received = threading.Event()
            self._events.put(received)
            self._sleep(0)
            while not received.wait(_POLL_SECONDS):
                self._sleep(0)

    def _receive(self, timeout: float) -> list[Answer]:
        answers = []
        for event in drain(self._events, timeout):
            if isinstance(event, Answer):
                if self._is_from_pinned_model(event):
                    answers.append(event)
                    self.generated += 1
            elif isinstance(event, _Spent):
                self._count(event)
            elif isinstance(event, str):
                self._tell(event)
            elif isinstance(event, threading.Event):
                event.set()
            else:
                self._failure = self._failure or event
        return answers

    def _is_from_pinned_model(self, answer: Answer) -> bool:
        """Another model's answer is not stored, and it stops the run."""
        model = self._asked.pop(answer.key)
        try:
            if self.names and answer.served_by:
                self.names.check(model, answer.served_by)
        except RunError as error:
            self._failure = self._failure or error
            self._ending.set()
            return False
        return True

    def _report_tokens(self, host: str, prompt_tokens: int, completion_tokens: int) -> None:
        self._events.put(_Spent(host, prompt_tokens, completion_tokens))

    def _count(self, spent: _Spent) -> None:
        unused = ServerUsage(requests=0, prompt_tokens=0, completion_tokens=0, without_usage=0)
        usage = self.usage.setdefault(spent.host, unused)
        usage["requests"] += 1
        usage["prompt_tokens"] += spent.prompt_tokens
        usage["completion_tokens"] += spent.completion_tokens
        usage["without_usage"] += not spent.prompt_tokens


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
                del answer  # or each idle thread would hold its last one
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
