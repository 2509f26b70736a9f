"""`pipeline schedule`"""

from __future__ import annotations

import datetime as dt
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import click

from pipeline.cli import job_options, load
from pipeline.cli.checkpoint import check
from pipeline.cli.run import run
from pipeline.cli.terminal import near, say, stdout_reserved
from pipeline.feedback.errors import JobError

if TYPE_CHECKING:
    from pipeline.overnight.schedule import Schedule, SchedulerName

SCHEDULER = click.Choice(["launchd", "systemd", "cron"])


def _time(text: str) -> dt.time:
    from pipeline.job.fields import parse_clock

    return parse_clock(text)


def _duration(text: str) -> dt.timedelta:
    from pipeline.job.fields import parse_duration

    return parse_duration(text)


def _options(command: Callable[..., None]) -> Callable[..., None]:
    """What `add` is told, and passes on to `start` through the scheduler."""
    for option in (
        click.option("--scheduler", type=SCHEDULER, help="By default, this system's own."),
        click.option("--once", is_flag=True, help="Remove the schedule after its first run."),
        click.option("--until", type=_time, metavar="TIME", help="When to stop, such as 07:00."),
        click.option("--at", type=_time, metavar="TIME", required=True, help="When to start."),
        job_options,
    ):
        command = option(command)
    return command


@click.group()
def schedule() -> None:
    """Run a job every night, through the system's scheduler."""


@schedule.command()
@_options
@click.option("--for", "duration", type=_duration, metavar="DURATION", help="Such as 6h.")
@click.option("--print", "only_print", is_flag=True, help="Show the files, and install nothing.")
@click.pass_context
def add(
    ctx: click.Context,
    file: str,
    overrides: tuple[str, ...],
    limit: int | None,
    at: dt.time,
    until: dt.time | None,
    duration: dt.timedelta | None,
    once: bool,
    scheduler: SchedulerName | None,
    only_print: bool,
) -> None:
    """Check a job and schedule it, in place of any schedule that it had."""
    from pipeline.overnight.machine import next_time
    from pipeline.overnight.places import on_protected_folders
    from pipeline.overnight.schedule import (
        Schedule,
        closing_time,
        current_umask,
        environment,
        schedules,
        working_folder,
    )
    from pipeline.overnight.schedulers import default_scheduler, scheduler_of

    folder = working_folder()
    job = load(file, overrides, limit)
    at = at.replace(second=0)
    if until == at or (duration and duration >= dt.timedelta(days=1)):
        raise JobError("A scheduled run must end before the next one starts, 24 hours later.")
    with stdout_reserved():
        ctx.invoke(check, file=file, overrides=overrides, limit=limit)
    for name in job.key_variables():
        os.environ.pop(name, None)  # a schedule keeps some variables in its files
        say(
            f"The key in {name} is not saved with the schedule. Give it to the scheduler with "
            "`launchctl setenv`, `systemctl --user import-environment`, or a line in the crontab.",
            color="yellow",
        )
    new = Schedule(
        job=_absolute(file),
        at=at,
        until=closing_time(at, until or job.run.until, duration or job.run.duration),
        once=once,
        overrides=[*overrides, *([f"input.limit={limit}"] if limit else [])],
        scheduler=scheduler or default_scheduler(),
        folder=folder,
        umask=current_umask(),
    )
    scheduler_of(new).check()
    if only_print:
        for name, text in scheduler_of(new).preview().items():
            say(f"==> {name} <==\n{text}", out=True)
    else:
        for old in schedules():
            if old.name == new.name:
                scheduler_of(old).uninstall()
        scheduler_of(new).install()
        say(f"Scheduled {new.name} through {new.scheduler}: {_hours(new)}.", bold=True)
        say(f"It runs in this folder, {folder}.")
        say(f"First run: {next_time(at, dt.datetime.now()):%A %H:%M}. Log: {new.log}")
    for line in scheduler_of(new).advice():
        say(line)
    program = scheduler_of(new).guarded_program()
    if program:
        for warning in on_protected_folders(job, program):
            say(warning, color="yellow")
    withheld = environment()[1]
    if withheld:
        say(f"Left out as secret: {', '.join(withheld)}. For a Hub token, run `hf auth login`.")


@schedule.command("list")
def list_() -> None:
    """Show the scheduled jobs."""
    from pipeline.overnight.schedule import schedules

    for each in (found := schedules()):
        say(f"{each.name}  {_hours(each)}, through {each.scheduler}", out=True)
        say(f"  job: {_marked_if_missing(each.job)}", out=True)
        if each.folder:
            say(f"  runs in: {_marked_if_missing(each.folder)}", out=True)
        say(f"  log: {each.log}", out=True)
    if not found:
        say("No job is scheduled.")


@schedule.command()
@click.argument("name", metavar="JOB")
def remove(name: str) -> None:
    """Remove a schedule, by its job file or its name in the list."""
    from pipeline.overnight.schedule import schedules
    from pipeline.overnight.schedulers import scheduler_of

    for each in schedules():
        if name == each.name or _absolute(name).resolve() == each.job.resolve():
            scheduler_of(each).uninstall()
            say(f"Removed the schedule of {near(each.job)}.")
            return
    raise JobError(f"{name} is not scheduled. `pipeline schedule list` shows what is.")


@schedule.command(hidden=True)
@_options
@click.option("--folder")
@click.option("--umask", type=int)
@click.pass_context
def start(ctx: click.Context, file: str, limit: int | None, **options: object) -> None:
    """What the scheduler runs: wait for the machine, then run for what is left of the hours."""
    from pipeline.overnight.machine import Deadline, turn
    from pipeline.overnight.schedule import Schedule, schedules
    from pipeline.overnight.schedulers import scheduler_of

    due = Schedule.model_validate({"job": Path(file), **options})
    _log(f"Started for {file}, {_hours(due)}.")
    if not due.is_due(dt.datetime.now()):
        _log("That is outside its hours, so nothing is run.")
        return
    due.enter()
    with turn(Deadline(due.until), lambda: _log("Waiting for another run to end.")) as free:
        if not free:
            _log("Its hours ended while it waited.")
            return
        try:
            until = due.until and due.until.isoformat()
            ctx.invoke(run, file=file, overrides=tuple(due.overrides), limit=limit, until=until)
        finally:
            if due.once and due in schedules():
                scheduler_of(due).uninstall()


def _absolute(file: str) -> Path:
    """Links stay as they are, since a job's paths start from the folder that it was named in."""
    return Path(os.path.normpath(Path(file).expanduser().absolute()))


def _marked_if_missing(path: Path) -> str:
    return str(path) if path.exists() else f"{path} (missing)"


def _hours(each: Schedule) -> str:
    end = f"until {each.until:%H:%M}" if each.until else "until it is done"
    return f"{'once' if each.once else 'nightly'} from {each.at:%H:%M} {end}"


def _log(text: str) -> None:
    say(f"{dt.datetime.now():%Y-%m-%d %H:%M:%S} {text}")
