"""`pipeline bench`: this engine beside mlx-lm, on the user's job and machine."""

from __future__ import annotations

from functools import partial
from importlib.metadata import version
from typing import TYPE_CHECKING

import click

from pipeline.cli.options import job_options, json_option, load, print_json, stdout_reserved
from pipeline.cli.terminal import say
from pipeline.feedback.wording import size

if TYPE_CHECKING:
    from pipeline.runner.bench import Result

_ROWS = 32
_FENCE = "```"  # so that the columns stay aligned when it is pasted into a report
_LINE = "{:<26}{:>8}{:>10}{:>10}{:>13}{:>13}"


@click.command()
@job_options
@click.option("--speculation", is_flag=True, help="Compare only with and without speculation.")
@json_option
def bench(
    file: str, overrides: tuple[str, ...], limit: int | None, speculation: bool, as_json: bool
) -> None:
    """Time this engine beside mlx-lm on a sample of JOB.

    Each takes the first 32 input rows (or --limit) through every step, after a warm-up. No
    checkpoint or output is touched. Texts are compared with the first line's, so only greedy
    ones can agree with mlx-lm's. mlx-lm runs at its fastest batch size.
    """
    from pipeline.runner import bench as contest

    loader = partial(load, file, overrides, None)
    names = [] if speculation else [contest.SINGLE, contest.BATCHED]
    names += [contest.PLAIN] if loader().run.speculate or speculation else []
    results: list[Result] = []
    tell = partial(say, out=not as_json)
    tell(_FENCE)
    tell(_LINE.format("", "rows/s", "tokens/s", "speed-up", "peak memory", "texts agree"))
    runs = contest.compare(loader, limit or _ROWS, [*names, contest.OURS])
    while True:
        with stdout_reserved():
            if (result := next(runs, None)) is None:
                break
        results.append(result)
        result["speed_up"] = _gain(result, results[0])
        rates = f"{result['rows_per_second']:.2f}", f"{result['tokens_per_second']:.1f}"
        memory, agree = size(result["peak_memory_bytes"]), "{texts_agreeing} of {texts}"
        ratio = f"{result['speed_up']:.2f}x"
        tell(_LINE.format(result["name"], *rates, ratio, memory, agree.format(**result)))
    gain = _gain(results[-1], results[-2]) if contest.PLAIN in names else None
    if as_json:
        print_json({"results": results, "speculation_speed_up": gain})
    else:
        _setup(results)
        if gain:
            _histogram(results[-1], gain)
    tell(_FENCE)


def _setup(results: list[Result]) -> None:
    """What a reader of someone else's figures needs to know."""
    versions = ", ".join(f"{name} {version(name)}" for name in ("pipeline", "mlx", "mlx-lm"))
    lines = ["", f"Machine:  {results[-1]['machine']}", f"Versions: {versions}"]
    for model in results[-1]["models"]:
        lines += [
            f"Model:    {model['model']}",
            f"  Layout:  {model['layout']}",
            f"  Kernels: {', '.join(model['kernels']) or 'only those of MLX'}",
            "  Step:    {batch_size} rows, {prefill_step} prompt tokens".format(**model)
            + (f", in tiles of {model['tile']}" if model["tile"] > 1 else ""),
        ]
    for result in results:
        if tried := ", ".join(map(str, result.get("batch_sizes_tried", []))):
            lines.append(f"mlx-lm:   batches of {result['batch_size']}, the fastest of {tried}")
    notices = dict.fromkeys(text for result in results for text in result["notices"])
    say("\n".join([*lines, *notices]), out=True)


def _gain(result: Result, base: Result) -> float:
    """By tokens, since sampled answers differ in length."""
    return result["tokens_per_second"] / base["tokens_per_second"] if base["tokens"] else 1.0


def _histogram(result: Result, gain: float) -> None:
    if not (lengths := result["accepted_lengths"]):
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
