import datetime as dt
import itertools
import os
import threading
from types import SimpleNamespace
from unittest.mock import Mock

import psutil
import pytest

from pipeline.overnight import machine, places
from pipeline.overnight.machine import Deadline
from tests.workers.helpers import wait_for


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(machine, "POLL_SECONDS", 0.01)


def briefly():
    deadline = Deadline(duration=dt.timedelta(seconds=machine.MARGIN_SECONDS + 0.2))
    return machine.turn(deadline, lambda: None)


@pytest.mark.parametrize(
    ("platform", "name", "flags"),
    [("darwin", "caffeinate", "-i -s -w {pid}"), ("linux", "systemd-inhibit", "--what=sleep")],
)
def test_sleep_is_held_off_for_the_run_alone(monkeypatch, tmp_path, stub, platform, name, flags):
    monkeypatch.setattr(machine.sys, "platform", platform)
    monkeypatch.setattr(machine, "SYSTEMD", tmp_path)
    calls, before = stub(name, "exec cat"), set(psutil.Process().children())
    with machine.keep_awake():
        wait_for(lambda: calls.exists() and flags.format(pid=os.getpid()) in calls.read_text())
        (holder,) = set(psutil.Process().children()) - before
    assert not holder.is_running()


def test_a_scheduled_run_waits_for_any_other_but_a_manual_one_never():
    with briefly() as first, briefly() as second, machine.occupy():
        assert (first, second) == (True, False)
    with machine.occupy(), machine.occupy(), briefly() as behind_manual:
        assert not behind_manual


def test_the_next_in_the_queue_starts_when_the_first_ends():
    order = []

    def second():
        with machine.turn(Deadline(), lambda: order.append("second waits")) as granted:
            order.append(("second", granted))

    with briefly():
        waiter = threading.Thread(target=second)
        waiter.start()
        wait_for(lambda: order)
        order.append("first ends")
    waiter.join()
    assert order == ["second waits", "first ends", ("second", True)]


@pytest.mark.parametrize("command", ["run", "check"])
@pytest.mark.parametrize(
    ("folder", "is_told"),
    [
        ("Library/Mobile Documents/com~apple~CloudDocs", True),
        ("Library/CloudStorage/OneDrive/a.nosync", True),
        ("Dropbox", True),
        ("Documents", True),
        ("link", True),
        ("Documents/a.nosync", False),
        ("Desktop", False),
        ("work", False),
    ],
)
def test_a_checkpoint_in_a_synced_folder_is_told(
    project, home, stub, monkeypatch, command, folder, is_told
):
    monkeypatch.setattr(places, "sys", SimpleNamespace(platform="darwin"))
    stub("xattr", '[ "$3" = "$HOME/Documents" ]')  # iCloud has Documents, and not Desktop
    (home / "Documents").mkdir()
    (home / "link").symlink_to(home / "Documents")
    project.input(["a"])
    project.job(steps=[{"keep": "true"}], output=f"~/{folder}/out.jsonl")
    result = project.cli(command)
    assert (result.exit_code, result.stderr.count("which is synced")) == (0, is_told)


PLUGGED, UNPLUGGED, UNKNOWN = (SimpleNamespace(power_plugged=each) for each in (True, False, None))


@pytest.mark.parametrize(
    ("first", "later", "is_told"),
    [
        (UNPLUGGED, UNPLUGGED, True),
        (PLUGGED, UNPLUGGED, True),
        (PLUGGED, PLUGGED, False),
        (UNKNOWN, None, False),
        (FileNotFoundError, FileNotFoundError, False),
    ],
)
def test_a_battery_is_told_once_whenever_the_power_goes(
    project, monkeypatch, first, later, is_told
):
    readings = itertools.chain([first], itertools.repeat(later))
    monkeypatch.setattr(psutil, "sensors_battery", battery := Mock(side_effect=readings))
    monkeypatch.setattr("pipeline.runner.run.SAMPLE_SECONDS", 0)
    monkeypatch.setenv("FAKE_STEP_SECONDS", "0.02")
    project.input(["[[slow]]"])
    project.job(sampling={"max_tokens": 20})
    result = project.cli("run")
    assert (result.exit_code, result.stderr.count("on battery")) == (0, is_told)
    assert battery.call_count > 2
