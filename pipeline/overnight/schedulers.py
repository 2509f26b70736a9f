"""The system's own schedulers: the files that each needs, and how to turn them on and off."""

from __future__ import annotations

import os
import plistlib
import re
import shlex
import shutil
import subprocess
import sys
from abc import ABC, abstractmethod
from contextlib import suppress
from pathlib import Path

from tenacity import Retrying, stop_after_delay, wait_fixed

from pipeline.feedback.errors import JobError, RunError
from pipeline.overnight.machine import SYSTEMD
from pipeline.overnight.schedule import Schedule, SchedulerName, environment
from pipeline.system.encoding import is_text
from pipeline.system.permissions import make_private

_NOT_IN_A_PLIST = re.compile(r"[\x00-\x08\x0b-\x1f]")  # a carriage return would become a newline


class SystemScheduler(ABC):
    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule

    @abstractmethod
    def files(self) -> dict[Path, str]: ...

    @abstractmethod
    def advice(self) -> list[str]:
        """What the user must do for the run to start."""

    @abstractmethod
    def _enable(self) -> None: ...

    @abstractmethod
    def _disable(self) -> None: ...

    def guarded_program(self) -> Path | None:
        """The program whose access to folders macOS decides on. None on another system."""
        return None

    def check(self) -> None:
        """Raises `JobError` if its files cannot hold what a run is started with."""
        for text in [*self.schedule.command(), *environment()[0].values()]:
            if not is_text(text):
                raise JobError(f"A schedule cannot hold {text!r}, which is not UTF-8 text.")

    def preview(self) -> dict[str, str]:
        return {str(path): text for path, text in self.files().items()}

    def install(self) -> None:
        try:
            make_private(self.schedule.log.parent)  # a log may quote rows
            for path, text in self._with_record().items():
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(text, encoding="utf-8")
            self._enable()
        except (OSError, RunError) as error:
            self._delete()
            raise RunError(f"The job is not scheduled: {error}") from error

    def uninstall(self) -> None:
        self._disable()
        self._delete()

    def _with_record(self) -> dict[Path, str]:
        return {self.schedule.record: self.schedule.model_dump_json(indent=2), **self.files()}

    def _delete(self) -> None:
        for path in self._with_record():
            with suppress(OSError):
                path.unlink()

    @property
    def _launcher(self) -> Path:
        return self.schedule.record.with_suffix(".sh")

    def _script(self) -> str:
        """Cron and systemd each have their own quoting, and cron a short line, so both run this."""
        lines = [f"export {name}={shlex.quote(value)}" for name, value in environment()[0].items()]
        log = shlex.quote(str(self.schedule.log))
        return "\n".join([*lines, f"exec {shlex.join(self.schedule.command())} >>{log} 2>&1\n"])


class Launchd(SystemScheduler):
    @property
    def _label(self) -> str:
        return f"local.pipeline.{self.schedule.name}"

    @property
    def _plist(self) -> Path:
        return Path.home() / "Library/LaunchAgents" / f"{self._label}.plist"

    def check(self) -> None:
        super().check()
        for text in [*self.schedule.command(), *environment()[0].values()]:
            if _NOT_IN_A_PLIST.search(text):
                raise JobError(f"launchd takes no control character, as in {text!r}.")

    def files(self) -> dict[Path, str]:
        log = str(self.schedule.log)
        starts = [{"Hour": at.hour, "Minute": at.minute} for at in self.schedule.system_times()]
        agent = {
            "Label": self._label,
            "ProgramArguments": self.schedule.command(),
            "EnvironmentVariables": environment()[0],
            "StartCalendarInterval": starts if len(starts) > 1 else starts[0],
            "ProcessType": "Interactive",  # any other kind is throttled
            "ExitTimeOut": 30,
            "StandardOutPath": log,
            "StandardErrorPath": log,
        }
        return {self._plist: plistlib.dumps(agent).decode()}

    def advice(self) -> list[str]:
        return [
            "launchd does not wake a sleeping Mac. Stay logged in, with the power connected and "
            "the lid open, and have it wake itself. This replaces any daily wake that "
            "`pmset -g sched` shows:\n"
            f"  sudo pmset repeat wakeorpoweron MTWRFSU {self.schedule.system_times()[0]:%H:%M}:00"
        ]

    def guarded_program(self) -> Path:
        return Path(sys.executable).resolve()

    def uninstall(self) -> None:
        # The files go first: unloading ends a run that is removing its own schedule.
        self._delete()
        self._disable()

    def _enable(self) -> None:
        # launchd refuses a label for some seconds after it was unloaded.
        retrying = Retrying(stop=stop_after_delay(15), wait=wait_fixed(0.5), reraise=True)
        retrying(_call, "launchctl", "bootstrap", f"gui/{os.getuid()}", str(self._plist))

    def _disable(self) -> None:
        with suppress(RunError):  # it is not loaded
            _call("launchctl", "bootout", f"gui/{os.getuid()}/{self._label}")


