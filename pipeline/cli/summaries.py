"""A summary in words."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Iterator
from typing import TYPE_CHECKING

from pipeline.cli.terminal import one_line, table
from pipeline.feedback.summary import NO_ANSWER, Metrics, ServerUsage, Summary, statistics
from pipeline.feedback.wording import (
    NOTHING_COUNTED,
    count,
    duration,
    figure,
    file_line,
    percent,
    size,
    span,
)

if TYPE_CHECKING:
    from pipeline.commands.estimate import Estimate

_MISTAKES, _THRESHOLDS, _FIELDS = 3, 5, 12  # the report has the rest


def rows_line(summary: Summary) -> str:
    rows = summary["rows"]
    rest = [f"{rows[name]:,} {name}" for name in ("filtered", "failed") if rows[name]]
    if target := summary["target"]:  # what is pending may never be needed
        return ", ".join([f"{rows['kept']:,} of {count(target, 'row')} kept", *rest])
    pending = [f"{rows['pending']:,} pending"] if rows["pending"] else []
    return ", ".join([f"{count(rows['kept'], 'row')} kept", *rest, *pending])


def details(summary: Summary) -> Iterator[str]:
    """The funnel, and whatever the counts of rows leave out."""
    stages = summary["funnel"]
    if len(stages) > 1:
        width = max(len(stage["step"]) for stage in stages)
        digits = len(f"{max(max(stage['in'], stage['out']) for stage in stages):,}")
        for stage in stages:
            lost = {"filtered": stage["filtered"], "failed": stage["failed"]}
            lost["skipped"] = stage.get("skipped", 0)
            note = "".join(f"   {number:,} {name}" for name, number in lost.items() if number)
            if "rounds" in stage:
                each = ", ".join(map(str, stage["rounds"])) or "none"
                note += f"   rows in each round: {textwrap.shorten(each, 60)}"
            flow = f"{stage['in']:>{digits},} -> {stage['out']:>{digits},}"
            yield f"  {stage['step']:<{width}}  {flow}{note}"
    if summary["truncated"]:
        yield f"Kept, with text that is cut or loops: {count(summary['truncated'], 'row')}."
    if summary["departed"]:
        yield f"No longer in the input, so left out: {count(summary['departed'], 'row')}."
    target = summary["target"]
    if target and summary["state"] == "complete" and summary["rows"]["kept"] < target:
        yield f"The input ran out before the target of {target:,}; add rows, or raise input.repeat."
    for step, metrics in summary["metrics"].items():
        yield from _against_gold(step, metrics)


def _against_gold(step: str, metrics: Metrics) -> Iterator[str]:
    if not metrics["rows"]:
        yield f"{step}, against its gold: {NOTHING_COUNTED}"
        return
    yield f"{step}, against its gold: {_accuracy(metrics)}."
    if "sampled" in metrics:
        yield f"  That is from {percent(metrics['sampled'])} of the finished rows, evenly spread."
    unanswered = [f"{metrics['unanswered']:,} with no answer"] if metrics["unanswered"] else []
    yield f"  {', '.join([*_statistics(metrics), *unanswered])}"
    for name, field in list(metrics.get("fields", {}).items())[:_FIELDS]:
        yield f"  {one_line(name, 40)}: {_accuracy(field)}; {', '.join(_statistics(field))}"
    if len(points := metrics.get("thresholds", [])) > 1:
        points = [*points[: -1 : math.ceil(len(points) / _THRESHOLDS)], points[-1]]
        yield from table(
            [
                ["  confidence >=", *(str(point["confidence"]) for point in points)],
                ["  kept", *(percent(point["kept"]) for point in points)],
                ["  accuracy", *(percent(point["accuracy"]) for point in points)],
            ]
        )
    for mistake in metrics["mistakes"][:_MISTAKES]:
        answer = NO_ANSWER if mistake["answer"] is None else one_line(mistake["answer"], 50)
        sure = "" if mistake["confidence"] is None else f" at {figure(mistake['confidence'])}"
        place = file_line(mistake["file"], mistake["line"])
        yield f"  Wrong at {place}: {answer}{sure}, not {one_line(mistake['gold'], 50)}"


def _accuracy(metrics: Metrics) -> str:
    rows = count(metrics["rows"], "row")
    return f"{percent(metrics['accuracy'])} of {rows} right ({span(metrics['interval'])})"


def _statistics(metrics: Metrics) -> Iterator[str]:
    yield f"majority {percent(metrics['majority'])}"
    for name, value in statistics(metrics).items():
        if value is not None:
            yield f"{name} {figure(value)}"


def work(summary: Summary) -> Iterator[str]:
    """What the last run did."""
    requests, tokens, seconds = summary["requests"], summary["tokens"], summary["seconds"]
    line = f"{count(requests['generated'], 'request')} generated, {requests['reused']:,} reused"
    yield f"{line}, in {duration(seconds['total'])}."
    if tokens["prompt"] and seconds["generate"]:
        reused = max(1 - tokens["prompt_computed"] / tokens["prompt"], 0)
        # A job that only scores writes nothing.
        done = tokens["completion"] or tokens["prompt_computed"]
        yield (
            f"{count(done, 'token')}{'' if tokens['completion'] else ' read'} at "
            f"{done / seconds['generate']:,.0f} a second; {reused:.0%} of prompt "
            f"tokens reused; peak memory {size(summary['peak_memory_bytes'])}."
        )
    for host, usage in summary["servers"].items():
        yield f"{host} answered {_served(usage)}."
    if tokens["drafted"]:
        yield f"Drafted {count(tokens['drafted'], 'token')}, {tokens['draft_accepted']:,} accepted."
    if summary["restarts"]:
        yield f"The engine was restarted {count(summary['restarts'], 'time')}."


def rest(estimate: Estimate) -> str:
    """What a preview expects of the work that is left."""
    if estimate.seconds is None:
        cost = "its time is unknown, since a server's answers were stored; try more --rows"
    elif estimate.memory_bytes or not estimate.servers:
        memory = f"at least {size(estimate.memory_bytes)} of memory"
        cost = f"{duration(estimate.seconds)} once the model is loaded, and {memory}"
    else:
        cost = f"{duration(estimate.seconds)}, if the server keeps this pace at full concurrency"
    served = (f"{host} would answer {_served(each)}." for host, each in estimate.servers.items())
    return "\n".join([f"The rest is about {count(estimate.requests, 'request')}: {cost}.", *served])


def _served(usage: ServerUsage) -> str:
    requests, uncounted = count(usage["requests"], "request"), usage["without_usage"]
    if uncounted == usage["requests"]:
        return f"{requests}, with no count of tokens"
    tokens = f"{count(usage['prompt_tokens'], 'token')} in, {usage['completion_tokens']:,} out"
    return f"{requests}: {tokens}{f', apart from {uncounted:,} with no count' if uncounted else ''}"
