"""When a run must stop."""

from __future__ import annotations

import datetime as dt
import math
import re
import time

# Unlike time.monotonic(), this goes on while the machine sleeps.
ELAPSED = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)
UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
AMOUNT = r"(\d+(?:\.\d+)?) *(d|days?|h|hrs?|hours?|m|mins?|minutes?|s|secs?|seconds?) *"


def parse_time(text: str) -> dt.time:
    """Read `07:00`, `7:00`, `07:00:30` or `7am`. Raises ValueError with a message for the user."""
    found = re.fullmatch(r"(\d\d?)(?::(\d\d)(?::(\d\d))?)? *(am|pm)?", text.strip().lower())
    if found and (found[2] or found[4]):
        hour, minute, second = (int(part or 0) for part in found.groups()[:3])
        if hour in (range(1, 13) if found[4] else range(25)) and minute < 60 and second < 60:
            if found[4]:
                hour = hour % 12 + (12 if found[4] == "pm" else 0)
            return dt.time(hour % 24, minute, second)
    raise ValueError(f"{text!r} is not a time of day such as 07:00 or 23:30")


def parse_duration(text: str) -> float:
    """Read `6h`, `90m`, `1h30m` or `45s` as seconds. Raises ValueError as `parse_time` does."""
    words = text.strip().lower()
    amounts = re.findall(AMOUNT, words) if re.fullmatch(f"(?:{AMOUNT})+", words) else []
    seconds = sum(float(number) * UNITS[unit[0]] for number, unit in amounts)
    if not seconds:
        raise ValueError(f"{text!r} is not a length of time such as 6h, 90m or 1h30m")
    return seconds


def next_time(time_of_day: dt.time, after: dt.datetime) -> dt.datetime:
    """When the local clock next shows that time."""
    today = dt.datetime.combine(after.date(), time_of_day)
    return today if today > after else today + dt.timedelta(days=1)


class Deadline:
    """The earlier of a time of day and a duration from now. With neither, it never comes."""

    def __init__(self, until: str | None = None, duration: str | None = None) -> None:
        self._wall, self._elapsed = time.time(), time.clock_gettime(ELAPSED)
        now = dt.datetime.fromtimestamp(self._wall)
        self._until = next_time(parse_time(until), now) if until else None
        self._duration = parse_duration(duration) if duration else math.inf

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
