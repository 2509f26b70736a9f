import datetime as dt
import json
import os
import plistlib
import re
import shutil
import subprocess
import sys
import time
import zoneinfo
from pathlib import Path
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from pipeline.cli import main
from pipeline.cli.checkpoint import check
from pipeline.overnight import places, schedule, schedulers
from pipeline.overnight.schedule import Schedule, closing_time
from tests.conftest import ROOT
from tests.fakes import ENGINE, fake_model

CRONTAB = """
if [ "$1" = - ]; then cat >"$0.table"
elif [ -f "$0.table" ]; then cat "$0.table"
else echo "no crontab for $USER" >&2; exit 1; fi
"""
THEIRS = b"# caf\xe9\r\nMAILTO=me\n\n5 4 * * * backup --at 50\\%"
CHECK = check.callback  # it needs a real tokenizer, so most tests skip it
TOKEN = "hf_" + "x" * 34


@pytest.fixture
def job(home, monkeypatch):
    monkeypatch.setenv("_PIPELINE_ENGINE", ENGINE)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.delenv("TZ", raising=False)
    time.tzset()
    monkeypatch.chdir(home)
    monkeypatch.setattr(check, "callback", lambda **_: None)
    (home / "in").mkdir()
    (home / "in/monday.jsonl").write_text('{"prompt": "one"}\n')
    (home / "pipeline").mkdir()  # a checkout in the home folder, where schedulers start
    (home / "pipeline/__init__.py").write_text("raise SystemExit('the wrong package')")
    file = home / "night's $job 5%.yaml"
    model = fake_model(home / "model")
    file.write_text(json.dumps({"model": model, "input": "in", "output": "out.jsonl"}))
    yield file
    monkeypatch.undo()
    time.tzset()


@pytest.fixture
def calls(stub):
    bodies = {"launchctl": "", "systemctl": "", "crontab": CRONTAB}
    return {name: stub(name, body) for name, body in bodies.items()}


