"""`pipeline prune`"""

from __future__ import annotations

import click

from pipeline.cli.options import job_options, load
from pipeline.cli.terminal import say
from pipeline.feedback.summary import Summary
from pipeline.feedback.wording import count, size
from pipeline.runner.watcher import Watcher


@click.command()
@job_options
@click.option("--yes", "-y", is_flag=True, help="Delete without asking.")
@click.option("--dry-run", is_flag=True, help="Only say how many.")
def prune(
    file: str, overrides: tuple[str, ...], limit: int | None, yes: bool, dry_run: bool
) -> None:
    """Delete the stored answers that the job no longer uses."""
    from pipeline.runner.prune import prune as run_prune

    def confirm(unused: int, stored: int, summary: Summary) -> bool:
        say(f"The job no longer uses {unused:,} of {count(stored, 'stored answer')}.", out=True)
        if unused and (pending := summary["rows"]["pending"]):
            say(
                f"It has {count(pending, 'row')} pending, whose later steps might still use some. "
                "Finish it first to be sure.",
                out=True,
            )
        return bool(unused) and not dry_run and (yes or click.confirm("Delete them?"))

    freed = run_prune(load(file, overrides, limit), Watcher(), confirm)
    if freed is not None:
        say(f"Deleted them, which freed {size(freed)}.", out=True)
