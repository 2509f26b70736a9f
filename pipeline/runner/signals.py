"""Turns SIGINT and SIGTERM into one exception, and lets a run outlive its terminal."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


class Interrupted(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        super().__init__(signal.Signals(number).name)
        self.exit_code = 128 + number


class Signals:
    """Only the first signal raises, so that a second cannot cut short the commit that follows."""

    def __init__(self) -> None:
        self.caught: Interrupted | None = None
        self._deferring = False

    def check(self) -> None:
        """Raise a signal that was deferred, or swallowed where it landed."""
        if self.caught:
            raise self.caught

    @contextmanager
    def handled(self) -> Iterator[None]:
        handlers = {
            signal.SIGINT: self._raise,
            signal.SIGTERM: self._raise,
            signal.SIGHUP: signal.SIG_IGN,
        }
        if threading.current_thread() is not threading.main_thread():
            handlers = {}
        former = {number: signal.signal(number, each) for number, each in handlers.items()}  # type: ignore[arg-type]
        try:
            yield
        finally:
            for number, handler in former.items():
                signal.signal(number, handler)

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Raise only at a `check`, or at the end, so that the work is left in order."""
        was_deferring = self._deferring
        self._deferring = True
        try:
            yield
        finally:
            self._deferring = was_deferring
        self.check()

    @contextmanager
    def immediate(self) -> Iterator[None]:
        """Within `deferred`, around slow work that can be dropped anywhere."""
        was_deferring = self._deferring
        self._deferring = False
        try:
            self.check()
            yield
        finally:
            self._deferring = was_deferring

    def _raise(self, number: int, _: FrameType | None) -> None:
        if self.caught is None:
            self.caught = Interrupted(number)
            if not self._deferring:
                raise self.caught
