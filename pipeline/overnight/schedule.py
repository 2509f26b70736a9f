"""A job's nightly hours, and the command, folder and environment that its runs start with."""

from __future__ import annotations

import datetime as dt
import hashlib
import os
import re
import sys
from pathlib import Path
from typing import Literal
from zoneinfo import ZoneInfo

from pydantic import BaseModel

from pipeline.feedback.errors import JobError, RunError
from pipeline.overnight.machine import next_time
from pipeline.system.folders import state_folder

SchedulerName = Literal["launchd", "systemd", "cron"]

GRACE = dt.timedelta(hours=1)  # how late a run with no end may still start
SLACK = dt.timedelta(seconds=10)  # a timer may fire a moment early
CARRIED = re.compile(
    r"HOME|PATH|PYTHON\w+|VIRTUAL_ENV|CONDA_PREFIX|(DY)?LD_(FALLBACK_)?LIBRARY_PATH"
    r"|LANG|LANGUAGE|LC_\w+|TZ|TZDIR|(SQLITE_)?TMPDIR|TE?MP|XDG_\w+_(HOME|DIRS)"
    r"|(HF|HUGGINGFACE|(SENTENCE_)?TRANSFORMERS|TOKENIZERS|TORCH)_\w+"
    r"|SSL_CERT_(FILE|DIR)|\w+_CA_BUNDLE|(?i:(https?|no|all)_proxy)"
    r"|(_?PIPELINE|AGX|MKL|MLX|NUMBA|G?OMP|OPENBLAS|RAYON|VECLIB)_\w+"
)
SECRET_NAME = re.compile(r"TOKEN(?!_PATH$|IZERS_)|KEY|SECRET|PASSWORD|CREDENTIAL")
SECRET_VALUE = re.compile(r"^(\w+://)?[^/]*@|\bhf_\w{30}")
PATH_LIST = re.compile(r"(PYTHON|\w+_LIBRARY_)?PATH")
SYSTEM_ZONE = Path("/etc/localtime")


class Schedule(BaseModel):
    job: Path
    at: dt.time
    until: dt.time | None = None
    once: bool = False
    overrides: list[str] = []
    scheduler: SchedulerName
    # Of the shell that added it. A schedule from release 0.2.0 or before has neither.
    folder: Path | None = None
    umask: int | None = None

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
        if self.folder:
            command += ["--folder", str(self.folder)]
        if self.umask is not None:
            command += ["--umask", str(self.umask)]
        return command + [word for each in self.overrides for word in ("--set", each)]

    def enter(self) -> None:
        """Go where it was added. The scheduler could, but would log nothing if that is gone."""
        if self.umask is not None:
            os.umask(self.umask)
        if self.folder:
            try:
                os.chdir(self.folder)
            except OSError as error:
                raise RunError(
                    f"This schedule runs in {self.folder}, where it was added, but that folder "
                    f"cannot be entered: {error.strerror}. Nothing was run. Restore the folder, "
                    "or run `pipeline schedule add` again from another."
                ) from None
            os.environ["PWD"] = str(self.folder)

    def system_times(self) -> list[dt.time]:
        """When it starts by the scheduler's clock, which ignores `TZ`. The next start is first.

        There are several if the two zones change for summer on different days. A start that
        comes too early is outside its hours, and runs nothing.
        """
        if not os.environ.get("TZ"):
            return [self.at]
        zone = _system_zone()
        first = next_time(self.at, dt.datetime.now())
        year = (first + dt.timedelta(days=days) for days in range(366))
        return list(dict.fromkeys(start.astimezone(zone).time() for start in year))

    def is_due(self, now: dt.datetime) -> bool:
        """Whether `now` is within its hours. Timers also fire when a machine wakes, at any hour."""
        start = next_time(self.at, now + SLACK) - dt.timedelta(days=1)
        return now + SLACK < (next_time(self.until, start) if self.until else start + GRACE)


def _system_zone() -> dt.tzinfo:
    try:
        with SYSTEM_ZONE.open("rb") as file:
            return ZoneInfo.from_file(file)
    except (OSError, ValueError):
        return dt.UTC


def working_folder() -> Path:
    try:
        return Path.cwd()
    except OSError:
        raise JobError(
            "A schedule runs in the folder where it is added, and this one is gone."
        ) from None


def current_umask() -> int:
    umask = os.umask(0o077)  # it can only be read by setting it
    os.umask(umask)
    return umask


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
    carried = {}
    withheld = []
    for name, value in sorted(os.environ.items()):
        if not CARRIED.fullmatch(name) or not value:
            continue
        if SECRET_NAME.search(name) or SECRET_VALUE.search(value):
            withheld.append(name)
        elif name.endswith(("PATH", "HOME", "CACHE")):
            paths = value.split(os.pathsep) if PATH_LIST.fullmatch(name) else [value]
            carried[name] = os.pathsep.join(str(Path(p).expanduser().absolute()) for p in paths)
        else:
            carried[name] = value
    return carried, withheld
