"""`pipeline bench`: this engine beside mlx-lm, on the user's job and machine."""

from __future__ import annotations

from functools import partial
from importlib.metadata import version
from typing import TYPE_CHECKING

import click

from pipeline.cli import job_options, json_option, load
from pipeline.cli.bench_urls import servers_of, url_options
from pipeline.cli.terminal import print_json, say, stdout_reserved
from pipeline.feedback.wording import count, one_line, size

if TYPE_CHECKING:
    from pipeline.commands.bench_timing import Result

_ROWS = 32
_FENCE = "```"  # so that the columns stay aligned when it is pasted into a report
_LINE = "{:<{width}}{:>8}{:>10}{:>10}{:>13}{:>13}"
_NAME_WIDTH = 26


@click.command()
@job_options
@click.option("--speculation", is_flag=True, help="Skip mlx-lm, and time speculation off and on.")
@url_options
@json_option
def bench(
    file: str,
    overrides: tuple[str, ...],
    limit: int | None,
    speculation: bool,
    urls: tuple[str, ...],
    names: tuple[str, ...],
    variables: tuple[str, ...],
    concurrency: int | None,
    as_json: bool,
) -> None:
    """Time this engine beside mlx-lm, and any servers, on a sample of JOB.

    Each takes the first 32 input rows (or --limit) through every step, after a warm-up. No
    checkpoint or output is touched. Speed and texts are compared with the first line's, and only
    greedy texts can agree with another engine's. mlx-lm runs at its fastest batch size.
    """
    from pipeline.commands import bench as contest
    from pipeline.commands.bench_servers import time_servers

    servers = servers_of(urls, names, variables, concurrency)
    loader = partial(load, file, overrides, None)
    rows = limit or _ROWS
    engines = [] if speculation else [contest.SINGLE, contest.BATCHED]
    engines += [contest.PLAIN] if loader().run.speculate or speculation else []
    engines.append(contest.OURS)
    # Servers go first: they are the likeliest to fail, and no engine of ours is loaded yet.
    with stdout_reserved():
        served = time_servers(loader, rows, servers, say) if servers else []
    width = max([_NAME_WIDTH, *(len(result["name"]) for result, _ in served)])
    tell = partial(say, out=not as_json)
    tell(_FENCE)
    headings = "rows/s", "tokens/s", "speed-up", "peak memory", "texts agree"
    tell(_LINE.format("", *headings, width=width))
    results: list[Result] = []
    runs = contest.compare(loader, rows, engines, served)
    while True:
        with stdout_reserved():
            result = next(runs, None)
            if result is None:
                break
        results.append(result)
        result["speed_up"] = _gain(result, results[0])
        tell(_LINE.format(*_cells(result), width=width))
    by_name = {result["name"]: result for result in results[: len(engines)]}
    ours = by_name[contest.OURS]
    gain = _gain(ours, by_name[contest.PLAIN]) if contest.PLAIN in by_name else None
    if as_json:
        print_json({"results": results, "speculation_speed_up": gain})
    else:
        _setup(results, ours)
        if gain:
            _histogram(ours, gain)
    tell(_FENCE)


def _cells(result: Result) -> list[str]:
    memory = result["peak_memory_bytes"]
    return [
        result["name"],
        f"{result['rows_per_second']:.2f}",
        f"{result['tokens_per_second']:.1f}",
        f"{result['speed_up']:.2f}x",
        "-" if memory is None else size(memory),
        f"{result['texts_agreeing']} of {result['texts']}",
    ]


def _setup(results: list[Result], ours: Result) -> None:
    """What a reader of someone else's figures needs to know."""
    versions = ", ".join(f"{name} {version(name)}" for name in ("pipeline", "mlx", "mlx-lm"))
    lines = ["", f"Machine:  {ours['machine']}", f"Versions: {versions}"]
    for model in ours["models"]:
        lines += [
            f"Model:    {model['model']}",
            f"  Layout:  {model['layout']}",
            f"  Kernels: {', '.join(model['kernels']) or 'only those of MLX'}",
            "  Step:    {batch_size} rows, {prefill_step} prompt tokens".format(**model)
            + (f", in tiles of {model['tile']}" if model["tile"] > 1 else ""),
        ]
    for result in results:
        tried = ", ".join(map(str, result.get("batch_sizes_tried", [])))
        if tried:
            lines.append(f"mlx-lm:   batches of {result['batch_size']}, the fastest of {tried}")
        if "server" in result:
            lines += _server(result, ours)
    lines += [_failures(result) for result in results if result["rows_failed"]]
    notices = dict.fromkeys(text for result in results for text in result["notices"])
    say("\n".join([*lines, *notices]), out=True)


def _server(result: Result, ours: Result) -> list[str]:
    server = result["server"]
    lines = [
        f"Server:   {result['name']}, with up to {count(server['concurrency'], 'request')} at once",
        f"  Model:   {', '.join(server['models'])}",
    ]
    if result["rows"] and result["tokens"]:
        by_rows = ours["rows_per_second"] / result["rows_per_second"]
        by_tokens = _gain(ours, result)
        lines.append(f"  pipeline has {by_rows:.2f}x its rows/s and {by_tokens:.2f}x its tokens/s")
    return lines


def _failures(result: Result) -> str:
    failed = result["rows_failed"]
    return (
        f"{result['name']} failed {failed:,} of {count(failed + result['rows'], 'row')}, which add "
        f"time but no rows or tokens. One is {one_line(result['failure'] or '', 300)}"
    )


def _gain(result: Result, base: Result) -> float:
    """By tokens, since sampled answers differ in length."""
    return result["tokens_per_second"] / base["tokens_per_second"] if base["tokens"] else 1.0


def _histogram(result: Result, gain: float) -> None:
    lengths = result["accepted_lengths"]
    if not lengths:
        say("\nSpeculation drafted nothing on this sample.", out=True)
        return
    say(
        f"\nSpeculation: {gain:.2f}x. {result['draft_accepted']:,} of {result['drafted']:,} "
        f"drafted tokens were accepted.\nTokens kept in a round with a draft, "
        f"{result['mean_accepted_length']:.2f} on average:",
        out=True,
    )
    for length, rounds in lengths.items():
        say(f"{length:>4} {'#' * -(-40 * rounds // max(lengths.values()))} {rounds:,}", out=True)
