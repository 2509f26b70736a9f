"""When a run must stop."""

from __future__ import annotations

import datetime as dt
import math
import time

# Unlike time.monotonic(), this goes on while the machine sleeps.
ELAPSED = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)


def next_time(time_of_day: dt.time, after: dt.datetime) -> dt.datetime:
    """When the local clock next shows that time."""
    today = dt.datetime.combine(after.date(), time_of_day)
    return today if today > after else today + dt.timedelta(days=1)


class Deadline:
    """The earlier of a time of day and a duration from now. With neither, it never comes."""

    def __init__(self, until: dt.time | None = None, duration: dt.timedelta | None = None) -> None:
        self._wall, self._elapsed = time.time(), time.clock_gettime(ELAPSED)
        now = dt.datetime.fromtimestamp(self._wall)
        self._until = None if until is None else next_time(until, now)
        self._duration = math.inf if duration is None else duration.total_seconds()

    def remaining(self) -> float:
        """Seconds left. Ask often: sleep and a change of clock or time zone all move it."""
        now = time.time()
        # A clock that is set back does not lengthen a duration.
        left = self._duration - max(now - self._wall, time.clock_gettime(ELAPSED) - self._elapsed)
        if self._until:
            time.tzset()
            left = min(left, self._until.timestamp() - now)
        return max(left, 0.0)

    def passed(self) -> bool:
        return self.remaining() == 0
