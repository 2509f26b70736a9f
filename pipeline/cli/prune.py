"""`pipeline prune`"""

from __future__ import annotations

import click

from pipeline.cli.options import is_limited, job_options, load, without_limit
from pipeline.cli.terminal import say
from pipeline.feedback.wording import count, size
from pipeline.runner.watcher import Watcher


@click.command()
@job_options
@click.option("--yes", "-y", is_flag=True, help="Delete without asking.")
@click.option("--dry-run", is_flag=True, help="Only say how many.")
@click.option("--force", is_flag=True, help="Also delete answers that rows did not get as far as.")
def prune(
    file: str, overrides: tuple[str, ...], limit: int | None, yes: bool, dry_run: bool, force: bool
) -> None:
    """Delete the stored answers that the job no longer uses."""
    from pipeline.commands.prune import Prunable
    from pipeline.commands.prune import prune as run_prune

    def confirm(found: Prunable) -> bool:
        stored = count(found.stored, "stored answer")
        say(f"The job no longer uses {found.unused:,} of {stored}.", out=True)
        if found.unreached:
            say(
                f"Another {found.unreached:,} stay: rows that failed, are pending, lie past a "
                "limit or target, or are another output's may still use them. "
                "--force deletes those too.",
                out=True,
            )
        if found.extractions:
            extractions = count(found.extractions, "outdated extraction")
            say(f"It has {extractions}, from before a reader was corrected.", out=True)
        has_any = bool(found.unused or found.extractions)
        return has_any and not dry_run and (yes or click.confirm("Delete them?"))

    whole = load(file, without_limit(overrides), None) if is_limited(overrides, limit) else None
    freed = run_prune(load(file, overrides, limit), Watcher(), confirm, force, whole)
    if freed is not None:
        say(f"Deleted them, which freed {size(freed)}.", out=True)
