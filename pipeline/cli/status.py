"""`pipeline status`"""

from __future__ import annotations

import time

import click

from pipeline.cli import summaries
from pipeline.cli.options import job_options, json_option, load, print_json, stdout_reserved
from pipeline.cli.terminal import say
from pipeline.feedback.wording import duration


@click.command()
@job_options
@json_option
def status(file: str, overrides: tuple[str, ...], limit: int | None, as_json: bool) -> None:
    """Show a job's progress, during a run too."""
    from pipeline.commands import status as lookup

    with stdout_reserved():
        found = lookup.status(load(file, overrides, limit))
    summary = found.summary
    if as_json:
        print_json(summary)
    else:
        state = summary["state"].capitalize()
        say(f"{state}: {summaries.rows_line(summary)}.", bold=True, out=True)
        lines = list(summaries.details(summary))
        if found.updated:
            lines.append(f"Last commit {duration(max(time.time() - found.updated, 0))} ago.")
            lines += summaries.work(summary)
        for line in (*lines, *filter(None, [summary["error"]])):
            say(line, out=True)
    if found.note:
        say(found.note, out=not as_json)