def cli(*arguments, code=0):
    result = CliRunner().invoke(main, ["schedule", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output


def hours(start, end):
    now = dt.datetime.now()
    at, until = (f"{now + dt.timedelta(hours=each):%H:%M}" for each in (start, end))
    return "--at", at, "--until", until


def fire(scheduler, home, calls):
    """Run what was installed, as that scheduler reads it, with a bare environment."""
    environment = {}
    if scheduler == "launchd":
        (file,) = home.glob("Library/LaunchAgents/*.plist")
        agent = plistlib.loads(file.read_bytes())
        command, environment = agent["ProgramArguments"], agent["EnvironmentVariables"]
    elif scheduler == "systemd":
        (file,) = home.glob(".config/systemd/user/*.service")
        quoted = re.search(r'^ExecStart=/bin/sh "(.*)"$', file.read_text(), re.M)[1]
        assert not re.search(r'[\\"%$]', re.sub(r'\\[\\"]|%%|\$\$', "", quoted))
        command = ["/bin/sh", re.sub(r"[\\%$](.)", r"\1", quoted)]
    else:
        line = calls["crontab"].with_suffix(".table").read_text().split(" ", 5)[5]
        assert not re.search(r"(?<!\\)%", line)
        command = ["/bin/sh", "-c", re.sub(r"\\([\\%])", r"\1", line)]
    subprocess.run(command, env=environment, cwd=home, umask=0o022, check=True)


def prompts(home):
    return [json.loads(line)["prompt"] for line in (home / "out.jsonl").read_text().splitlines()]


@pytest.fixture
def shell(job, home, monkeypatch):
    """A folder, a umask and variables that no scheduler starts with."""
    folder = home / "work's\n$(dir) 5% <&> \\"
    folder.mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setenv("TZ", "XYZ-5:45")
    time.tzset()
    umask = os.umask(0o027)
    yield folder
    os.umask(umask)


LOOK = """
import os, tempfile, time
def look(row):
    return [open("data").read(), os.environ["PWD"], tempfile.gettempdir(), time.strftime("%z")]
"""


@pytest.mark.parametrize("scheduler", ["launchd", "systemd", "cron"])
def test_a_run_once_goes_as_by_hand_and_removes_its_schedule(job, home, calls, shell, scheduler):
    (home / "code_.py").write_text(LOOK)
    (shell / "data").write_text("found")
    settings = ["--set", "steps=[{name: seen, python: 'code_:look'}]", "--set", "output=set.jsonl"]
    cli("add", f"../{job.name}", *hours(-1, 1), *settings, "--once", "--scheduler", scheduler)
    assert str(job) in cli("list")
    fire(scheduler, home, calls)
    dataset = home / "set.jsonl"
    assert json.loads(dataset.read_text())["seen"] == ["found", str(shell), str(shell), "+0545"]
    assert dataset.stat().st_mode & 0o777 == 0o640
    assert "No job is scheduled" in cli("list")
    assert not [*home.rglob("*.plist"), *home.rglob("*.timer"), *home.rglob("*.sh")]


def test_each_night_picks_up_new_files(job, home, calls):
    cli("add", job, *hours(-1, 1), "--scheduler", "cron")
    fire("cron", home, calls)
    (home / "in/tuesday.jsonl").write_text('{"prompt": "two"}\n')
    fire("cron", home, calls)
    assert prompts(home) == ["one", "two"]


def test_a_folder_that_is_gone_is_named_and_nothing_is_run(job, home, calls, shell):
    cli("add", job, *hours(-1, 1), "--once", "--scheduler", "cron")
    shell.rmdir()
    assert "this one is gone" in cli("add", job, "--at", "23:00", code=2)
    (added,) = schedule.schedules()
    logged = cli(*added.command()[5:], code=1)
    assert "work's" in logged and "cannot be entered: No such file" in logged
    assert "(missing)" in cli("list") and not (home / "out.run").exists()


def test_a_schedule_that_names_no_folder_runs_and_removes_itself(job, home, calls, monkeypatch):
    """As release 0.2.0 installed them."""
    monkeypatch.setenv("_PIPELINE_INLINE", "1")
    _, at, _, until = options = hours(-1, 1)
    fields = {"job": str(job), "at": at, "until": until, "once": True, "scheduler": "cron"}
    record = Schedule(**fields).record
    record.parent.mkdir(parents=True)
    record.write_text(json.dumps(fields))
    assert "runs in" not in cli("list")
    cli("start", job, *options, "--once", "--scheduler", "cron")
    assert prompts(home) == ["one"] and not record.exists()


@pytest.mark.parametrize(
    ("scheduler", "pattern"),
    [
        ("launchd", r"Hour</key>\s*<integer>(\d+)</integer>\s*<key>Minute</key>\s*<integer>15<"),
        ("systemd", r"OnCalendar=\S+ (\d+):15:00"),
        ("cron", r"15 (\d+) \* \* \*"),
    ],
)
def test_it_starts_by_the_shells_time_zone_all_year(job, shell, monkeypatch, scheduler, pattern):
    files = (Path(folder, "Europe/London") for folder in zoneinfo.TZPATH)
    london = next(filter(Path.exists, files), None) or pytest.skip("needs the time zone files")
    monkeypatch.setattr(schedule, "SYSTEM_ZONE", london)
    shown = cli("add", job, "--at", "23:00", "--scheduler", scheduler, "--print")
    assert sorted(re.findall(pattern, shown)) == ["17", "18"]


def test_a_late_start_runs_nothing(job, home):
    assert "outside its hours" in cli("start", job, *hours(-10, -2), "--scheduler", "launchd")
    assert not (home / "out.run").exists()


@pytest.mark.parametrize(
    ("at", "until", "now", "due"),
    [
        ("23:00", "07:00", "22:59:58", True),
        ("23:00", "07:00", "03:00", True),
        ("23:00", "07:00", "06:59:58", False),
        ("23:00", "07:00", "09:00", False),
        ("23:00", "07:00", "22:00", False),
        ("00:00", "00:30", "00:00", True),
        ("22:00", "00:00", "00:10", False),
        ("23:30", None, "00:20", True),
        ("23:30", None, "08:00", False),
    ],
)
def test_hours(at, until, now, due):
    nightly = Schedule(job="/job.yaml", at=at, until=until, scheduler="cron")
    assert nightly.is_due(dt.datetime.fromisoformat(f"2026-03-01 {now}")) == due


def test_the_earlier_end_counts():
    at, until = dt.time(23), dt.time(7)
    assert closing_time(at, until, dt.timedelta(hours=6)) == dt.time(5)
    assert closing_time(at, until, dt.timedelta(hours=9)) == until
    assert closing_time(at, None, None) is None


def test_the_launch_agent_is_not_throttled(job, home, calls):
    assert "pmset" in cli("add", job, "--at", "23:05", "--scheduler", "launchd")
    (file,) = home.glob("Library/LaunchAgents/*.plist")
    agent = plistlib.loads(file.read_bytes())
    assert agent["ProcessType"] == "Interactive"
    assert agent["StartCalendarInterval"] == {"Hour": 23, "Minute": 5}
    cli("remove", job)
    domain = f"gui/{os.getuid()}"
    expected = [f"bootstrap {domain} {file}", f"bootout {domain}/{agent['Label']}"]
    assert calls["launchctl"].read_text().splitlines() == expected


def test_launchd_is_asked_again_while_it_unloads(job, stub):
    calls = stub("launchctl", '[ "$(grep -c bootstrap "$0.calls")" -gt 1 ] || exit 5')
    cli("add", job, "--at", "23:05", "--scheduler", "launchd")
    assert calls.read_text().count("bootstrap") == 2


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd-analyze")
def test_systemd_accepts_the_units(job, home, calls, tmp_path):
    cli("add", job, "--at", "23:00", "--scheduler", "systemd")
    units = [shutil.copy(unit, tmp_path) for unit in home.glob(".config/systemd/user/*")]
    verified = subprocess.run(["systemd-analyze", "verify", *units], capture_output=True, text=True)
    assert len(units) == 2 and verified.returncode == 0 and "pipeline-" not in verified.stderr
    assert "--user enable --now pipeline-night-s-job-5-" in calls["systemctl"].read_text()


def test_other_crontab_entries_stay_as_they_were(job, calls):
    table = calls["crontab"].with_suffix(".table")
    table.write_bytes(THEIRS)
    cli("add", job, "--at", "22:00", "--scheduler", "cron")
    cli("add", job, "--at", "23:15", "--scheduler", "cron")
    ours = table.read_bytes().removeprefix(THEIRS + b"\n")
    assert ours.startswith(b"15 23 * * * ") and ours.count(b"\n") == 1
    cli("remove", cli("list").split()[0])
    assert table.read_bytes() == THEIRS + b"\n"
    assert "not scheduled" in cli("remove", job, code=2)


def test_a_crontab_that_cannot_be_read_is_not_written(job, stub):
    calls = stub("crontab", "echo 'Permission denied' >&2; exit 1")
    assert "Permission denied" in cli("add", job, "--at", "23:00", "--scheduler", "cron", code=1)
    assert calls.read_text() == "-l\n" and "No job" in cli("list")


@pytest.mark.parametrize("scheduler", ["launchd", "systemd", "cron"])
def test_print_installs_nothing_and_no_file_holds_a_secret(job, calls, monkeypatch, scheduler):
    secrets = {"HF_TOKEN": TOKEN, "HTTPS_PROXY": f"http://me:{TOKEN[3:]}@127.0.0.1:1", "KEY": TOKEN}
    for name, value in {**secrets, "HF_HOME": "/big disk/models"}.items():
        monkeypatch.setenv(name, value)
    shown = cli("add", job, "--at", "23:00", "--scheduler", scheduler, "--print")
    assert "/big disk/models" in shown and TOKEN[3:] not in shown
    assert "Left out as secret: HF_TOKEN, HTTPS_PROXY" in shown
    assert not any(file.exists() for file in calls.values()) and "No job" in cli("list")


def test_what_a_plist_cannot_hold_is_named(job):
    options = ["--at", "23:00", "--set", "system=\x1b", "--scheduler", "launchd", "--print"]
    assert "no control character" in cli("add", job, *options, code=2)


@pytest.mark.parametrize(("folder", "cause"), [("/a\rb", "control"), ("/caf\udce9", "UTF-8")])
def test_an_unusable_folder_replaces_no_schedule(job, calls, monkeypatch, folder, cause):
    options = ["--at", "23:00", "--scheduler", "launchd"]
    cli("add", job, *options)
    monkeypatch.setattr(schedule, "working_folder", lambda: Path(folder))
    assert cause in cli("add", job, *options, code=2)
    assert str(job) in cli("list")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--at", "25:00"], "time of day"),
        (["--at", "23:00", "--for", "30h"], "24 hours"),
        (["--at", "23:00", "--set", "input=nowhere"], "nowhere"),
    ],
)
def test_what_could_not_run_is_not_scheduled(job, calls, monkeypatch, options, words):
    monkeypatch.setattr(check, "callback", CHECK)
    assert words in cli("add", job, *options, "--scheduler", "cron", code=2)
    assert not calls["crontab"].exists()


