"""The `pipeline` command, and the arguments that its subcommands share."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import click

from pipeline.cli.terminal import say
from pipeline.feedback.errors import JobError, OutOfBudget, PipelineError
from pipeline.feedback.wording import printable
from pipeline.system import open_files, torchless
from pipeline.system.garbage import fewer_collections
from pipeline.system.gpu_errors import is_gpu_error
from pipeline.version import VERSION

if TYPE_CHECKING:
    from pipeline.job import Job

# The module of each subcommand, in the order of `--help`.
COMMANDS = {
    "init": "starting",
    "check": "checkpoint",
    "preview": "preview",
    "compare": "compare",
    "run": "run",
    "status": "checkpoint",
    "export": "checkpoint",
    "report": "checkpoint",
    "review": "review",
    "prune": "checkpoint",
    "schedule": "schedule",
    "bench": "bench",
    "cache": "cache",
    "schema": "starting",
    "completion": "starting",
}

F = TypeVar("F", bound=Callable[..., object])

json_option = click.option(
    "--json", "as_json", is_flag=True, help="Print one JSON object on stdout."
)


class _Commands(click.Group):
    """Imports a subcommand only when it is asked for, and turns failures into exit codes."""

    def __call__(self, *arguments: Any, **options: Any) -> object:
        """This is how a shell starts it. A program that embeds it calls `main` or `invoke`."""
        torchless.allow()
        with fewer_collections():
            return super().__call__(*arguments, **options)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        if name not in COMMANDS:
            return None
        module = importlib.import_module(f"{__name__}.{COMMANDS[name]}")
        return getattr(module, name)

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except OutOfBudget as error:
            say(f"Stopped: {error} The same command goes on from here.", color="yellow")
            ctx.exit(3)
        except PipelineError as error:
            say(f"Error: {error}", color="red")
            ctx.exit(2 if isinstance(error, JobError) else 1)
        except RuntimeError as error:  # `cache` and `bench` use the GPU with no supervisor
            if not is_gpu_error(str(error)):
                raise
            say(f"Error: The GPU failed, which may pass. Run this again. {error}", color="red")
            ctx.exit(1)
        except click.ClickException as error:  # click quotes arguments as they came
            vars(error)["message"] = printable(error.message)
            raise
        except KeyboardInterrupt as interrupt:
            ctx.exit(getattr(interrupt, "exit_code", 130))


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(VERSION, prog_name="pipeline", message="%(prog)s %(version)s")
def main() -> None:
    """Generate datasets offline with MLX.

    Start with `pipeline init demo`, then `pipeline run demo/job.yaml`.
    """
    open_files.raise_limit()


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
