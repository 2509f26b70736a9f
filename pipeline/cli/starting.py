"""`pipeline init`, `schema` and `completion`, which set up a first job, an editor and a shell."""

from __future__ import annotations

import json
import os
import shlex
from pathlib import Path

import click
from click.shell_completion import get_completion_class

from pipeline.cli.terminal import say
from pipeline.feedback.errors import JobError

_JOB = """\
# yaml-language-server: $schema=job.schema.json

# A small model, so that this runs anywhere. On a Mac, try a 4-bit one from mlx-community.
model: HuggingFaceTB/SmolLM2-135M-Instruct

# Each row's columns can be used in the templates below.
input: topics.jsonl

system: You are a patient science teacher.
prompt: "In two sentences, what is {{ topic }}?"
sampling: {temperature: 0.3, max_tokens: 160}

# Edit anything and run again: only what changed is generated.
output: out/answers.jsonl
"""
_TOPICS = (
    *("photosynthesis", "gravity", "a volcano", "evaporation"),
    *("a magnet", "an ecosystem", "a glacier", "friction"),
)


@click.command()
@click.argument("folder", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))
def init(folder: Path) -> None:
    """Write a starter job that runs."""
    folder = folder.expanduser()
    files = {
        folder / "job.yaml": _JOB,
        folder / "topics.jsonl": "".join(json.dumps({"topic": each}) + "\n" for each in _TOPICS),
        folder / "job.schema.json": job_schema() + "\n",
    }
    taken = [file for file in files if os.path.lexists(file)]
    if taken:
        raise JobError(f"{taken[0]} exists, and was left as it is. Choose another folder.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for file, text in files.items():
            file.write_text(text, encoding="utf-8")
    except OSError as error:
        raise JobError(f"Cannot write in {folder}: {error.strerror}.") from None
    job = shlex.quote(str(folder / "job.yaml"))
    say(f"Wrote a starter job. Run it with:\n\n  pipeline run {job}", out=True)


@click.command()
def schema() -> None:
    """Print the job file's JSON Schema, for editors."""
    say(job_schema(), out=True)


def job_schema() -> str:
    from pipeline.job.loading import json_schema

    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return json.dumps(dialect | json_schema(), indent=1)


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
