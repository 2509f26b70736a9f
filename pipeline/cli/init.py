"""`pipeline init`"""

from __future__ import annotations

import json
import os
import shlex
from pathlib import Path

import click

from pipeline.cli.schema import job_schema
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
    if taken := [file for file in files if os.path.lexists(file)]:
        raise JobError(f"{taken[0]} exists, and was left as it is. Choose another folder.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for file, text in files.items():
            file.write_text(text, encoding="utf-8")
    except OSError as error:
        raise JobError(f"Cannot write in {folder}: {error.strerror}.") from None
    job = shlex.quote(str(folder / "job.yaml"))
    say(f"Wrote a starter job. Run it with:\n\n  pipeline run {job}", out=True)
