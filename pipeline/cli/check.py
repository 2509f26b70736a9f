"""`pipeline check`"""

from __future__ import annotations

import click

from pipeline.cli.options import job_options, json_option, load, print_json, stdout_reserved
from pipeline.cli.terminal import say
from pipeline.feedback.wording import count


@click.command()
@job_options
@json_option
def check(file: str, overrides: tuple[str, ...], limit: int | None, as_json: bool) -> None:
    """Validate a job and every row, with no weights loaded."""
    from pipeline.cli.progress import progress
    from pipeline.commands.check import check as run_check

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
    if checked.longest_prompt:
        tokens, longest = count(checked.prompt_tokens, "token"), checked.longest_prompt
        whose = "The local model's" if checked.served else "Those"
        lines.append(f"{whose} prompts hold {tokens}; the longest has {longest:,}.")
    if checked.requests:
        lines += [f"{name} would be downloaded first." for name in checked.downloads]
    servers = {
        host: {"requests": requests, "later": checked.served_later[host]}
        for host, requests in (checked.served + checked.served_later).items()
    }
    lines += [_traffic(host, **each, has_target=bool(job.target)) for host, each in servers.items()]
    if rows["failed"]:
        lines.append(f"{count(rows['failed'], 'row')} would fail:")
        lines += [f"  {number:,} like {example}" for number, example in checked.causes[:10]]
    for line in lines:
        say(line, out=not as_json)
    if as_json:
        requests = {"generated": checked.requests, "reused": reused}
        print_json({"rows": rows, "requests": requests, "servers": servers})
    if checked.fatal:
        raise type(checked.fatal)(f"A run would stop. {checked.fatal}")


def _traffic(host: str, requests: int, later: int, has_target: bool) -> str:
    line = f"{count(requests, 'request')} would go to {host}"
    if later:
        line += f", if every row gets that far; {later:,} of them wait for earlier results"
    return f"{line}{', unless the target is reached first' if has_target else ''}."
