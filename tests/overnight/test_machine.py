import datetime as dt
import os
import threading

import psutil
import pytest

from pipeline.overnight import awake, queue
from pipeline.overnight.deadline import Deadline
from tests.workers.helpers import wait_for


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(queue, "POLL_SECONDS", 0.01)


def briefly():
    deadline = Deadline(duration=dt.timedelta(seconds=queue.MARGIN_SECONDS + 0.2))
    return queue.turn(deadline, lambda: None)


@pytest.mark.parametrize(
    ("platform", "name", "flags"),
    [("darwin", "caffeinate", "-i -s -w {pid}"), ("linux", "systemd-inhibit", "--what=sleep")],
)
def test_sleep_is_held_off_for_the_run_alone(monkeypatch, tmp_path, stub, platform, name, flags):
    monkeypatch.setattr(awake.sys, "platform", platform)
    monkeypatch.setattr(awake, "SYSTEMD", tmp_path)
    calls, before = stub(name, "exec cat"), set(psutil.Process().children())
    with awake.keep_awake():
        wait_for(lambda: calls.exists() and flags.format(pid=os.getpid()) in calls.read_text())
        (holder,) = set(psutil.Process().children()) - before
    assert not holder.is_running()


def test_a_scheduled_run_waits_for_any_other_but_a_manual_one_never():
    with briefly() as first, briefly() as second, queue.occupy():
        assert (first, second) == (True, False)
    with queue.occupy(), queue.occupy(), briefly() as behind_manual:
        assert not behind_manual


def test_the_next_in_the_queue_starts_when_the_first_ends():
    order = []

    def second():
        with queue.turn(Deadline(), lambda: order.append("second waits")) as granted:
            order.append(("second", granted))

    with briefly():
        waiter = threading.Thread(target=second)
        waiter.start()
        wait_for(lambda: order)
        order.append("first ends")
    waiter.join()
    assert order == ["second waits", "first ends", ("second", True)]
