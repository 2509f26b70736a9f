"""`pipeline check`"""

from __future__ import annotations

import click

from pipeline.cli.options import job_options, json_option, load, print_json, stdout_reserved
from pipeline.cli.terminal import say
from pipeline.feedback.errors import RunError
from pipeline.feedback.wording import count


@click.command()
@job_options
@json_option
def check(file: str, overrides: tuple[str, ...], limit: int | None, as_json: bool) -> None:
    """Validate a job and every row, with no weights loaded."""
    from pipeline.cli.progress import progress
    from pipeline.runner.check import check as run_check

    job = load(file, overrides, limit)
    with stdout_reserved(), progress() as watcher:
        checked = run_check(job, watcher)
    rows, reused = checked.summary["rows"], checked.summary["requests"]["reused"]
    lines = [
        f"{file} is valid, with {count(checked.input_rows, 'input row')}.",
        f"A run would reuse {count(reused, 'answer')} and generate "
        + (
            f"up to {checked.requests:,}"
            if job.target and checked.requests
            else f"{checked.requests:,}"
        )
        + (", then what later steps and turns ask for." if checked.more_follow else "."),
    ]
    if checked.requests:
        tokens, longest = count(checked.prompt_tokens, "token"), checked.longest_prompt
        lines.append(f"Those prompts hold {tokens}; the longest has {longest:,}.")
        lines += [f"{name} would be downloaded first." for name in checked.downloads]
    if rows["failed"]:
        lines.append(f"{count(rows['failed'], 'row')} would fail:")
        lines += [f"  {number:,} like {example}" for number, example in checked.causes[:10]]
    for line in lines:
        say(line, out=not as_json)
    if as_json:
        print_json({"rows": rows, "requests": {"generated": checked.requests, "reused": reused}})
    if checked.fatal:
        raise RunError(f"A run would stop. {checked.fatal}")
