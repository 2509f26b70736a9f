import datetime as dt
import time

import pytest

from pipeline.overnight.machine import Deadline

HOUR = 3600
SEVEN, SIX_HOURS = dt.time(7), dt.timedelta(hours=6)
BERLIN, LONDON = "CET-1CEST,M3.5.0,M10.5.0/3", "GMT0BST,M3.5.0/1,M10.5.0"


class Clocks:
    def __init__(self, monkeypatch):
        self.wall = self.elapsed = 0.0
        monkeypatch.setattr(time, "time", lambda: self.wall)
        monkeypatch.setattr(time, "clock_gettime", lambda _: self.elapsed)

    def set(self, local):
        self.wall = dt.datetime.fromisoformat(local).timestamp()

    def advance(self, seconds):
        self.wall, self.elapsed = self.wall + seconds, self.elapsed + seconds


@pytest.fixture
def clocks():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", BERLIN)
        time.tzset()
        yield Clocks(patch)
    time.tzset()


@pytest.mark.parametrize(
    ("start", "hours"),
    [
        ("2026-01-10 23:00", 8),
        ("2026-01-10 06:00", 1),
        ("2026-01-10 07:00", 24),
        ("2026-03-28 23:00", 7),  # the clocks go forward
        ("2026-10-24 23:00", 9),  # and back
    ],
)
def test_until_is_the_next_time_the_clock_shows_it(clocks, start, hours):
    clocks.set(start)
    deadline = Deadline(until=SEVEN)
    clocks.advance(hours * HOUR - 1)
    assert deadline.remaining() == 1 and not deadline.passed()
    clocks.advance(1)
    assert deadline.passed()


@pytest.mark.parametrize("limit", [{"until": SEVEN}, {"duration": SIX_HOURS}])
def test_a_deadline_slept_through_has_passed(clocks, limit):
    clocks.set("2026-01-10 23:00")
    deadline = Deadline(**limit)
    clocks.wall += 30 * HOUR
    assert deadline.passed()


def test_a_clock_set_back_moves_until_but_not_a_duration(clocks):
    clocks.set("2026-01-10 23:00")
    until, duration = Deadline(until=SEVEN), Deadline(duration=SIX_HOURS)
    clocks.advance(5 * HOUR)
    clocks.wall -= 2 * HOUR
    assert (until.remaining(), duration.remaining()) == (5 * HOUR, HOUR)


def test_until_follows_a_change_of_time_zone(clocks):
    clocks.set("2026-01-10 23:00")
    deadline = Deadline(until=SEVEN)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", LONDON)
        assert deadline.remaining() == 9 * HOUR


def test_the_earlier_limit_counts(clocks):
    clocks.set("2026-01-10 23:00")
    assert Deadline(SEVEN, SIX_HOURS).remaining() == 6 * HOUR
    assert Deadline(dt.time(0), SIX_HOURS).remaining() == HOUR
    assert not Deadline().passed()
