"""`pipeline report`"""

from __future__ import annotations

import click

from pipeline.cli.options import job_options, load
from pipeline.cli.terminal import near, say
from pipeline.feedback.errors import RunError


@click.command()
@job_options
def report(file: str, overrides: tuple[str, ...], limit: int | None) -> None:
    """Write report.html, on the latest run or a live one."""
    from pipeline import store
    from pipeline.report import write_report
    from pipeline.runner.run_folder import locate

    job = load(file, overrides, limit)
    folder = locate(job).last_run
    with store.explained(folder), store.glancing(folder) as checkpoint:
        if not checkpoint.history.runs():
            raise RunError(f"There is nothing to report on {job.output.path}; run the job first.")
        if damage := store.find_damage(folder / store.CHECKPOINT):
            say(f"The report may be wrong. {store.explain(damage, folder)}", color="yellow")
        path = write_report(job, folder, checkpoint, live=store.is_live(folder))
    say(f"Wrote {near(path)}", out=True)
