"""`pipeline schema`"""

from __future__ import annotations

import json

import click

from pipeline.cli.terminal import say


@click.command()
def schema() -> None:
    """Print the job file's JSON Schema, for editors."""
    say(job_schema(), out=True)


def job_schema() -> str:
    from pipeline.job import Job

    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return json.dumps(dialect | Job.model_json_schema(), indent=1)
