"""`pipeline compare`"""

from __future__ import annotations

from collections.abc import Iterator

import click

from pipeline.cli import job_options, json_option, with_limit
from pipeline.cli.terminal import print_json, say, stdout_reserved
from pipeline.feedback.summary import Difference, Metrics, VariantSummary, statistics
from pipeline.feedback.wording import NOTHING_COUNTED, count, figure, one_line, percent, span, table

_LONGEST_VALUE = 200


@click.command()
@job_options
@click.option(
    "--vary",
    "varied",
    multiple=True,
    metavar="KEY=VALUE",
    help="A value to try. Values of one key are alternatives, and several keys multiply.",
)
@json_option
def compare(
    file: str, overrides: tuple[str, ...], limit: int | None, varied: tuple[str, ...], as_json: bool
) -> None:
    """Run variants of a job on the same rows, and say which is better."""
    from pipeline.cli.progress import progress
    from pipeline.commands.compare import Comparison
    from pipeline.commands.variants import load_variants

    variants = load_variants(file, with_limit(overrides, limit), varied)
    try:
        with stdout_reserved(), progress() as watcher:
            results = Comparison(variants, watcher).execute()
    except KeyboardInterrupt:
        say("Stopped. The answers so far are stored, and the same command goes on from here.")
        raise
    if as_json:
        print_json({"variants": results})
        return
    steps = list(dict.fromkeys(step for each in results for step in each["metrics"]))
    for block in (_legend(results), _costs(results), *(_accuracy(s, results) for s in steps)):
        for line in (*block, ""):
            say(line, out=True)
    if not steps:
        say("No step has a gold, so nothing here says which answers are better.", out=True)
    generated = count(sum(each["generated"] for each in results), "request")
    say(f"{generated} generated. `pipeline run` with --set reuses a variant's answers.", out=True)


def _legend(results: list[VariantSummary]) -> Iterator[str]:
    for number, each in enumerate(results, 1):
        for place, (key, value) in enumerate(each["vary"].items()):
            yield f"{'' if place else f'#{number}':<4}{key}={one_line(value, _LONGEST_VALUE)}"


def _costs(results: list[VariantSummary]) -> Iterator[str]:
    rows = [["", "kept", "filtered", "failed", "yield", "requests", "tokens in", "tokens out"]]
    for number, each in enumerate(results, 1):
        counts = [f"{each['rows'][status]:,}" for status in ("kept", "filtered", "failed")]
        costs = [f"{amount:,}" for amount in each["cost"].values()]
        rows.append([f"#{number}", *counts, percent(each["yield"]), *costs])
    yield from table(rows)
    for number, each in enumerate(results, 1):
        if each["failure"]:
            yield f"The commonest failure of #{number}, first seen at {each['failure']}"


def _accuracy(step: str, results: list[VariantSummary]) -> Iterator[str]:
    measured = {n: e["metrics"][step] for n, e in enumerate(results, 1) if step in e["metrics"]}
    yield from _table(step, measured)
    for number, metrics in measured.items():
        if not metrics["rows"]:
            yield f"#{number}: {NOTHING_COUNTED}"
        elif difference := results[number - 1]["differences"].get(step):
            yield f"#{number} {_verdict(difference)}"
        elif number > 1:
            yield f"#{number} counted no row that #1 did, so the two cannot be paired."


def _table(step: str, measured: dict[int, Metrics]) -> Iterator[str]:
    names = dict.fromkeys(name for each in measured.values() for name in statistics(each))
    rows = [[step, "rows", "accuracy", "95% interval", "majority", *names]]
    for number, each in measured.items():
        shares = percent(each["accuracy"]), span(each["interval"]), percent(each["majority"])
        figures = (figure(statistics(each).get(name)) for name in names)
        rows.append([f"#{number}", f"{each['rows']:,}", *shares, *figures])
    return table(rows)


def _verdict(difference: Difference) -> str:
    gain, low, high = (f"{100 * x:+.1f}" for x in (difference["accuracy"], *difference["interval"]))
    found = f"{gain} points ({low} to {high}) on {count(difference['rows'], 'input row')}"
    match difference["verdict"]:
        case "same":
            return f"is as good as #1: {found}."
        case "undecided":
            needed = difference["rows_needed"]
            advice = f"; a gap of this size needs about {needed:,} rows" if needed else ""
            return f"against #1: {found}. Too few rows to tell{advice}."
        case verdict:
            return f"is {verdict} than #1: {found}."
