"""The arguments that commands share."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from typing import TYPE_CHECKING, TypeVar

import click

from pipeline.cli.terminal import say

if TYPE_CHECKING:
    from pipeline.job import Job

F = TypeVar("F", bound=Callable[..., object])

json_option = click.option(
    "--json", "as_json", is_flag=True, help="Print one JSON object on stdout."
)


def job_options(command: F) -> F:
    """JOB, --set and --limit, as the parameters that `load` takes."""
    command = click.option(
        "--limit", type=click.IntRange(min=1), metavar="N", help="Use only the first N input rows."
    )(command)
    command = click.option(
        "--set",
        "overrides",
        multiple=True,
        metavar="KEY=VALUE",
        help="Override a key of the job, as in sampling.temperature=0.2. May be repeated.",
    )(command)
    return click.argument("file", metavar="JOB", type=click.Path(readable=False))(command)


def load(file: str, overrides: tuple[str, ...], limit: int | None) -> Job:
    from pipeline.job import load_job

    return load_job(file, with_limit(overrides, limit))


def with_limit(overrides: tuple[str, ...], limit: int | None) -> list[str]:
    return [*overrides, *([f"input.limit={limit}"] if limit else [])]


def is_limited(overrides: tuple[str, ...], limit: int | None) -> bool:
    """Whether the command, and not the job, asks for only some rows."""
    return bool(limit) or without_limit(overrides) != overrides


def without_limit(overrides: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(each for each in overrides if each.partition("=")[0].strip() != "input.limit")


def print_json(value: object) -> None:
    say(json.dumps(value), out=True)


@contextmanager
def stdout_reserved() -> Iterator[None]:
    """Send whatever a library or a model's own code prints to stderr."""
    saved = None
    with suppress(OSError):
        saved = os.dup(1)
        os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        if saved is not None:
            os.dup2(saved, 1)
            os.close(saved)
