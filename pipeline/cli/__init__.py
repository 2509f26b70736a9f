"""The `pipeline` command. Each subcommand is the function that its module is named for."""

from __future__ import annotations

import importlib

import click

from pipeline.cli.terminal import say
from pipeline.feedback.errors import JobError, PipelineError
from pipeline.feedback.wording import printable
from pipeline.system import open_files
from pipeline.system.gpu_errors import is_gpu_error
from pipeline.version import VERSION

COMMANDS = (
    *("init", "check", "preview", "compare", "run", "status", "export", "report", "prune"),
    *("schedule", "bench", "cache", "schema", "completion"),
)


class _Commands(click.Group):
    """Imports a subcommand only when it is asked for, and turns failures into exit codes."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        if name not in COMMANDS:
            return None
        return getattr(importlib.import_module(f"{__name__}.{name}"), name)

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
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
