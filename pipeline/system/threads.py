"""How a thread is ended, and how its messages are read."""

from queue import Empty, SimpleQueue
from typing import TypeVar

T = TypeVar("T")


class Closed(BaseException):
    """Unwinds a thread whose owner has closed, past every `except Exception`."""


def drain(queue: SimpleQueue[T], timeout: float) -> list[T]:
    """Everything in the queue, waiting up to `timeout` seconds for the first item."""
    try:
        items = [queue.get(timeout=timeout)]
    except Empty:
        return []
    return items + [queue.get() for _ in range(queue.qsize())]
