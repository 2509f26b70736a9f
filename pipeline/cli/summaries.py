"""A summary in words."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator

from pipeline.feedback.summary import Summary
from pipeline.feedback.wording import count, duration, size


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
        yield f"Cut at max_tokens, and kept: {count(summary['truncated'], 'row')}."
    if summary["departed"]:
        yield f"No longer in the input, so left out: {count(summary['departed'], 'row')}."
    target = summary["target"]
    if target and summary["state"] == "complete" and summary["rows"]["kept"] < target:
        yield f"The input ran out before the target of {target:,}; add rows, or raise input.repeat."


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
    if tokens["drafted"]:
        yield f"Drafted {count(tokens['drafted'], 'token')}, {tokens['draft_accepted']:,} accepted."
    if summary["restarts"]:
        yield f"The engine was restarted {count(summary['restarts'], 'time')}."
