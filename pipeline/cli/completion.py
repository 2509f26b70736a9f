"""`pipeline completion`"""

from __future__ import annotations

import click
from click.shell_completion import get_completion_class

from pipeline.cli.terminal import say


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(ctx: click.Context, shell: str) -> None:
    """Print the script that completes commands in a shell.

    \b
    In ~/.zshrc:  eval "$(pipeline completion zsh)"
    """
    completer = get_completion_class(shell)
    assert completer
    say(completer(ctx.find_root().command, {}, "pipeline", "_PIPELINE_COMPLETE").source(), out=True)