class Systemd(SystemScheduler):
    @property
    def _timer(self) -> Path:
        config = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
        return config / "systemd/user" / f"pipeline-{self.schedule.name}.timer"

    def files(self) -> dict[Path, str]:
        script = str(self._launcher).translate(
            {ord(a): b for a, b in zip('\\"%$\n', ("\\\\", '\\"', "%%", "$$", "\\n"), strict=True)}
        )
        unit = f"[Unit]\nDescription=pipeline job {self.schedule.name}\n\n"
        service = (
            f'[Service]\nType=exec\nExecStart=/bin/sh "{script}"\n'
            "# Stopping at the deadline, or when told to, is no failure.\n"
            "SuccessExitStatus=3 130 143\n"
            "# The run stops and restarts its own engine.\n"
            "KillMode=mixed\nOOMPolicy=continue\n"
        )
        starts = "".join(f"OnCalendar=*-*-* {at:%H:%M}:00\n" for at in self.schedule.system_times())
        timer = (
            f"[Timer]\n{starts}AccuracySec=1s\n"
            "Persistent=true\n\n[Install]\nWantedBy=timers.target\n"
        )
        return {
            self._launcher: self._script(),
            self._timer.with_suffix(".service"): unit + service,
            self._timer: unit + timer,
        }

    def advice(self) -> list[str]:
        return [
            "The timer does not wake a suspended machine. For it to run while you are logged out:\n"
            "  loginctl enable-linger"
        ]

    def _enable(self) -> None:
        _call("systemctl", "--user", "daemon-reload")
        _call("systemctl", "--user", "enable", "--now", self._timer.name)

    def _disable(self) -> None:
        with suppress(RunError):  # its files were deleted by hand
            _call("systemctl", "--user", "disable", "--now", self._timer.name)


class Cron(SystemScheduler):
    @property
    def _mark(self) -> str:
        return f" # pipeline:{self.schedule.name}"

    @property
    def _lines(self) -> str:
        # Cron ends a command at a bare %, and some crons drop one of two backslashes in a row.
        script = shlex.quote(str(self._launcher)).replace("\\", "\\''").replace("%", "\\%")
        command = f"/bin/sh {script}{self._mark}\n"
        return "".join(
            f"{at.minute} {at.hour} * * * {command}" for at in self.schedule.system_times()
        )

    def files(self) -> dict[Path, str]:
        return {self._launcher: self._script()}

    def preview(self) -> dict[str, str]:
        return {**super().preview(), "crontab": self._lines}

    def advice(self) -> list[str]:
        return ["Cron starts nothing while the machine is off or asleep, and does not catch up."]

    def guarded_program(self) -> Path | None:
        return Path("/usr/sbin/cron") if sys.platform == "darwin" else None

    def _enable(self) -> None:
        self._rewrite(self._lines)

    def _disable(self) -> None:
        self._rewrite("")

    def _rewrite(self, ours: str) -> None:
        try:
            table = _call("crontab", "-l")
        except RunError as error:
            # After any other failure, writing would lose the user's own entries.
            if "no crontab" not in str(error) and "No such file" not in str(error):
                raise
            table = b""
        lines = table.removesuffix(b"\n").split(b"\n") if table else []
        others = b"".join(each + b"\n" for each in lines if not each.endswith(self._mark.encode()))
        _call("crontab", "-", feed=others + os.fsencode(ours))


SCHEDULERS: dict[str, type[SystemScheduler]] = {
    "launchd": Launchd,
    "systemd": Systemd,
    "cron": Cron,
}


def scheduler_of(schedule: Schedule) -> SystemScheduler:
    return SCHEDULERS[schedule.scheduler](schedule)


def default_scheduler() -> SchedulerName:
    if sys.platform == "darwin":
        return "launchd"
    if SYSTEMD.is_dir():
        with suppress(RunError):  # this user has no service manager
            _call("systemctl", "--user", "show-environment")
            return "systemd"
    return "cron"


def _call(*command: str, feed: bytes = b"") -> bytes:
    if not shutil.which(command[0]):
        raise RunError(f"`{command[0]}` is not installed.")
    done = subprocess.run(
        command, input=feed, capture_output=True, env={**os.environ, "LC_ALL": "C"}, check=False
    )
    if done.returncode:
        cause = done.stderr.decode(errors="replace").strip()
        raise RunError(f"`{shlex.join(command)}` failed: {cause}")
    return done.stdout
