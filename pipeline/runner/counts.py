"""From the index's tally to the counts that a user reads."""

from __future__ import annotations

import re
from collections import Counter
from itertools import islice

from pipeline.feedback.summary import Stage, Summary
from pipeline.feedback.wording import file_line
from pipeline.runner.walk import Walk
from pipeline.steps.flow import Loop
from pipeline.store import Store


def row_counts(walk: Walk) -> dict[str, int]:
    walk.recorder.save()
    rows = {"kept": 0, "filtered": 0, "failed": 0, "pending": walk.unfinished}
    for count in walk.index.outcomes.tally():
        weight = walk.plan.weights[count.step] if count.status == "pending" else 1
        if count.status in rows:
            rows[count.status] += count.rows * weight
    return rows


def count_rows(summary: Summary, walk: Walk) -> None:
    """Fill in what covers the whole job."""
    summary["rows"], tally = row_counts(walk), walk.index.outcomes.tally()
    summary["requests"]["reused"] = walk.recorder.reused
    summary["funnel"] = funnel(walk)
    summary["truncated"] = sum(count.truncated for count in tally if count.status == "kept")
    summary["target"] = walk.plan.context.job.target


def funnel(walk: Walk) -> list[Stage]:
    """How many finished rows went into each step, and what became of them."""
    events = walk.recorder.events(walk.window.rows.values())
    stages = []
    for node in walk.plan.stages:
        number = node.step.number
        out = events[number, "in"]
        for inside in range(number, node.last + 1):  # which for a loop takes in its steps
            out += events[inside, "born"]
            out -= sum(events[inside, end] for end in ("filtered", "failed", "merged", "pending"))
        stage: Stage = {
            "step": node.step.label,
            "in": events[number, "in"],
            "out": out,
            "filtered": events[number, "filtered"],
            "failed": events[number, "failed"],
        }
        if node.when:
            stage["skipped"] = events[number, "skipped"]
        if isinstance(node.step, Loop):
            rounds = (events[number, at] for at in range(1, node.step.most_rounds + 1))
            stage["rounds"] = [rows for rows in rounds if rows]
        # Reading and writing are shown only if they lost rows.
        if 0 < number < len(walk.plan.stages) - 1 or stage["filtered"] or stage["failed"]:
            stages.append(stage)
    return stages


def causes(index: Store, limit: int = 2000) -> list[tuple[int, str]]:
    """The commonest causes among the first failures: how many of each, and an example."""
    steps = index.facts.steps
    places = index.facts.places
    counts: Counter[tuple[int, str]] = Counter()
    examples: dict[tuple[int, str], str] = {}
    for failure in islice(index.outcomes.read("failed"), limit):
        reason, source = failure.reason or "", failure.meta["source"]
        cause = failure.step, re.sub(r"\d+", "", reason.partition(": ")[0])
        counts[cause] += 1
        place = file_line(places.get(source["file"], source["file"]), source["line"])
        examples.setdefault(cause, f"{place}, at {steps[failure.step]}: {reason}")
    return [(count, examples[cause]) for cause, count in counts.most_common()]
