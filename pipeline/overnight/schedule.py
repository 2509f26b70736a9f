"""A job's nightly hours, and the command and environment that a scheduler starts it with."""

from __future__ import annotations

import datetime as dt
import hashlib
import os
import re
import sys
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from pipeline.feedback.errors import RunError
from pipeline.overnight.deadline import next_time
from pipeline.system.folders import state_folder

SchedulerName = Literal["launchd", "systemd", "cron"]

GRACE = dt.timedelta(hours=1)  # how late a run with no end may still start
SLACK = dt.timedelta(seconds=10)  # a timer may fire a moment early
CARRIED = re.compile(
    r"HOME|PATH|PYTHONPATH|LANG|LC_\w+|XDG_(CACHE|STATE|CONFIG)_HOME|(HF|HUGGINGFACE)_\w+"
    r"|SSL_CERT_(FILE|DIR)|\w+_CA_BUNDLE|(?i:(https?|no|all)_proxy)"
    r"|(_?PIPELINE|AGX|MKL|MLX|NUMBA|OMP|OPENBLAS)_\w+"
)
SECRET_NAME = re.compile(r"TOKEN(?!_PATH$)|KEY|SECRET|PASSWORD|CREDENTIAL")
SECRET_VALUE = re.compile(r"^(\w+://)?[^/]*@|\bhf_\w{30}")


class Schedule(BaseModel):
    job: Path
    at: dt.time
    until: dt.time | None = None
    once: bool = False
    overrides: list[str] = []
    scheduler: SchedulerName

    @property
    def name(self) -> str:
        """One for each job file, and safe in a unit's name, a label and a crontab."""
        stem = re.sub(r"[^a-z0-9]+", "-", self.job.stem.lower())[:30].strip("-") or "job"
        return f"{stem}-{hashlib.sha256(bytes(self.job)).hexdigest()[:6]}"

    @property
    def record(self) -> Path:
        return state_folder() / "schedules" / f"{self.name}.json"

    @property
    def log(self) -> Path:
        return self.record.with_suffix(".log")

    def command(self) -> list[str]:
        # Without -P, a folder named pipeline in the user's home would be imported instead.
        command = [sys.executable, "-P", "-m", "pipeline", "schedule", "start", str(self.job)]
        command += ["--at", f"{self.at:%H:%M}", "--scheduler", self.scheduler]
        command += ["--until", f"{self.until:%H:%M:%S}"] if self.until else []
        command += ["--once"] if self.once else []
        return command + [word for each in self.overrides for word in ("--set", each)]

    def is_due(self, now: dt.datetime) -> bool:
        """Whether `now` is within its hours. Timers also fire when a machine wakes, at any hour."""
        start = next_time(self.at, now + SLACK) - dt.timedelta(days=1)
        return now + SLACK < (next_time(self.until, start) if self.until else start + GRACE)


def closing_time(
    at: dt.time, until: dt.time | None, duration: dt.timedelta | None
) -> dt.time | None:
    """The earlier of two ways to say when a run that starts `at` must stop."""
    start = dt.datetime.combine(dt.date.today(), at)
    ends = [next_time(until, start)] if until else []
    ends += [start + duration] if duration and duration < dt.timedelta(days=1) else []
    return min(ends).time().replace(microsecond=0) if ends else None


def schedules() -> list[Schedule]:
    found = []
    for record in (state_folder() / "schedules").glob("*.json"):
        try:
            found.append(Schedule.model_validate_json(record.read_bytes()))
        except (OSError, ValueError) as error:
            raise RunError(f"{record} cannot be read. Delete it, and add its job again.") from error
    return sorted(found, key=lambda schedule: (schedule.at, schedule.name))


def environment() -> tuple[dict[str, str], list[str]]:
    """The variables that a run needs from this shell, and the names of those that are secret."""
    carried, withheld = {}, []
    for name, value in sorted(os.environ.items()):
        if not CARRIED.fullmatch(name) or not value:
            continue
        if SECRET_NAME.search(name) or SECRET_VALUE.search(value):
            withheld.append(name)
        elif name.endswith(("PATH", "HOME", "CACHE")):
            paths = value.split(os.pathsep) if name in ("PATH", "PYTHONPATH") else [value]
            carried[name] = os.pathsep.join(str(Path(p).expanduser().absolute()) for p in paths)
        else:
            carried[name] = value
    return carried, withheld