@pytest.mark.parametrize("scheduler", ["launchd", "systemd", "cron"])
def test_the_gpus_settings_are_kept(job, monkeypatch, scheduler):
    settings = {"AGX_RELAX_CDM_CTXSTORE_TIMEOUT": "1", "MLX_MAX_OPS_PER_BUFFER": "20"}
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    shown = cli("add", job, "--at", "23:00", "--scheduler", scheduler, "--print")
    for name, value in settings.items():
        assert re.search(rf"{name}(=|</key>\s*<string>){value}\b", shown)


def protected(job, *options, scheduler="launchd"):
    """Each folder that `add` warns of, and what it holds."""
    shown = cli("add", job, "--at", "23:00", "--scheduler", scheduler, "--print", *options)
    return dict(re.findall(r"programs out of (.*), which holds (.*?)\.", shown))


@pytest.fixture
def unprotected(home, monkeypatch):
    """This program and its models are in no protected folder, wherever the clone is."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(home / "hub"))
    monkeypatch.setattr(places, "__file__", str(home / "places.py"))
    monkeypatch.setattr(sys, "prefix", str(home))
    monkeypatch.setattr(sys, "executable", str(home / "python"))


@pytest.mark.parametrize(
    ("setting", "folder"),
    [
        ("input=~/Downloads/*.csv", "~/Downloads"),
        ("input=~/desktop/in.csv", "~/Desktop"),
        ("input=link/in.csv", "~/Documents"),
        ("output=/Volumes/Disk/out.jsonl", "/Volumes"),
        ("model=/Volumes/Disk/model", "/Volumes"),
        ("model.adapter_path=~/Library/CloudStorage/Box/lora", "~/Library/CloudStorage"),
        ("tables.towns=~/Library/Mobile Documents/a/towns.csv", "~/Library/Mobile Documents"),
        ("output=~/Documents old/out.jsonl", None),
    ],
)
def test_a_jobs_data_in_a_protected_folder_is_named(job, home, unprotected, setting, folder):
    (home / "link").symlink_to(home / "Documents")
    expected = {folder: "files that the job names"} if folder else {}
    assert protected(job, "--set", setting) == expected


def test_so_are_the_job_the_environment_and_the_models(job, home, unprotected, monkeypatch):
    (home / "Desktop").mkdir()
    monkeypatch.setattr(sys, "prefix", str(home / "Documents/venv"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", "/Volumes/Disk/hub")
    assert protected(job.rename(home / "Desktop/job.yaml")) == {
        "~/Desktop": "the job and files that the job names",
        "~/Documents": "this program",
        "/Volumes": "a cache",
    }


def test_so_is_the_folder_that_it_runs_in(job, home, unprotected, monkeypatch):
    (home / "Downloads").mkdir()
    monkeypatch.chdir(home / "Downloads")
    assert protected(job) == {"~/Downloads": "the folder that it runs in"}


@pytest.mark.parametrize(("platform", "is_told"), [("darwin", True), ("linux", False)])
def test_cron_needs_access_only_on_a_mac(job, monkeypatch, platform, is_told):
    monkeypatch.setattr(schedulers, "sys", SimpleNamespace(platform=platform))
    options = ["--at", "23:00", "--set", "input=~/Desktop/in.csv", "--scheduler", "cron", "--print"]
    assert ("Full Disk Access to /usr/sbin/cron" in cli("add", job, *options)) == is_told
