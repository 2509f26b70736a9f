"""`pipeline export`"""

from __future__ import annotations

import click

from pipeline.cli import summaries
from pipeline.cli.options import is_limited, job_options, load
from pipeline.cli.terminal import near, say


@click.command()
@job_options
def export(file: str, overrides: tuple[str, ...], limit: int | None) -> None:
    """Write the output from what is done so far, with no model."""
    from pipeline.cli.progress import progress
    from pipeline.commands.export import export as run_export

    job = load(file, overrides, limit)
    with progress() as watcher:
        summary = run_export(job, watcher, is_limited(overrides, limit))
    say(
        f"Wrote {near(summary['output'] or job.output.path)}: {summaries.rows_line(summary)}.",
        out=True,
    )
